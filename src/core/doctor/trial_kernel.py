"""Compiles and launches one small kernel, as a job would. It starts CUDA and sets variables: run it in a child."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

from ..compilers.error_notes import frames
from ..compilers.versions import CACHE_VARIABLE, MANAGER_VARIABLE, triton_version
from ..diagnosis import causes
from ..diagnosis.findings import Finding, ok, problem, warning
from ..utils.log import describe

TOPIC = "trial"
_ARCH_WITHOUT_GPU = 90


@triton.jit
def add_one(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    at = x + tl.arange(0, 32)
    tl.store(at, tl.load(at) + 1)


def run(cache: Path, gpu: int | None) -> Finding:
    if gpu is None and triton_version() < (3, 0):
        return warning(TOPIC, "this Triton cannot compile without a GPU", "Run doctor where the job runs.")
    os.environ.pop(MANAGER_VARIABLE, None)
    # Triton prints the whole PTX when ptxas fails, which would spoil the command's own output.
    with tempfile.TemporaryDirectory(prefix=".trial-", dir=cache) as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ[CACHE_VARIABLE] = folder
        try:
            return _compile() if gpu is None else _launch(gpu)
        except Exception as error:
            if not (failure := frames.read(error)):
                raise
            cause = causes.cause_of(failure)
            text = f"a kernel failed to {failure.stage.value} ({describe(error)}): {cause.text}"
            return problem(TOPIC, text, cause.cure)


def on_gpu(index: int) -> torch.Tensor:
    torch.cuda.set_device(index)
    return torch.zeros(32, device="cuda")


def _launch(gpu: int) -> Finding:
    add_one[(1,)](x := on_gpu(gpu))
    if x.tolist() != [1.0] * 32:
        return problem(TOPIC, f"a kernel gave wrong numbers on GPU {gpu}", "Take the node out of service, and test it.")
    return ok(TOPIC, f"compiled a kernel, launched it on GPU {gpu} and checked its result")


def _compile() -> Finding:
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", "gfx90a", 64) if torch.version.hip else GPUTarget("cuda", _ARCH_WITHOUT_GPU, 32)
    triton.compile(triton.compiler.ASTSource(add_one, {"x": "*fp32"}), target=target)
    return ok(TOPIC, f"compiled a kernel for {'' if torch.version.hip else 'sm_'}{target.arch}, and did not launch it")
