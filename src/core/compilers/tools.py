"""Finds and checks the tools that the installed Triton needs: the C compiler, Python's headers, libcuda and ptxas."""

import os

import torch

from ..diagnosis import toolchain
from ..diagnosis.findings import Finding
from ..utils.signals import suppress
from .versions import triton_modules


def for_launchers() -> list[Finding]:
    findings = [toolchain.c_compiler(), toolchain.python_headers()]
    if torch.version.hip:
        return findings
    is_versioned = any("libcuda.so.1" in vars(module).get("libraries", ()) for module in triton_modules())
    return [*findings, toolchain.libcuda("libcuda.so.1" if is_versioned else "libcuda.so")]


def check_ptxas(arch: int | None) -> Finding:
    path = ptxas_path(arch)
    # Some versions bring a second ptxas for the newest GPUs, with a variable of its own.
    is_second = path != ptxas_path(None) or "blackwell" in os.path.basename(path or "")
    return toolchain.ptxas(path, "TRITON_PTXAS_BLACKWELL_PATH" if is_second else "TRITON_PTXAS_PATH", arch)


def ptxas_path(arch: int | None) -> str | None:
    for module in triton_modules():
        with suppress(RuntimeError, OSError):  # Triton found none.
            if find := vars(module).get("get_ptxas") or vars(module).get("path_to_ptxas"):
                takes_arch = getattr(find, "__wrapped__", find).__code__.co_argcount
                tool = find(arch or 80) if takes_arch else find()
                return str(getattr(tool, "path", None) or tool[0])
            if find := vars(module).get("_path_to_binary"):  # Triton 3.0 to 3.2.
                return str(find("ptxas")[0])
    return None
