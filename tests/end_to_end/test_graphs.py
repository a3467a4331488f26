"""Training under `torch.compile` on three nodes, against stock.

On gloo, Inductor's kernels are compiled for the stand-in GPU and run in Triton's interpreter. NCCL needs one GPU.
"""

import pytest
import torch

import compile_once
from rig import graph_programs, inductor
from rig.nccl import init_group, run_on_three_hosts
from rig.stack import TORCH

pytestmark = pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")

# For all ranks together. A pipeline's first stage needs no gradient for its input, and so has graphs of its own.
GRAPHS = {
    "ddp": 2,
    "ddp_with_buckets": 4,
    "fsdp2": 2,
    "pipeline": 4,
    "graph_break": 4,
    "dynamic_shapes": 2,
    "recompile_on_one_rank": 4,
    "retain_graph": 3,
    "cuda_graphs": 2,
    "eval_after_training": 3,
}


def training(backend, *, library):
    def scenario(rank):
        import os

        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        if backend == "gloo":
            inductor.install(rank)
            rank.gpu.computes, rank.gpu.milliseconds = True, lambda _: 1.0
        results = {}
        with compile_once.activate(disable=not library, cache_dir=rank.run / f"cache{rank.node}") as job:
            if not library:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(rank.run / f"cache{rank.node}")
            init_group(rank, backend, 300)
            lowered = inductor.watch_lowerings()
            for program in graph_programs.ALL:
                torch.manual_seed(0)
                torch._dynamo.reset()
                lowered.clear()
                results[program.__name__] = [each.tolist() for each in program()], len(lowered)
                rank.meet(program.__name__)
            assert not job.report().total.fallbacks
        return results, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    return scenario


@pytest.mark.parametrize(
    "backend", [pytest.param("gloo", marks=pytest.mark.any_stack), pytest.param("nccl", marks=pytest.mark.gpu)]
)
def test_each_graph_is_lowered_once_and_gradients_equal_stocks(cluster, backend):
    ours = run_on_three_hosts(cluster, training(backend, library=True), backend, timeout_s=300)
    stock = run_on_three_hosts(cluster, training(backend, library=False), backend, timeout_s=300)
    assert not ours.warnings
    ours.assert_compiled_once()
    for (results, cudagraph_skips), (expected, expected_skips) in zip(ours, stock, strict=True):
        assert {name: found[0] for name, found in results.items()} == {name: each[0] for name, each in expected.items()}
        assert backend == "gloo" or cudagraph_skips == expected_skips == 0
    lowered, on_stock = ({name: sum(rank[0][name][1] for rank in job) for name in job[0][0]} for job in (ours, stock))
    assert lowered.pop("tensor_parallel") <= on_stock["tensor_parallel"]  # From torch 2.13 its keys differ by rank.
    assert lowered == GRAPHS
    assert all(on_stock[name] > count for name, count in GRAPHS.items())
