"""The kernels of `torch.compile`. Inductor generates and compiles them for the stand-in GPU, so outputs are garbage."""

import os
import shutil

import pytest
import torch

import compile_once
from rig import inductor
from rig.stack import TORCH

pytestmark = pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")

TWO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def model(x, y):
    return (x * 2 + y).tanh().sum(1), y[:8].exp()


def double(tokens):
    return tokens * 2


def step(function=model):
    torch.compile(function)(torch.ones(128, 2048), torch.ones(128, 2048))


def compiling(**settings):
    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate(**settings) as job:
            rank.init_group()
            with job.barrier("step"):
                step()
            return inductor.winners(), len(rank.gpu.timed), job.report().total, rank.gpu.loaded

    return scenario


@pytest.mark.inductor_imported
def test_stock_ranks_repeat_the_compiles_and_pick_different_winners(cluster):
    outcome = cluster.run(compiling(disable=True), ranks=2, nodes=2, env=NO_WORKERS)
    assert len(outcome.compiles) == 2 * len({each.key for each in outcome.compiles})
    assert outcome[0][0] != outcome[1][0]


@pytest.mark.any_stack
@pytest.mark.inductor_imported
def test_the_workers_of_a_rank_that_lowers_a_graph_do_not_wait_for_rank_0(cluster):
    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate(leader_grace_s=3600, wait_timeout_s=3600):
            from compile_once.core.compilers.inductor import compile_tasks

            rank.init_group()
            if rank.index:
                compile_tasks.post = lambda *_: []  # As when Inductor's own jobs take every worker before the queue's.
                inductor.start_workers()
                inductor.wait_for_workers()
                step()
            rank.meet("end")

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=TWO_WORKERS)
    outcome.assert_compiled_once()
    assert all(each.in_worker and each.rank == 1 for each in outcome.compiles)


def test_workers_compile_each_kernel_once_even_if_their_pool_predates_activation(cluster):
    def scenario(rank):
        inductor.install(rank)
        inductor.start_workers()
        with compile_once.activate(leader_grace_s=60) as job:
            inductor.start_workers()  # These start before there is a store to tell them of.
            rank.init_group()
            inductor.wait_for_workers()
            with job.barrier("step"):
                step()
            return inductor.winners(), len(rank.gpu.timed), job.report().total, rank.gpu.loaded

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=TWO_WORKERS)
    outcome.assert_compiled_once()
    assert all(each.in_worker for each in outcome.compiles)
    (winners, timed, total, loaded), (others_winners, others_timed, _, others_loaded) = outcome
    assert total.compiled == len(outcome.compiles) <= total.received  # A worker and its rank may each receive one.
    assert loaded == others_loaded
    assert winners == others_winners and bool(timed) != bool(others_timed)


def test_only_rank_0_starts_workers_until_another_has_kernels_of_its_own(cluster):
    def scenario(rank):
        from compile_once.core.compilers.inductor import async_compile
        from compile_once.core.utils import resources

        sizes = inductor.pool_sizes()
        os.sched_getaffinity = lambda _: set(range(16))
        os.cpu_count = lambda: 16
        resources.compile_slots = lambda: 3
        async_compile.OWN_KERNELS_S = 0.0
        rank.export_variables()
        inductor.install(rank)
        with compile_once.activate(leader_grace_s=0.1 if rank.index == 2 else 60) as job:
            from torch._inductor import config

            config.compile_threads = config.decide_compile_threads()
            rank.init_group()
            with job.barrier("step"):
                if rank.index != 2:  # In turn, since a rank that lowers or waits in the barrier takes others' kernels.
                    rank.wait_for("stepped-0" if rank.index else "stepped-2")
                step((lambda x, y: (x - y).sigmoid()) if rank.index == 2 else model)
                rank.signal(f"stepped-{rank.index}")
        return sizes

    outcome = cluster.run(scenario, ranks=3, nodes=3)
    outcome.assert_compiled_once()
    assert outcome.values == [[3], [], [3]]


def padding(first=0, **settings):
    def scenario(rank):
        timings_ms = [1.0, 2.0] if rank.index else [2.0, 1.0]
        with compile_once.activate(leader_grace_s=600, **settings) as job:
            rank.init_group()
            with job.barrier("step"):
                if rank.index != first:
                    rank.wait_for("padded")
                is_padded = inductor.pads(timings_ms)
                rank.signal("padded")
                return is_padded, not timings_ms

    return scenario


@pytest.mark.inductor_imported
def test_one_rank_times_the_padding_of_a_matrix_product_for_all(cluster):
    assert cluster.run(padding(disable=True), ranks=2, nodes=2).values == [(True, True), (False, True)]
    # Each node's Inductor now has a choice of its own on disk, and that of the first rank to need one stands.
    assert cluster.run(padding(), ranks=2, nodes=2).values == [(True, False), (True, False)]
    for node in cluster.folder.glob("node*"):
        shutil.rmtree(node)
    assert cluster.run(padding(), ranks=2, nodes=2).values == [(True, True), (True, False)]


@pytest.mark.inductor_imported
def test_the_first_rank_to_reach_a_padding_does_not_wait_for_rank_0(cluster):
    assert cluster.run(padding(first=1), ranks=2, nodes=2).values == [(False, False), (False, True)]


@pytest.mark.inductor_imported
def test_a_padding_that_only_another_node_timed_is_archived(cluster):
    """A later job would otherwise trace another graph than the archived one, which `verify` reports."""

    def scenario(rank):
        timings_ms = [2.0, 1.0]
        with compile_once.activate(archive=rank.folder / "archive", cache_dir=rank.run / str(rank.node)) as job:
            rank.init_group()
            with job.barrier("step"):
                return rank.index and inductor.pads(timings_ms), not timings_ms

    assert [cluster.run(scenario, ranks=2, nodes=2)[1] for _ in range(2)] == [(True, True), (True, False)]


@pytest.mark.inductor_imported
@pytest.mark.parametrize("cold_rank_asks_first", [False, True])
def test_a_node_whose_graph_is_cached_serves_a_cold_one(cluster, cold_rank_asks_first):
    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate() as job:
            rank.init_group()
            if rank.index == (0 if cold_rank_asks_first else 1):
                rank.wait_for(f"done {1 - rank.index}")
            step()
            rank.signal(f"done {rank.index}")
            rank.meet("end")
            return job.report().total

    cluster.run(compiling(), env=NO_WORKERS)
    shutil.rmtree(cluster.folder / "node0" / "triton")  # The kernels are now only in the graph's bundle.
    outcome = cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS)
    assert not outcome.compiles
    assert outcome[0].cached and outcome[1].received


@pytest.mark.parametrize("workers", [NO_WORKERS, TWO_WORKERS], ids=["in the rank", "in workers"])
def test_a_cached_graph_names_none_of_our_modules(cluster, workers):
    """Graphs are pickles that outlive the release which wrote them, so a name in one could never be changed."""
    cluster.run(compiling(), env=workers)
    graphs = [
        path for kind in ("fxgraph", "aotautograd") for path in cluster.folder.glob(f"node0/inductor/{kind}/**/*")
    ]
    pickles = [path.read_bytes() for path in graphs if path.is_file()]
    assert any(b"torch._inductor" in data for data in pickles)
    assert not any(b"compile_once." in data for data in pickles)


@pytest.mark.inductor_imported
def test_a_damaged_binary_of_a_cached_graph_is_not_loaded(cluster):
    first = cluster.run(compiling(), env=NO_WORKERS)
    for binary in (cluster.folder / "node0").rglob("*.cubin"):
        binary.write_bytes(binary.read_bytes()[:-1] + b"\xff")
    again = cluster.run(compiling(), env=NO_WORKERS)
    assert again[0][2].damaged
    assert again[0][3] and again[0][3].keys() <= first[0][3].keys()


def test_a_rank_switches_to_the_ptxas_of_its_workers(cluster):
    """Where torch bundles a ptxas, its workers use it, and its version is part of every key."""

    def scenario(rank):
        import triton
        from torch._inductor.runtime import compile_tasks

        from rig import kernels

        real = os.path.join(os.path.dirname(triton.__file__), "backends/nvidia/bin/ptxas")
        (bundled := rank.run / f"ptxas{rank.index}").write_text(f'#!/bin/sh\n{real} "$@" && echo bundled with torch\n')
        bundled.chmod(0o755)
        compile_tasks._set_triton_ptxas_path = lambda: os.environ.update(TRITON_PTXAS_PATH=str(bundled))
        if rank.index:
            compile_tasks._set_triton_ptxas_path()  # As a worker does, before its first compile.
        inductor.install(rank)
        with compile_once.activate() as job:
            rank.init_group()
            kernels.launch(rank.index)  # Has Triton remember the version.
            with job.barrier("step"):
                step(lambda x, y: x + y)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS)
    outcome.assert_compiled_once()
    assert len([each for each in outcome.compiles if each.name.startswith("triton_")]) == 2


@pytest.mark.inductor_imported
def test_a_graph_that_compiles_late_is_reported_with_its_cause(cluster):
    def scenario(rank):
        compiled = torch.compile(double, backend="eager", dynamic=False)
        with compile_once.activate() as job:
            for number, length in enumerate([4, 4, 9]):
                with job.step("train", number):
                    compiled(torch.ones(length))
        return job.report().total.late

    (late,) = (outcome := cluster.run(scenario))[0]
    assert (late.name, late.phase, late.step) == ("graph double", "train", 2)
    assert "tokens" in late.cause and "size mismatch" in late.cause
    assert str(late) in outcome.warnings[0]
