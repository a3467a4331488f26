"""Gives torch a node of fake GPUs, from `fake_cuda.c`. All of `torch.compile` runs, and no kernel computes anything.

The library must be preloaded. It needs torch's wheel for CUDA 13.
"""

import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path

DEVICES = 16
_PACKAGES = Path(sysconfig.get_path("platlib"))
TOOLKIT = _PACKAGES / "nvidia" / "cu13"
_LIBRARIES = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")


def build(folder):
    """Returns the variables under which a process uses it."""
    command = ["nm", "--dynamic", "--defined-only", *(TOOLKIT / "lib" / name for name in _LIBRARIES)]
    names = set(re.findall(r" T (_*cu\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (TOOLKIT / "include" / "cuda.h").read_text()))
    aliases = "".join(f'int {name}() __attribute__((weak, alias("succeed")));\n' for name in sorted(names))
    (folder / "others.c").write_text(f"static int succeed() {{ return 0; }}\n{aliases}")
    headers = ["-I", TOOLKIT / "include", "-I", _PACKAGES / "triton" / "backends" / "nvidia" / "include"]
    sources = [Path(__file__).with_suffix(".c"), folder / "others.c"]
    library = folder / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, *sources, "-o", library], check=True
    )
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to(library.name)
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(folder), "TRITON_LIBCUDA_PATH": str(folder)}


def is_loaded():
    return hasattr(ctypes.CDLL(None), "has_context")


def avoid_cudnn():
    """It has its own copy of CUDA's runtime."""
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def devices_in_use():
    """Those on which a real process would have a context."""
    flags = (ctypes.c_int * DEVICES).in_dll(ctypes.CDLL(None), "has_context")
    return [index for index, flag in enumerate(flags) if flag]
