"""Makes Inductor generate Triton kernels for CPU tensors, and compile them for the stand-in GPU."""

import functools
import inspect

import triton
import wrapt

from no_gpu import StandInDriver


def install(rank):
    """Call this before activating. It takes effect as Inductor is imported, just ahead of the library's own hooks."""

    def time(tuner, launcher, *args, **kwargs):
        rank.gpu.timed.append((tuner.fn.__name__, launcher.config))
        return rank.gpu.milliseconds(None)

    def on_import(heuristics):
        heuristics.CachingAutotuner.bench = time
        _retarget()

    import torch._inductor.config

    torch._inductor.config.cpu_backend = "triton"
    wrapt.register_post_import_hook(on_import, "torch._inductor.runtime.triton_heuristics")


def in_worker():
    if not _retarget.cache_info().currsize:
        triton.runtime.driver.set_active(StandInDriver())
        _retarget()


def start_workers():
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.process_pool()


def wait_for_workers():
    """Inductor compiles in the rank itself for as long as its workers are starting."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.process_pool().submit(AsyncCompile._get_ready).result()
    while not AsyncCompile().use_process_pool():
        AsyncCompile.process_pool().submit(AsyncCompile._get_ready).result()


def pads(timings_ms):
    """Whether Inductor's own pass pads a product of odd size, given the GPU's timings: unpadded, then padded."""
    import torch
    from torch._inductor.fx_passes import joint_graph, pad_mm
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    for check in ("check_device", "has_triton", "has_triton_for_device", "_pad_pass_measured", "is_mm_compute_bound"):
        setattr(pad_mm, check, lambda *_: True)
    benchmarker.benchmark_gpu = lambda launch, **_: timings_ms.pop(0)
    with FakeTensorMode() as mode:
        takes_device = "device" in inspect.signature(pad_mm._pad_mm_init).parameters
        pad_mm._pad_mm_init(*["cpu"] * takes_device)
        traced = make_fx(lambda a, b: a @ b)(torch.empty(16, 33), torch.empty(33, 16))
    with V.set_fake_mode(mode):
        return bool(joint_graph.patterns.apply(traced.graph))


def winners():
    """The config that each generated kernel ended up with."""
    import gc

    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    tuners = (found for found in gc.get_objects() if type(found) is CachingAutotuner and found.launchers)
    return {tuner.fn.__name__: [str(launcher.config) for launcher in tuner.launchers] for tuner in tuners}


@functools.cache
def _retarget():
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    original, target = triton.compile, StandInDriver().get_current_target()
    triton.compile = lambda source, **given: original(source, **given | {"target": target})


def pool_sizes():
    """Records the size of each pool of workers that starts."""
    import subprocess

    sizes, popen = [], subprocess.Popen.__init__

    def spy(self, command, *args, **kwargs):
        sizes.extend(int(word.split("=")[1]) for word in map(str, command) if word.startswith("--workers="))
        popen(self, command, *args, **kwargs)

    subprocess.Popen.__init__ = spy
    return sizes
