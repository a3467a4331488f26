"""With a real GPU and nothing stood in for. Run with `make test-gpu`. The large models are in `benchmarks/`."""

import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import compile_once
from compile_once.cli.main import main
from rig import kernels, training
from rig.ranks import wait_until
from rig.stack import needs_composer

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(cluster):
    return lambda scenario, **options: cluster.run(scenario, stand_in=False, **options)


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("held", ["event", "pinned tensor"])
def test_a_cuda_object_in_a_dead_cycle_does_not_crash_a_forked_child(on_gpu, held, library):
    def scenario(rank):
        with compile_once.activate(disable=not library):
            gc.disable()
            cycle = [torch.cuda.Event() if held == "event" else torch.ones(64).pin_memory()]
            cycle[0].record() if held == "event" else cycle[0].to("cuda", non_blocking=True)
            cycle.append(cycle)
            del cycle
            return training.workers_survive(15)

    assert on_gpu(scenario)[0] == library


def test_received_kernels_compute_what_pytorch_does_and_update_in_place_once(on_gpu):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            import toy_model

            a, b = torch.randn(100, 70, device="cuda"), torch.randn(70, 50, device="cuda")
            with job.barrier("step"):
                torch.testing.assert_close(toy_model.matmul(a, b), a @ b, atol=0.1, rtol=0.01)
                winner = kernels.launch_tuned(kernels.tuned(), x=(x := torch.ones(32, device="cuda")))
            assert x.tolist() == [2.0] * 32
        return winner, str(toy_model.kernels.matmul.best_config)

    outcome = on_gpu(scenario, ranks=3, nodes=3)
    outcome.assert_compiled_once()
    assert outcome.agree() and not outcome.warnings


def test_one_rank_times_the_padding_of_a_matrix_product_and_no_random_stream_moves(on_gpu):
    def scenario(rank):
        torch.manual_seed(0)
        a, b = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in ((2048, 1024), (1024, 8191)))
        with compile_once.activate() as job:
            rank.init_group()
            stream = torch.cuda.get_rng_state()
            with job.barrier("step"):
                torch.testing.assert_close(torch.compile(torch.mm)(a, b), a @ b, atol=1, rtol=0.02)
        assert torch.equal(stream, torch.cuda.get_rng_state())
        return torch._dynamo.utils.counters["inductor"]["pad_mm_bench"]

    outcome = on_gpu(scenario, ranks=2, nodes=2)
    assert sorted(outcome.values) == [0, 1] and not outcome.warnings


@pytest.mark.whole_gpu
def test_a_stalling_host_biases_tritons_timer_and_not_ours(on_gpu):
    def scenario(rank):
        import triton.testing

        from compile_once.core.compilers.autotune.timer import GatedTimer

        x = torch.ones(1 << 22, device="cuda")
        prompt, stalling = lambda: x.mul_(1), lambda: (time.sleep(0.001), x.mul_(1))
        timers = (
            lambda launch: triton.testing.do_bench(launch, quantiles=[0.5]),
            lambda f: GatedTimer()(f, [0.5], 40)[0],
        )
        return [timer(stalling) / timer(prompt) for timer in timers]

    stock, ours = on_gpu(scenario)[0]
    assert stock > 10 and ours < 2


def test_a_cached_winner_is_used_during_graph_capture(on_gpu):
    def scenario(rank):
        x, graph = torch.ones(32, device="cuda"), torch.cuda.CUDAGraph()
        with compile_once.activate():
            kernels.launch_tuned(kernels.tuned(), x=x)
            with torch.cuda.graph(graph):
                kernels.launch_tuned(kernels.tuned(), x=x)
        graph.replay()
        return x[0].item()

    assert on_gpu(scenario)[0] == 4


def test_the_warm_up_takes_no_more_gpu_memory_than_a_step_and_restores_its_random_stream(on_gpu):
    def scenario(rank):
        model = torch.nn.Sequential(torch.nn.Dropout(), *(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
        step = lambda: model(torch.ones(8, 2048, device="cuda")).sum().backward()
        step()
        model.zero_grad()
        peak, stream = torch.cuda.max_memory_allocated(), torch.cuda.get_rng_state()
        with compile_once.activate() as job:
            assert job.warm_up(step, model)
        return torch.cuda.max_memory_allocated() - peak, torch.equal(stream, torch.cuda.get_rng_state())

    growth, same_stream = on_gpu(scenario)[0]
    assert growth < 1 << 20 and same_stream


def test_nccls_timeout_is_stretched_and_put_back(on_gpu):
    def scenario(rank):
        rank.export_variables()
        with compile_once.activate(barrier_timeout_s=4000) as job:
            dist.init_process_group("nccl")
            read = lambda: dist.group.WORLD._get_backend(torch.device("cuda")).options._timeout.total_seconds()
            with job.barrier("step"):
                dist.all_reduce(torch.ones(1, device="cuda"))
                inside = read()
            return inside, read()

    assert on_gpu(scenario)[0] == (4000, 600)


def test_nccls_first_collective_after_any_number_of_scopes_is_stretched_once_and_later_ones_are_not(on_gpu):
    def scenario(rank):
        def is_queued_with(seconds):
            work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
            return nccl._verify_work_timeout(work, timedelta(seconds=seconds))

        rank.export_variables()
        with compile_once.activate(barrier_timeout_s=4000) as job:
            dist.init_process_group("nccl")
            nccl = dist.group.WORLD._get_backend(torch.device("cuda"))
            for _ in range(2):
                for number in range(3):
                    with job.step("train", number, first=True):
                        pass
                assert is_queued_with(4000)
                wait_until(lambda: is_queued_with(600), 10)

    on_gpu(scenario)


def same_with_and_without_warm_up(on_gpu, scenario):
    """The second run finds the first one's winners, so the two must agree to the bit."""
    warm = on_gpu(lambda rank: scenario(rank, warmup=True))
    warm.assert_compiled_once()
    assert not warm.warnings
    assert torch.equal(warm[0], on_gpu(scenario)[0])
    torch.testing.assert_close(warm[0], on_gpu(lambda rank: scenario(rank, disable=True))[0])


def flat_weights(model):
    return torch.cat([getattr(each, "_local_tensor", each).detach().flatten().cpu() for each in model.parameters()])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_lightning_trains_on_nccl(on_gpu, strategy):
    def scenario(rank, **settings):
        from lightning.pytorch import seed_everything
        from lightning.pytorch.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard

        from compile_once.callbacks.lightning import CompileOnce

        callback = CompileOnce(**settings)
        from lightning_trainer import Classifier

        class Model(Classifier):
            def configure_model(self):
                if strategy == "fsdp2":
                    fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        seed_everything(0)
        rank.export_variables()
        chosen = ModelParallelStrategy(1, 1) if strategy == "fsdp2" else strategy
        training.trainer(rank, callback, accelerator="cuda", strategy=chosen).fit(model := Model())
        assert dist.get_backend() == "nccl"
        return flat_weights(model)

    same_with_and_without_warm_up(on_gpu, scenario)


@needs_composer
def test_composer_trains_on_the_gpu(on_gpu):
    def scenario(rank, **settings):
        from composer import Trainer
        from composer.models import ComposerClassifier

        from compile_once.callbacks.composer import CompileOnce

        algorithm = CompileOnce(**settings)
        from toy_model import ToyModel, dataset

        torch.manual_seed(0)
        model = ComposerClassifier(ToyModel(), num_classes=2, loss_fn=cross_entropy)
        data = {name: DataLoader(dataset(), 32, num_workers=1) for name in ("train_dataloader", "eval_dataloader")}
        options = {"max_duration": "1ep", "device": "gpu", "precision": "fp32", "progress_bar": False, "seed": 1}
        Trainer(
            model=model, algorithms=algorithm, optimizers=torch.optim.SGD(model.parameters(), 0.1), **data, **options
        ).fit()
        return flat_weights(model)

    same_with_and_without_warm_up(on_gpu, scenario)


def test_the_attention_example_falls_back_where_its_backward_pass_does_not_fit(on_gpu):
    def scenario(rank):
        from torch.nn.functional import scaled_dot_product_attention as pytorchs

        from attention_fallback import WIDTH, inputs, triton_attention

        def gradients(attention, q, k, v):
            return torch.autograd.grad(attention(q, k, v).float().square().sum(), (q, k, v))

        with compile_once.activate() as job:
            rank.init_group()
            narrow, wide = (inputs(torch.device("cuda"), width) for width in (32, WIDTH))
            assert job.choose(triton_attention, pytorchs, probe=lambda f: f(*narrow)) is triton_attention
            ours, theirs = gradients(triton_attention, *narrow), gradients(pytorchs, *narrow)
            torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.05)
            assert job.choose(triton_attention, pytorchs, probe=lambda f: f(*wide)) is pytorchs
            assert all(gradient.isfinite().all() for gradient in gradients(pytorchs, *wide))
            rank.meet("done")

    assert "of shared memory, and this GPU has" in on_gpu(scenario, ranks=2).log


def test_the_drivers_own_refusals_are_explained(on_gpu):
    def scenario(rank):
        def out_of_bounds(_):
            kernels.indirect[(1,)](torch.tensor([64], device="cuda"), BLOCK=32)

        with compile_once.activate() as job:
            with pytest.raises(RuntimeError, match="70000 programs on axis 1"):
                kernels.scale[(1, 70_000)](torch.ones(32, device="cuda"), 32, TAG=0, BLOCK=32)
            with pytest.raises(RuntimeError, match="left the CUDA context of rank 0 unusable"):
                job.choose("fast", "safe", probe=out_of_bounds)

    on_gpu(scenario)


def test_doctor_launches_a_kernel(on_gpu):
    outcome = on_gpu(lambda rank: main(["doctor"]))
    assert outcome[0] == 0 and "launched it on GPU 0 and checked its result" in outcome.output
