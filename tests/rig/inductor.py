"""Makes Inductor generate Triton kernels for CPU tensors, and compile them for the stand-in GPU."""

import contextlib
import functools
import inspect
import re
import traceback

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
        if resolve := getattr(heuristics, "_resolve_load_device", None):  # It asks CUDA where to put a bundle's cubins.
            heuristics._resolve_load_device = lambda index, kind: resolve(0 if kind == "cuda" else index, kind)
        _retarget()

    import torch._inductor.config

    config = torch._inductor.config
    config.cpu_backend = "triton"
    config.compile_threads = config.decide_compile_threads()  # It was imported before the test set its variables.
    config.pattern_matcher = config.cpp.vec_isa_ok = False  # Each takes seconds to start.
    wrapt.register_post_import_hook(on_import, "torch._inductor.runtime.triton_heuristics")


def install_timers(rank, device_index=None):
    """Lets Inductor time templates and fusions, of two tile sizes. Returns the list of what this rank times."""
    import torch
    from torch._inductor import select_algorithm
    from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
    from torch._inductor.runtime import benchmarking, hints

    timed = []

    def time(*_, **__):
        callers = {frame.name for frame in traceback.extract_stack()}
        timed.append("fusion" if "benchmark_codegened_module" in callers else "template")
        return rank.gpu.milliseconds(None) * (1 if timed[-1] == "template" else 0.6)

    def two_tiles(original, _, args, kwargs):
        is_kept = (kwargs.get("BLOCK_M"), kwargs.get("BLOCK_N")) in [(16, 16), (32, 32)] and kwargs["num_stages"] <= 2
        return original(*args, **kwargs) if is_kept else NotImplementedError()

    benchmarking.Benchmarker.benchmark_cpu = benchmarking.Benchmarker.benchmark = time
    wrapt.wrap_function_wrapper(select_algorithm.TritonTemplate, "maybe_append_choice", two_tiles)
    torch._inductor.config.max_autotune_gemm_backends = "TRITON"
    # Inductor's own text for these does not parse where it puts it.
    CpuDeviceOpOverrides.import_get_raw_stream_as = lambda *_: "get_raw_stream = lambda _: 0"
    CpuDeviceOpOverrides.device_guard = lambda *_: "torch.no_grad()"
    torch._dynamo.device_interface.CpuInterface.device = lambda _: contextlib.nullcontext()
    if device_index is not None:  # The index is then in the code and in the graph's key, as on a GPU.
        text = hints.DeviceProperties.__repr__
        hints.DeviceProperties.__repr__ = lambda self: text(self._replace(index=device_index))
        torch._dynamo.device_interface.DeviceGuard.__enter__ = lambda _: None
        torch._dynamo.device_interface.DeviceGuard.__exit__ = lambda *_: False
        use_own_keys(device_index)
    return timed


def allow_users_kernels():
    import torch.utils._triton
    from torch._dynamo.device_interface import CpuInterface
    from torch._inductor.runtime import triton_helpers

    torch.utils._triton.has_triton = lambda *args, **kwargs: True
    CpuInterface.raise_if_triton_unavailable = staticmethod(lambda device=None: None)
    if options_for := getattr(triton_helpers, "get_backend_options_for_target", None):
        triton_helpers.get_backend_options_for_target = lambda _: options_for(
            triton.runtime.driver.active.get_current_target()
        )


def doubled(x):
    """A scenario's own functions have no file, and Dynamo 2.7 then reports its wrapper's name in place of theirs."""
    return x.sin() * 2


def use_own_keys(number):
    import torch

    torch.compiler.config.cache_key_tag = str(number)


def watch_lowerings(before=lambda direction: None):
    """Returns the list of graphs that this rank lowers, counted in Inductor's code generator."""
    from torch._inductor import compile_fx

    lowered = []

    def lower(original, _, args, kwargs):
        before(direction := "backward" if kwargs["is_backward"] else "forward")
        graph = original(*args, **kwargs)
        lowered.append(direction)
        return graph

    wrapt.wrap_function_wrapper(compile_fx, "fx_codegen_and_compile", lower)
    return lowered


def programs():
    """The code of each graph that this rank has prepared to run, without comments, device index or files' names."""
    from torch._inductor.output_code import CompiledFxGraph

    texts = []

    def prepare(original, graph, args, kwargs):
        texts.append(re.sub(r"(?m)^ *#.*\n|index=\d+|('\w\w', ')?c[a-z2-7]{51}", "", graph.source_code))
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(CompiledFxGraph, "post_compile", prepare)
    return texts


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
