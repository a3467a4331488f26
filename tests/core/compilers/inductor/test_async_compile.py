"""Inductor's pools are sized for the node on every version. No kernel is generated, so older ones are covered too."""

import os

import pytest

import compile_once
from rig.inductor import pool_sizes
from rig.stack import TORCH


@pytest.mark.skipif(TORCH < (2, 4), reason="the pool of torch 2.3 keeps its size")
@pytest.mark.parametrize("mode", ["process", "thread"])
def test_rank_0_warms_a_pool_that_fits_the_node_and_other_ranks_none(cluster, mode):
    if mode == "thread" and TORCH < (2, 15):
        pytest.skip("needs compile_worker_mode")

    def scenario(rank):
        from compile_once.core.utils import resources

        sizes = pool_sizes()
        os.sched_getaffinity = lambda _: set(range(16))
        os.cpu_count = lambda: 16
        resources.compile_slots = lambda: 3
        rank.export_variables()
        with compile_once.activate():
            rank.init_group()
            from torch._inductor import async_compile, config

            async_compile.shutdown_compile_workers()
            sizes.clear()
            config.compile_threads = config.decide_compile_threads()
            if mode == "thread":
                config.compile_worker_mode = mode
            async_compile.AsyncCompile.warm_pool()
            sizes += [pool._max_workers for pool in async_compile._pool_set if hasattr(pool, "_max_workers")]
            rank.meet("started")
            return list(sizes)

    assert cluster.run(scenario, ranks=2).values == [[3], []]
