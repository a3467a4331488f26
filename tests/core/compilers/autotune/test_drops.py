"""Candidates that cannot win are not compiled to the end. Timings and the winner's spills are made up."""

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

import compile_once
from compile_once.core.compilers.pool import registers
from rig import kernels, tuned_kernels
from rig.stack import TRITON
from rig.tuned_kernels import halves, tune

pytestmark = pytest.mark.skipif(TRITON < (3, 2), reason="needs a tuner whose timer can be replaced")


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}, num_warps=1) for size in sizes]


def tuning(run, **settings):
    """Gives the winner, and the job's count of dropped candidates."""

    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: 1e6 / getattr(launch, "BLOCK", 1)
        with compile_once.activate(**settings) as job:
            rank.init_group()
            with job.barrier("step"):
                winner = run(rank)
            return winner, job.report().total.dropped

    return scenario


def three_kinds(rank):
    rank.gpu.shared_memory = 9 << 10
    stages = [triton.Config({"BLOCK": 32}, num_stages=count) for count in (1, 2, 3)]
    tune(kernels.scale, stages, torch.ones(32), 32, TAG=0)  # It has no loop, so the three are equal.
    too_large = tune(kernels.square, kernels.configs((16, 32, 64)), torch.ones(64, 64), TAG=0)
    return too_large, tune(tuned_kernels.centre, blocks(64, 128, 16384), torch.ones(16384))


@pytest.mark.parametrize("compile_workers", [True, False])
def test_duplicates_and_candidates_that_need_too_much_reach_ptxas_on_no_rank(cluster, compile_workers):
    outcome = cluster.run(tuning(three_kinds, compile_workers=compile_workers), ranks=3, nodes=2)
    assert outcome.values == [((1, 1), 4)] * 3
    assert sorted(each.name for each in outcome.compiles) == ["centre", "centre", "scale", "square", "square"]
    assert not outcome.warnings and "4 candidates dropped early" in outcome.log


@pytest.mark.any_stack
def test_without_quick_tuning_all_are_compiled_and_timed(cluster):
    outcome = cluster.run(tuning(three_kinds, quick_tuning=False))
    assert outcome[0] == ((1, 2), 0)
    outcome.assert_compiled_once(9)


@pytest.mark.any_stack
def test_equal_code_under_another_constant_is_no_duplicate(cluster):
    """The grid may depend on that constant."""

    def run(rank):
        configs = [triton.Config({"M": 16, "N": 16, "K": 16, "PRECISION": each}) for each in ("tf32", "ieee")]
        return tune(tuned_kernels.matmul, configs, *halves(3), 256)

    outcome = cluster.run(tuning(run))
    assert outcome[0][1] == 0 and len(outcome.compiles) == 2


@pytest.mark.any_stack
@pytest.mark.parametrize("case", ["none is left", "the winner spills too"])
def test_a_hopeless_candidate_is_taken_back_if_the_others_are_no_better_off(cluster, case):
    def run(rank):
        load = rank.gpu.load_binary
        rank.gpu.load_binary = lambda *args: (*load(*args)[:3], 200, *load(*args)[4:])
        sizes = (16384, 65536) if case == "none is left" else (16384, 65536, 64)
        return tune(tuned_kernels.centre, blocks(*sizes), torch.ones(65536))

    outcome = cluster.run(tuning(run), ranks=2, nodes=2)
    assert outcome.values == [(0, 1)] * 2
    outcome.assert_compiled_once(1 if case == "none is left" else 2)


@pytest.mark.any_stack
def test_a_dropped_kernel_is_compiled_for_whoever_launches_it(cluster):
    def run(rank):
        tune(tuned_kernels.centre, blocks(64, 16384), torch.ones(16384))
        tuned_kernels.centre[(1,)](torch.ones(16384), BLOCK=16384, num_warps=1)
        return rank.gpu.launches[-1].BLOCK

    outcome = cluster.run(tuning(run), ranks=2, nodes=2)
    assert outcome.values == [(16384, 1)] * 2 and not outcome.warnings
    outcome.assert_compiled_once(2)


def test_the_largest_tiles_of_a_matrix_product_and_of_flash_attention_are_kept(cluster):
    def run(rank):
        tiles = [(128, 256, 64, 8), (256, 128, 64, 8), (128, 128, 64, 4)]
        products = [triton.Config({"M": m, "N": n, "K": k}, num_warps=warps) for m, n, k, warps in tiles]
        tune(tuned_kernels.matmul, products, *halves(3), 256)
        tiles = [(128, 128, 8), (128, 64, 4)]
        attentions = [triton.Config({"M": m, "N": n}, num_warps=warps, num_stages=2) for m, n, warps in tiles]
        tune(tuned_kernels.attention, attentions, *halves(3), 256)

    outcome = cluster.run(tuning(run))
    assert outcome[0][1] == 0
    outcome.assert_compiled_once(5)


def test_a_large_product_without_tensor_cores_is_hopeless(cluster):
    def run(rank):
        configs = [triton.Config({"M": size, "N": 2 * size, "K": size}, num_warps=2) for size in (16, 64)]
        return tune(tuned_kernels.matmul, configs, *(each.float() for each in halves(3)), 256, PRECISION="ieee")

    outcome = cluster.run(tuning(run))
    assert outcome[0] == (0, 1) and len(outcome.compiles) == 1


@pytest.mark.any_stack
@given(st.lists(st.integers(1, 64), min_size=1, max_size=8), st.booleans())
def test_loads_count_for_as_long_as_they_are_needed(sizes, together):
    loads = [f"  %v{n} = tt.load %p : tensor<{32 * size}x!tt.ptr<f32>, #b>" for n, size in enumerate(sizes)]
    stores = [f"  tt.store %p, %v{n} : tensor<{32 * size}x!tt.ptr<f32>, #b>" for n, size in enumerate(sizes)]
    lines = loads + stores if together else [line for pair in zip(loads, stores, strict=True) for line in pair]
    assert registers.estimate("\n".join(lines), threads=32) == (sum if together else max)(sizes)
