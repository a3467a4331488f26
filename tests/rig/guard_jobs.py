"""Small jobs that between them reach every guarded step. Each gives a result that must be the same as on stock."""

import ctypes
import errno
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from triton.runtime.cache import FileCacheManager

import compile_once
from compile_once.core import auto
from compile_once.core.compilers.context import current_context
from compile_once.core.job import live_activation
from compile_once.core.warmup.passes import WarmUp

from . import busy, graph_jobs, guards, inductor, kernels, other_compilers
from .driver import Gpu
from .namespaces import needs_mounts, private_mounts, tmpfs
from .ranks import wait_until
from .stack import TORCH, TRITON, needs_streaming

BLOCKS = (32, 64)
# To its peers a rank that fails to vote is a silent one, for which they wait until these deadlines.
IMPATIENT = {"wait_timeout_s": 5, "barrier_timeout_s": 5}


@dataclass(frozen=True)
class Scenario:
    """`work(rank, job)` runs on each rank, each on a node of its own, and gives the result."""

    work: Callable
    _: KW_ONLY
    ranks: int = 2
    settings: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    before: Callable = lambda rank: None  # Runs before the activation.
    preload: str = "rig.preload"
    needs: tuple = ()  # `skipif` marks, for a step that only some stacks have.
    warns_of: tuple = ()  # What the job is warned of even if no step fails.

    @property
    def can_run(self):
        return not any(mark.args[0] for mark in self.needs)

    def __call__(self, rank):
        torch.manual_seed(rank.index)
        rank.gpu.computes = True
        rank.gpu.milliseconds = lambda launch: 1 + 1 / getattr(launch, "BLOCK", 1)
        self.before(rank)
        with compile_once.activate(**self.settings) as job:
            if rank.world > 1:
                rank.init_group()
            result = self.work(rank, job)
            if rank.world > 1:  # A rank that still waits for a peer's work would hold the others here.
                dist.barrier()
        rank.meet("closed")
        return result, torch.rand(1).item()


SCENARIOS = {}


def scenario(**options):
    def register(work):
        SCENARIOS[work.__name__] = Scenario(work, **options)
        return work

    return register


def with_inductor(**options):
    usual = {"before": inductor.install, "preload": "rig.preload_inductor", "env": graph_jobs.NO_WORKERS}
    return scenario(**usual | options)


def scaled(tag=0):
    x = torch.arange(32.0)
    kernels.scale[(1,)](x, 32, TAG=tag, BLOCK=32)
    return x.tolist()


def tuned(tuner):
    x = torch.arange(32.0)
    return kernels.launch_tuned(tuner, x=x), x[0].item()


def new_tuner():
    return kernels.tuned(kernels.configs(BLOCKS), restore_value=["x"])


@scenario()
def kernel(rank, job):
    with job.barrier("train"):
        values = scaled()
    with job.step("train", 1):
        job.report()
    return values, sorted(rank.gpu.loaded)


@scenario(settings={"archive": "archive", "report_file": "report.json", "cache_limit_gb": 1e-6})
def upkeep(rank, job):
    with job.barrier("train"):
        values = scaled()
    return values


@scenario(ranks=1)
def settled(rank, job):
    values = scaled()
    deadline = time.monotonic() + 15  # The step that is to fail may be none that the clock's thread takes.
    wait_until(lambda: job.settings.disable or guards.has_failed(rank.run) or time.monotonic() > deadline)
    return values


@scenario(warns_of=("failed with CompilationError",))
def kernel_error(rank, job):
    with pytest.raises(triton.CompilationError) as caught, job.barrier("train"):
        kernels.undefined[(1,)](torch.ones(1))
    return str(caught.value), scaled()


@scenario()
def tuner(rank, job):
    with job.barrier("train"):
        return tuned(new_tuner())


@scenario(settings={"background_tuning": True})
def background(rank, job):
    def has_ended():
        results.append(tuned(tuner))
        dist.all_reduce(waiting := torch.tensor(int(type(tuner.cache) is not dict)))
        return not waiting

    tuner, results = new_tuner(), []
    wait_until(has_ended)
    return {value for _, value in results}  # Which config ran may differ, by the setting's own terms.


def train(job, forward):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()))

    def step():
        forward()
        model(torch.rand(2, 4)).sum().backward()

    job.warm_up(step, model)
    step()
    return [each.grad.tolist() for each in model.parameters()]


@scenario()
def warm_up(rank, job):
    tuner = new_tuner()
    return train(job, lambda: tuned(tuner))


@scenario(settings=IMPATIENT)
def quick_warm_up(rank, job):
    return train(job, lambda: None)


@scenario(settings=IMPATIENT, warns_of=("the warm-up is skipped",))
def refused_warm_up(rank, job):
    model = torch.nn.Linear(4, 4) if rank.index else torch.nn.LazyLinear(4)
    job.warm_up(lambda: model(torch.ones(4)), model)
    return model(torch.ones(4)).tolist()


@scenario(settings=IMPATIENT, warns_of=("the warm-up pass failed",))
def failing_warm_up(rank, job):
    """As a callback's, whose failure the trainer does not see."""

    def step():
        if rank.index:
            raise ValueError("this step cannot be rehearsed")

    if live := live_activation(job):
        live.warm_up(WarmUp(step, [torch.nn.Identity()], "train"))


@scenario(settings=IMPATIENT, warns_of=("choose(): ",))
def choice(rank, job):
    return job.choose("fast", "safe", probe=["safe"].index)


@scenario()
def interrupted_choice(rank, job):
    def probe(_):
        rank.meet("probing")  # A rank that came later would be told of the other's exit, and not probe.
        sys.exit()

    with pytest.raises(SystemExit):
        job.choose("fast", probe=probe)


@scenario(warns_of=("shares kernels only within its node",))
def lost_store(rank, job):
    if context := current_context():
        context.peers.claims().client.close()
    return scaled()


def train_with_no_call_of_ours(rank):
    auto.watch()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{rank.port}", rank=0, world_size=1)
    dist.new_group()
    scaled()
    torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1).step()


@scenario(ranks=1, before=train_with_no_call_of_ours, env={"COMPILE_ONCE_AUTO": "1"})
def automatic(rank, job):
    return scaled(1)


@scenario(settings={"verify": True})
def verifying(rank, job):
    return scaled()


class OwnManager(FileCacheManager):
    pass


@scenario(env={"TRITON_CACHE_MANAGER": f"{__name__}:OwnManager"})
def cache_manager(rank, job):
    return scaled()


@scenario(
    settings={"tune_on_every_rank": "scale"},
    env={"TRITON_CACHE_AUTOTUNING": "1"},
    needs=(pytest.mark.skipif(TRITON < (3, 4), reason="this Triton keeps no winners"),),
)
def kept_winner(rank, job):
    return tuned(new_tuner())


@scenario(ranks=1, needs=(pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning"),))
def logged(rank, job):
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.loggers import CSVLogger

    from compile_once.callbacks.lightning import CompileOnce

    model = BoringModel()
    options = {"max_steps": 2, "accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(callbacks=[CompileOnce()], logger=CSVLogger(rank.run), **options).fit(model)
    return model.layer.weight.tolist()


@scenario()
def forked_worker(rank, job):
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: scaled())
    return list(loader)


def in_spawned_worker():
    Gpu(seed=0).install()
    kernels.launch(0)


@scenario(ranks=1)
def spawned_worker(rank, job):
    arguments = guards.failing, rank.run, pickle.dumps(in_spawned_worker)
    worker = multiprocessing.get_context("spawn").Process(target=guards.run_with_failure, args=arguments)
    worker.start()
    worker.join()
    return worker.exitcode


@scenario(ranks=1, needs=(pytest.mark.skipif(TORCH >= (2, 14), reason="this torch's lock needs no guard"),))
def extension(rank, job):
    from torch.utils import cpp_extension

    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # For ninja.
    (source := rank.run / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    cpp_extension.load("answer", [str(source)], build_directory=str(rank.run), is_python_module=False)
    return ctypes.CDLL(str(rank.run / "answer.so")).answer()


@scenario(ranks=1, needs=(needs_streaming, needs_mounts))
def streaming(rank, job):
    from streaming.base.util import clean_stale_shared_memory

    private_mounts()
    tmpfs("/dev/shm")
    return clean_stale_shared_memory()


@scenario(ranks=1, needs=(pytest.mark.skipif(TORCH != (2, 7), reason="only this torch starts workers on import"),))
def early_pool(rank, job):
    inductor.install(rank)
    return torch.compile(inductor.doubled)(torch.arange(8.0)).tolist()


@with_inductor()
def graph(rank, job):
    x = torch.arange(8.0, requires_grad=True)
    with job.barrier("train"):
        output = torch.compile(inductor.doubled)(x)
        output.backward(torch.ones(8))
    return output.tolist(), x.grad.tolist()


@with_inductor(ranks=1, settings={"archive": "archive"})
def cached_graph(rank, job):
    outputs = []
    for _ in range(2):
        torch._dynamo.reset()
        with job.barrier("train"):
            outputs.append(torch.compile(inductor.doubled)(torch.arange(4096.0))[:8].tolist())
    return outputs


@with_inductor(ranks=1)
def templates(rank, job):
    inductor.install_timers(rank)
    model = lambda x: ((x @ x).sin(), x[:8].cos())
    return [each.tolist() for each in torch.compile(model, mode="max-autotune-no-cudagraphs")(torch.eye(32))]


@with_inductor()
def padding(rank, job):
    return inductor.pads([2.0, 1.0])


@with_inductor(ranks=1, before=lambda rank: None)
def cpp_library(rank, job, includes=""):
    from torch._inductor import codecache

    graph_jobs.config().cpp.vec_isa_ok = graph_jobs.config().cpp_cache_precompile_headers = False
    return codecache.CppCodeCache.load(includes + 'extern "C" int answer() { return 42; }').answer()


@with_inductor(ranks=1, before=lambda rank: None)
def unshared_cpp_library(rank, job):
    return cpp_library(rank, job, includes='#include "stddef.h"\n')


@with_inductor(ranks=1)
def full_disk(rank, job):
    from torch._inductor import codecache

    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(codecache, "write_atomic", side_effect=full), pytest.raises(OSError) as caught:
        codecache.write("pass", "py")
    return caught.value.errno


def with_static_loader(rank):
    """The real one needs a GPU."""
    from torch._inductor.runtime.triton_heuristics import StaticTritonCompileResult

    StaticTritonCompileResult.make_launcher = lambda _: "loaded"


@with_inductor(ranks=1, before=with_static_loader)
def load_beside_a_compile(rank, job):
    from torch._inductor.runtime.triton_heuristics import StaticTritonCompileResult

    if current_context():
        busy.run_as_a_compile(lambda: rank.wait_for("loaded"))
    loaded = object.__new__(StaticTritonCompileResult).make_launcher()
    rank.signal("loaded")
    return loaded


def with_other_compilers(work):
    has_them = pytest.mark.skipif(not find_spec("tilelang"), reason="needs TileLang and CuTe DSL")
    env = other_compilers.FOR_HOPPER | {"TILELANG_CACHE_DIR": "tilelang"}
    return scenario(ranks=1, preload="rig.preload_kernels", needs=(has_them,), env=env)(work)


@with_other_compilers
def tilelang_kernel(rank, job):
    return other_compilers.TILELANG.run_on_cpu()


@with_other_compilers
def cute_kernel(rank, job):
    return other_compilers.CUTE.build()
