"""With `verify=True` each rank builds and runs its own kernels and graphs, and compares them with the job's."""

import runpy

import pytest
import torch

import compile_log
import compile_once
from rig import inductor, kernels, patched_backend
from rig.graph_jobs import (
    check_gradients,
    check_output,
    in_turn,
    job_of,
    needs_graph_hooks,
    on_new_nodes,
)
from rig.stack import needs_triton_3

WITH_ASSERTION = """
import triton
import triton.language as tl

@triton.jit
def checked(x):
    tl.device_assert(tl.load(x) > 0, "it is positive")
"""


def launching(change=lambda rank: None, **settings):
    def scenario(rank):
        change(rank)
        with compile_once.activate(**settings) as job:
            if rank.world > 1:
                rank.init_group()
            if rank.index:
                rank.wait_for("launched")
            kernels.launch(0)
            rank.signal("launched")
            rank.meet("done")
            return list(rank.gpu.loaded), job.report().ranks[rank.index]

    return scenario


def patch_the_last_rank(rank):
    if rank.index == rank.world - 1:
        patched_backend.turn_sums_into_products()


def test_every_rank_compiles_every_kernel_and_a_healthy_job_has_no_difference(cluster):
    def scenario(rank):
        with compile_once.activate(verify=True) as job:
            rank.init_group()
            kernels.launch(0, 1)
            kernels.launch_square(32)
            winner = kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
            rank.meet("done")
            return winner, job.report().ranks[rank.index]

    for compiles, verified in [([4, 4, 5], 8), ([4, 4, 4], 12)]:  # The second job has the winner, and every kernel.
        outcome = cluster.run(scenario, ranks=3, nodes=2)
        assert sorted(outcome.compilers.values()) == compiles
        assert len({winner for winner, _ in outcome}) == 1 and not outcome.warnings
        assert sum(figures.verified for _, figures in outcome) == verified
        assert "verified, with no mismatch" in outcome.log


@needs_triton_3
def test_the_path_in_a_device_assertion_is_no_difference(cluster):
    def scenario(rank):
        (path := rank.run / f"copy{rank.index}.py").write_text(WITH_ASSERTION)
        with compile_once.activate(verify=True) as job:
            rank.init_group()
            runpy.run_path(str(path))["checked"][(1,)](torch.ones(1), debug=True)
            rank.meet("done")
            return job.report().total.verified

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert not outcome.warnings and max(outcome) == 1


@needs_triton_3
def test_a_kernel_that_differs_is_named_with_its_lines_and_the_rank_runs_its_own(cluster):
    shared = on_new_nodes(cluster, launching(patch_the_last_rank), ranks=2)
    outcome = on_new_nodes(cluster, launching(patch_the_last_rank, verify=True), ranks=2)
    assert shared[0][0] == shared[1][0] == outcome[0][0] != outcome[1][0]
    assert [figures.differences for _, figures in outcome] == [0, 1]
    (warning,) = outcome.warnings
    assert f"rank 1 built kernel scale (entry {cluster.entries()[0].name}), and its ptx differs" in warning
    own, received = outcome.logs[1][1:3]
    assert "own:      mul." in own and "received: add." in received and "with 1 difference" in outcome.log


@needs_triton_3
@pytest.mark.any_stack
def test_an_archived_kernel_has_no_ir_and_is_compared_by_its_instructions(cluster):
    archive = cluster.folder / "archive"
    on_new_nodes(cluster, launching(archive=archive))
    healthy = on_new_nodes(cluster, launching(archive=archive, verify=True))
    assert (healthy[0][1].verified, healthy.warnings) == (1, [])
    (warning,) = on_new_nodes(cluster, launching(patch_the_last_rank, archive=archive, verify=True)).warnings
    assert "its machine code differs" in warning


@needs_graph_hooks
@pytest.mark.inductor_imported
def test_every_rank_lowers_every_graph_and_a_healthy_job_has_no_difference(cluster):
    def work(rank):
        check_gradients()
        check_output(size=100 + 20 * rank.index, dynamic=True)

    archive = cluster.folder / "archive"
    on_new_nodes(cluster, job_of(work, archive=archive))
    outcome = on_new_nodes(cluster, job_of(work, archive=archive, verify=True), ranks=2)
    assert not outcome.warnings and outcome.compilers[0] == outcome.compilers[1] > 0
    for lowered, figures in outcome:
        assert lowered == ["forward", "backward", "forward"] and figures.verified >= 5 and not figures.differences


@needs_graph_hooks
@pytest.mark.inductor_imported
@pytest.mark.any_stack
def test_a_patched_function_of_torchs_is_found_in_the_code_and_in_the_tracing(cluster):
    def job(is_patched, **settings):
        def work(rank):
            from torch._inductor.codegen.triton import TritonKernelOverrides

            x = torch.arange(4.0)
            if is_patched:
                TritonKernelOverrides.sin = TritonKernelOverrides.cos
                library = rank.library = torch.library.Library("aten", "IMPL")
                library.impl("square", lambda x: x * x * x, "CompositeImplicitAutograd")
            found = in_turn(rank, "lowered", lambda: torch.compile(lambda x: x.sin())(x))
            torch.testing.assert_close(found, x.cos() if is_patched else x.sin())
            found = in_turn(rank, "traced", lambda: torch.compile(lambda x: torch.square(x))(x))
            torch.testing.assert_close(found, x ** (3 if is_patched else 2))

        return job_of(work, archive=cluster.folder / "archive", **settings)

    on_new_nodes(cluster, job(False))
    outcome = on_new_nodes(cluster, job(True, verify=True))
    code, tracing = outcome.warnings
    assert "the forward graph of " in code and "(entry graph-f" in code and "its code differs" in code
    assert "the tracing of a graph (entry graph-a" in tracing and "its forward differs" in tracing
    assert "tl_math.cos" in outcome.log and "tl_math.sin" in outcome.log and outcome[0][1].differences == 2


@needs_graph_hooks
@needs_triton_3
@pytest.mark.any_stack
def test_a_difference_that_one_of_inductors_workers_finds_is_logged_by_its_rank(cluster):
    def scenario(rank):
        inductor.install(rank)
        compile_log.install(rank.index, in_worker=patched_backend.in_worker if rank.index else inductor.in_worker)
        with compile_once.activate(verify=True) as job:
            rank.init_group()
            inductor.start_workers()
            inductor.wait_for_workers()
            in_turn(rank, "sum", lambda: torch.compile(lambda x: x + 1.5)(torch.ones(8)))
            return job.report().ranks[rank.index].differences

    outcome = cluster.run(scenario, ranks=2, nodes=2, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    assert outcome.values == [0, 1] and "rank 1 built kernel triton_" in outcome.warnings[0]
