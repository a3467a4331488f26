"""The versions of the driver, CUDA, Triton, torch and this library, read without starting CUDA."""

import ctypes
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from ..utils.signals import suppress


def driver_release() -> str | None:
    with suppress(OSError):
        if found := re.search(r"\b\d{3,}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            return found.group()
    return None


def driver_cuda_version() -> str | None:
    """The newest CUDA that NVIDIA's driver supports."""
    number = ctypes.c_int(0)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def versions() -> dict[str, str]:
    import torch

    cuda = driver_cuda_version()
    driver = " ".join(filter(None, [driver_release(), cuda and f"for CUDA {cuda}", "under WSL" * is_wsl()]))
    toolkit = {"ROCm": torch.version.hip} if torch.version.hip else {"driver": driver, "CUDA": torch.version.cuda}
    found = toolkit | {
        "Triton": getattr(sys.modules.get("triton"), "__version__", None),
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    return {name: str(version or "none") for name, version in found.items()}


def own_version() -> str:
    """A copy that is vendored, or only on `PYTHONPATH`, has no metadata, and so no version."""
    try:
        return metadata.version("compile-once")
    except metadata.PackageNotFoundError:
        return "unknown"
