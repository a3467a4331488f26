"""The winners that Triton keeps on disk. Timings are made up."""

import pytest

import compile_once
from rig import kernels
from rig.stack import TRITON

pytestmark = pytest.mark.skipif(TRITON < (3, 4), reason="this Triton keeps no winners")
KEEPING = {"TRITON_CACHE_AUTOTUNING": "1", "COMPILE_ONCE_STRICT": "0"}


def job(best, *, own_timer=False, **settings):
    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: 1 + (best != launch.BLOCK)
        timer = {"do_bench": lambda launch, quantiles: rank.gpu.time(launch, quantiles)} if own_timer else {}
        with compile_once.activate(leader_grace_s=60, **settings):
            rank.init_group()
            tuner = kernels.tuned(kernels.configs((32, 64)), **timer)
            kernels.launch_tuned(tuner)
            tuner.cache.clear()
            winner = kernels.launch_tuned(tuner)
            rank.meet("done")
        return winner, len(rank.gpu.timed)

    return scenario


def kept(cluster):
    return list(cluster.folder.rglob("*.autotune.json"))


def test_a_winner_that_triton_has_kept_stands_even_against_one_of_ours(cluster):
    assert cluster.run(job(64), env=KEEPING)[0] == (64, 2) and not kept(cluster)
    assert cluster.run(job(32, disable=True), env=KEEPING)[0] == (32, 2)
    assert cluster.run(job(64), ranks=2, env=KEEPING).values == [(32, 0)] * 2


def test_if_that_file_is_damaged_the_job_tunes_once(cluster):
    cluster.run(job(32, disable=True), env=KEEPING)
    kept(cluster)[0].write_text('{"key": [3')
    assert cluster.run(job(64), ranks=2, env=KEEPING).values == [(64, 2), (64, 0)]


def test_a_tuner_that_is_timed_as_on_stock_keeps_its_winner_where_stock_finds_it(cluster):
    assert cluster.run(job(32, own_timer=True), env=KEEPING)[0] == (32, 2)
    assert cluster.run(job(64, own_timer=True, disable=True), env=KEEPING)[0] == (32, 0)
