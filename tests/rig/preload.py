"""Imported once by the server that ranks are forked from, which saves each rank many seconds."""

import contextlib
import gc
import importlib
import os

os.environ.update(OMP_NUM_THREADS="1", TORCH_WARM_POOL="0")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check starts CUDA, which does not survive a fork.
for name in (
    *("torch", "triton", "triton.testing", "torch._dynamo", "lightning", "pytorch_lightning", "composer", "pytest"),
    *("filelock", "fsspec", "psutil", "tqdm", "wrapt", "jinja2", "networkx", "hypothesis.strategies"),
    "triton.experimental.gluon.nvidia.hopper",  # Triton imports it at the first launch.
    *("compile_once.core.activation", "compile_once.core.compilers.autotune.hooks"),
    *("compile_once.core.compilers.triton.cache_manager", "compile_once.core.compilers.inductor.graphs.hooks"),
):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
del os.environ["TORCH_WARM_POOL"]

# Triton hashes its own 400 MB library once in each process.
for module, name in [
    ("triton.runtime.cache", "triton_key"),
    ("triton.compiler.compiler", "triton_key"),
    ("triton.common.backend", "get_cuda_version_key"),
]:
    with contextlib.suppress(ImportError, AttributeError):
        getattr(importlib.import_module(module), name)()

# Otherwise each rank's first full collection would visit, and so copy, all that was imported.
gc.freeze()
