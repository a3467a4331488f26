"""What a rank computes. Only the GPU is stood in for: loading and launching do nothing."""

import gc
import logging
import os

import torch
import torch._inductor.config
import torch._inductor.utils
import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics

from rig import kernels
from rig.driver import Gpu

from . import replay
from .plan import TARGETS

EAGER_KERNELS = 12

gpu = Gpu(seed=0)


def install():
    """Also makes Inductor generate Triton kernels for CPU tensors, and compile them for the stand-in."""
    triton.runtime.driver.set_active(gpu)
    replay.install()
    torch._inductor.config.cpu_backend = "triton"
    torch._inductor.config.cpp.vec_isa_ok = False  # Finding out would take the guest minutes.
    torch._inductor.config.max_autotune_pointwise = True  # More kernels to compile, for the cost of one graph.
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.bench = lambda *args, **kwargs: gpu.milliseconds(None)
    logging.getLogger(triton_heuristics.__name__).disabled = True  # It prints a failed kernel's whole source.
    original = triton.compile
    triton.compile = lambda source, **given: original(source, **given | {"target": gpu.get_current_target()})


def model(x, y):
    return (x * 2 + y).tanh().sum(1), y[:8].exp(), x[:4].sin(), y[:2].cos()


def run(mode):
    if mode == "eager":
        kernels.launch(*range(EAGER_KERNELS))
    else:
        torch.compile(model)(torch.ones(32, 2048), torch.ones(32, 2048))


def begin(target, home):
    """Forget every kernel, and put both caches in `home`: Triton's by its default, Inductor's by its variable."""
    gpu.backend, gpu.arch = TARGETS[target]
    for memory in (replay.compiled, gpu.loaded, gpu.launches, kernels.scale.device_caches):
        memory.clear()
    os.environ.pop("TRITON_CACHE_DIR", None)
    os.environ.update(HOME=str(home), TRITON_HOME=str(home), TORCHINDUCTOR_CACHE_DIR=str(home / "inductor"))
    torch._dynamo.reset()
    torch._inductor.utils.clear_caches()
    gc.collect()


def rehearse(cases, home):
    """Run each on stock and a local disk, which records the compiles and shows that the work is sound."""
    keys = {}
    for target, mode in cases:
        begin(target, home / f"{target}-{mode}")
        run(mode)
        keys[target, mode] = set(replay.compiled)
        assert replay.compiled
    begin(target, home)
    # The ranks are forked from this process, and must not collect its compilers' thread pools.
    gc.freeze()
    return keys
