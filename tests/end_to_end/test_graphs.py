"""Training under `torch.compile` on three nodes, against stock.

On gloo, Inductor's kernels are compiled for the stand-in GPU and run in Triton's interpreter. NCCL needs one GPU.
"""

import itertools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
import wrapt

import compile_once
from rig import busy, graph_programs, inductor, kernels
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


def training(backend, *, library, **settings):
    def scenario(rank):
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        if backend == "gloo":
            inductor.install(rank)
            rank.gpu.computes, rank.gpu.milliseconds = True, lambda _: 1.0
        results = {}
        with compile_once.activate(disable=not library, cache_dir=rank.run / f"cache{rank.node}", **settings) as job:
            if not library:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(rank.run / f"cache{rank.node}")
            init_group(rank, backend, 300)
            lowered = inductor.watch_lowerings()
            for program in graph_programs.ALL:
                torch.manual_seed(0)
                torch._dynamo.reset()
                lowered.clear()
                results[program.__name__] = [each.tolist() for each in program()], len(lowered)
                print(program.__name__, lowered, time.strftime("%X"), flush=True)
                rank.meet(program.__name__)
            total = job.report().total
            assert not total.fallbacks and not total.not_shared
            assert not total.differences and bool(total.verified) == job.settings.verify
        return results, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    return scenario


ON_CPU = pytest.mark.any_stack, pytest.mark.inductor_imported


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=ON_CPU), pytest.param("nccl", marks=pytest.mark.gpu)])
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
    # On NCCL a stage with a receive pending lowers for itself. On the CPU the forward switches CUDA graphs off, which
    # the early backward does not guess.
    varies, extra = ("pipeline", 2) if backend == "nccl" else ("cuda_graphs", 1)
    assert GRAPHS[varies] <= lowered[varies] <= GRAPHS[varies] + extra
    lowered[varies] = GRAPHS[varies]
    assert lowered == GRAPHS
    assert all(on_stock[name] > count for name, count in GRAPHS.items())


@pytest.mark.gpu
def test_from_an_archive_nothing_is_lowered_and_verify_finds_no_difference(cluster):
    jobs = [
        training("nccl", library=True, archive=cluster.folder / "archive", verify=on) for on in (False, False, True)
    ]
    cold, warm, verified = (run_on_three_hosts(cluster, job, timeout_s=300) for job in jobs)
    gradients = lambda outcome: [{name: found[0] for name, found in results.items()} for results, _ in outcome]
    assert gradients(cold) == gradients(warm) == gradients(verified)
    assert not [name for results, _ in warm for name, (_, lowered) in results.items() if lowered]
    assert not warm.compiles and not cold.warnings + warm.warnings + verified.warnings


@pytest.mark.gpu
def test_hugging_faces_trainer_flex_attention_and_users_kernels_are_plain_and_verify(cluster):
    def scenario(rank, verify):
        from torch.nn.attention.flex_attention import flex_attention
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

        @torch.library.triton_op("tests::tripled", mutates_args=())
        def tripled(x: torch.Tensor) -> torch.Tensor:
            torch.library.wrap_triton(kernels.scale)[(1,)](y := x.clone(), 32, TAG=1, BLOCK=32)
            return y

        def with_kernels(x):
            tuned[(1,)](y := x + 1, 32, TAG=0)
            return tripled(y)

        rank.export_variables()
        os.environ["LOCAL_RANK"] = "0"
        with compile_once.activate(
            cache_dir=rank.run / str(rank.node), archive=cluster.folder / "archive", verify=verify
        ) as job:
            lowered, tuned = inductor.watch_lowerings(), kernels.tuned(restore_value=["x"])
            set_seed(0)
            config = LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4)
            samples = [dict.fromkeys(("input_ids", "labels"), each) for each in torch.randint(1000, (8, 64))]
            options = {"torch_compile": True, "bf16": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
            arguments = TrainingArguments(str(rank.run), report_to=[], save_strategy="no", max_steps=2, **options)
            loss = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples).train()[1]
            heads = torch.ones(1, 2, 128, 16, device="cuda", requires_grad=True)
            torch.compile(flex_attention)(heads, heads * 2, heads * 3).sum().backward()
            assert torch.compile(with_kernels)(torch.ones(32, device="cuda")).tolist() == [12] * 32
            rank.meet("done")
            return loss, len(lowered), job.report().ranks[rank.index]

    cold, warm, verified = outcomes = [
        cluster.run(
            lambda rank, on=on: scenario(rank, on), ranks=2, nodes=2, stand_in=False, env={"HF_HUB_OFFLINE": "1"}
        )
        for on in (False, False, True)
    ]
    graphs = verified[0][1]
    assert graphs <= cold[0][1] + cold[1][1] <= graphs + 1  # An early backward's key may be guessed wrong.
    assert warm[0][1] == warm[1][1] == 0 and verified[0][2].verified > graphs
    for outcome in outcomes:
        assert outcome[0][0] == cold[0][0] and not outcome.warnings
        assert not [figures.not_shared for *_, figures in outcome if figures.not_shared or figures.not_archived]


@pytest.mark.gpu
def test_a_rank_with_a_receive_pending_does_not_make_its_sender_wait_for_a_graph(cluster):
    def scenario(rank):
        with compile_once.activate(wait_timeout_s=30):
            x = torch.ones(64, device=init_group(rank, "nccl", 300))
            inductor.watch_lowerings(lambda _: rank.signal("lowering"))
            if rank.index < 2:  # NCCL blocks in the first exchange between two ranks.
                dist.recv(x, 0) if rank.index else dist.send(x, 1)
            pending = dist.irecv(torch.empty_like(x), 0) if rank.index == 1 else rank.wait_for("lowering")
            output = torch.compile(lambda x: x.sin() + 1)(x)
            if rank.index < 2:
                pending.wait() if rank.index else dist.send(output, 1)
            torch.testing.assert_close(output, x.sin() + 1)
            rank.meet("done")

    outcome = run_on_three_hosts(cluster, scenario)
    assert not outcome.warnings and "was blocked" not in outcome.log


@pytest.mark.gpu
@pytest.mark.parametrize("own_keys", [False, True])
def test_every_kind_of_template_is_tuned_once_on_a_gpu(cluster, own_keys):
    def scenario(rank):
        from torch._inductor.select_algorithm import AlgorithmSelectorCache
        from torch.nn.attention.flex_attention import flex_attention

        def model(images, filters, matrices, bias):
            heads = torch.nn.functional.conv2d(images, filters).reshape(2, 2, 256, 16)
            attended = flex_attention(heads, heads, heads).reshape(2, 128, 64)
            return torch.addmm(bias, torch.bmm(attended, matrices).flatten(0, 1), matrices[0]).sin()

        def benchmark(original, _, args, kwargs):
            timed.append(args[0][-1].name.rstrip("_0123456789"))
            return original(*args, **kwargs)

        timed = []
        if own_keys:
            inductor.use_own_keys(rank.index)
        with compile_once.activate(), torch.no_grad():
            rank.init_group()
            wrapt.wrap_function_wrapper(AlgorithmSelectorCache, "benchmark_choices", benchmark)
            programs = inductor.programs()
            torch.manual_seed(0)
            shapes = [(2, 16, 18, 18), (32, 16, 3, 3), (2, 64, 64), (64,)]
            inputs = [torch.randn(shape, device="cuda", dtype=torch.half) / 8 for shape in shapes]
            output = torch.compile(model, mode="max-autotune-no-cudagraphs")(*inputs)
            torch.testing.assert_close(output, model(*inputs), atol=0.01, rtol=0.01)
            rank.meet("done")
        return programs, output.tolist(), timed

    first, second = outcome = cluster.run(scenario, ranks=2, nodes=2, stand_in=False)
    outcome.assert_compiled_once()
    assert first[:2] == second[:2] and not outcome.warnings
    timed = first[2] + second[2]
    assert len(timed) == 4 and all(any(kind in name for name in timed) for kind in ("bmm", "_mm", "conv", "flex"))


@pytest.mark.gpu
def test_loading_a_kernel_on_a_busy_gpu_does_not_stop_the_threads_that_compile_for_peers(cluster):
    def scenario(rank):

        def longest_pause_s(start_thread, function):
            ticks, is_done = [], threading.Event()

            def tick():
                while not is_done.wait(0.01):
                    ticks.append(time.monotonic())

            torch.cuda._sleep(8_000_000_000)  # Cycles: four seconds or more.
            start_thread(tick)
            torch.compile(function)(x)
            time.sleep(0.1)
            is_done.set()
            torch.cuda.synchronize()
            return max(later - earlier for earlier, later in itertools.pairwise(ticks))

        with compile_once.activate():
            torch.compile(lambda x: x + 1)(x := torch.ones(1, device="cuda"))
            torch.cuda._sleep(1)
            plain_s = longest_pause_s(lambda tick: threading.Thread(target=tick).start(), lambda x: x + 2)
            return plain_s, longest_pause_s(busy.run_as_a_compile, lambda x: x + 3)

    plain_s, pool_s = cluster.run(scenario, stand_in=False)[0]
    assert pool_s < 1.5 < plain_s
