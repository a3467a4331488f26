"""Tuning and torch's own caches, with a real GPU and nothing stood in for. Run with `make test-gpu`."""

import os
import shutil

import psutil
import pytest
import torch
import torch.distributed as dist
import triton

import compile_once
from rig import assembler, kernels, pointer_kernels, tuned_kernels
from rig.nccl import init_group, run_on_three_hosts
from rig.ranks import wait_until

pytestmark = pytest.mark.gpu

NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def test_an_argument_that_is_only_read_is_not_copied(cluster):
    def scenario(rank):
        source, target = torch.ones(1 << 28, device="cuda"), torch.zeros(128, device="cuda")
        tuner = triton.autotune(kernels.configs((64, 128)), [])(pointer_kernels.copy_over)
        with compile_once.activate():
            tuner[(1,)](source, source, target)
        return (torch.cuda.max_memory_allocated() - source.nbytes) >> 20

    assert cluster.run(scenario, stand_in=False)[0] < 260  # The timer's own buffer has 256 MiB, as on stock.


@pytest.mark.parametrize("how", ["all_reduce", "batch_isend_irecv"])
def test_a_timer_that_uses_nccl_runs_on_every_rank(cluster, how):
    def scenario(rank):
        def timer(launch, quantiles):
            launch()
            mine, theirs = torch.full((2,), 1.0 + rank.index, device="cuda").split(1)
            if how == "all_reduce":
                dist.all_reduce(theirs)
            else:
                ring = [(dist.isend, mine, (rank.index + 1) % 3), (dist.irecv, theirs, (rank.index - 1) % 3)]
                for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in ring]):
                    work.wait()
            received.append(theirs.item())
            return [theirs.item()] * len(quantiles)

        received = []
        with compile_once.activate():
            device = init_group(rank, "nccl", 60)
            dist.barrier()
            kernels.launch_tuned(kernels.tuned(do_bench=timer), x=torch.ones(32, device=device))
            dist.all_reduce(gradient := torch.full((1,), 10.0, device=device))
            return set(received), len(received), gradient.item()

    outcome = run_on_three_hosts(cluster, scenario)
    sums = [6, 6, 6] if how == "all_reduce" else [3, 1, 2]
    assert outcome.values == [({each}, len(kernels.BLOCKS), 30) for each in sums]
    outcome.assert_compiled_once(len(kernels.BLOCKS))


def test_a_kernel_over_symmetric_memory_is_timed_on_every_rank(cluster):
    def scenario(rank):
        from torch.distributed import _symmetric_memory

        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                plain, symmetric = torch.ones(32, device="cuda"), _symmetric_memory.empty(64, device="cuda:0").fill_(1)
                for x in (plain, symmetric):
                    kernels.launch_tuned(kernels.tuned(), len(x), x=x)
        # The kernel doubles its argument, which a rank that times as on stock does many times over.
        return plain[0].item() != 2, symmetric[0].item() != 2

    outcome = cluster.run(scenario, ranks=2, stand_in=False)
    assert outcome.values == [(False, True)] * 2
    assert "scale is timed on every rank, as an argument is in symmetric memory" in outcome.log


def test_a_users_kernel_in_a_graph_is_tuned_once_for_each_constant(cluster):
    def scenario(rank):
        def scaled(x, tag):
            tuner[lambda meta: (triton.cdiv(4096, meta["BLOCK"]),)](x, 4096, TAG=tag)

        tuner, results = kernels.tuned(key=["n", "TAG"], restore_value=["x"]), []
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                for tag in (16, 256):
                    torch.compile(scaled, dynamic=False, fullgraph=True)(x := torch.ones(4096, device="cuda"), tag)
                    results.append(x.unique().item())
            return results, job.report().total.tuned

    outcome = cluster.run(scenario, ranks=2, nodes=2, stand_in=False, env=NO_WORKERS)
    assert outcome.values == [([18, 258], 2)] * 2
    outcome.assert_compiled_once()


def test_workers_open_no_cuda_context_and_a_kept_product_is_right(cluster):
    def scenario(rank):
        assembler.install(rank, before="ls -l /proc/$PPID/fd >> descriptors")
        a, b, c = (torch.randn(256, 256, device="cuda", dtype=torch.float16) for _ in range(3))
        configs = [triton.Config({"M": 128, "N": 256, "K": 64}, num_warps=warps) for warps in (1, 8)]
        with compile_once.activate() as job:
            winner = tuned_kernels.tune(tuned_kernels.matmul, configs, a, b, c, 256)
        torch.testing.assert_close(c[:128], a[:128] @ b, atol=0.1, rtol=0.01)
        (assembly,) = assembler.assemblies(rank)
        return (
            winner,
            job.report().total.dropped,
            assembly.caller != os.getpid(),
            (rank.run / "descriptors").read_text(),
        )

    *facts, descriptors = cluster.run(scenario, stand_in=False)[0]
    assert facts == [1, 1, True] and "socket" in descriptors and "nvidia" not in descriptors


def test_background_tuning_between_nccl_collectives_changes_no_result(cluster):
    def scenario(rank):
        def step():
            launched.append(kernels.launch_tuned(tuner, x=(x := torch.ones(32, device=device))))
            dist.all_reduce(totals := torch.stack([x[0], x.new_tensor(type(tuner.cache) is not dict)]))
            assert totals[0] == 6
            return not totals[1]

        tuner, launched = kernels.tuned(), []
        with compile_once.activate(background_tuning=True):
            device = init_group(rank, "nccl", 60)
            wait_until(step)
        return launched[0], launched[-1], psutil.Process().children()

    outcome = run_on_three_hosts(cluster, scenario)
    assert outcome.agree() and outcome[0][0] == min(kernels.BLOCKS) and not outcome[0][2]
    assert "background tuning has ended" in outcome.log and not outcome.warnings


def test_a_cuda_graph_keeps_its_provisional_config_and_stays_right(cluster):
    def scenario(rank):
        tuner, x, graph = kernels.tuned(), torch.ones(32, device="cuda"), torch.cuda.CUDAGraph()
        with compile_once.activate(background_tuning=True):
            kernels.launch_tuned(tuner, x=x)
            with torch.cuda.graph(graph):
                kernels.launch_tuned(tuner, x=x)
            wait_until(lambda: kernels.launch_tuned(tuner, x=x.clone()) and type(tuner.cache) is dict)
            graph.replay()
        return x[0].item()

    outcome = cluster.run(scenario, stand_in=False)
    assert outcome[0] == 4 and "a CUDA graph is being captured" in outcome.log


def model(x):
    return (x * 2).tanh().sum(1), x[:8].exp()


def check_model():
    x = torch.rand(128, 2048, device="cuda")
    torch.testing.assert_close(torch.compile(model)(x), model(x))


@pytest.mark.parametrize("saver_has_library", [False, True])
def test_cache_artifacts_pass_between_stock_and_the_library(cluster, saver_has_library):
    def job(library, artifacts=None):
        def scenario(rank):
            with compile_once.activate(disable=not library):
                if artifacts:
                    torch.compiler.load_cache_artifacts(artifacts)
                check_model()
                return torch.compiler.save_cache_artifacts()[0]

        shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
        return cluster.run(scenario, stand_in=False, env=NO_WORKERS)

    saved = job(saver_has_library)
    assert saved.compiles and not job(not saver_has_library, saved[0]).compiles


def test_inductors_workers_compile_again_in_a_fresh_cache(cluster):
    def scenario(rank):
        from torch._inductor.utils import fresh_cache

        from rig.inductor import wait_for_workers

        with compile_once.activate():
            wait_for_workers()
            check_model()
            torch.compiler.reset()
            with fresh_cache():
                check_model()

    compiles = cluster.run(scenario, stand_in=False, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"}).compiles
    assert len(compiles) == 2 * len({each.key for each in compiles}) and all(each.in_worker for each in compiles)
