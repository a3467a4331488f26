"""What a bug report needs besides the checks: the machine, other packages, the settings and the variables."""

import os
import platform
import re
import site
import sys
from importlib import metadata
from pathlib import Path

from ..diagnosis.findings import Finding, ok, warning
from ..distributed import launcher
from ..settings import AUTO_VARIABLE, FIELDS, Settings, is_auto, shown
from ..utils import resources
from ..utils.signals import suppress
from ..utils.text import format_size
from ..utils.urls import MASK, without_password

_PACKAGES = (
    *("lightning", "pytorch-lightning", "transformers", "accelerate", "mosaicml", "mosaicml-streaming", "deepspeed"),
    *("ray", "torchtitan", "fla-core", "liger-kernel", "mamba-ssm", "filelock", "fsspec", "s3fs", "psutil", "wrapt"),
)
_VARIABLES = re.compile(
    r"(COMPILE_ONCE|TRITON|TORCHINDUCTOR|TORCHDYNAMO|TORCH|NCCL)_\w+|CUDA_VISIBLE_DEVICES|CC|TMPDIR"
)
# Any other value is hidden, since a name need not show that it holds a secret.
_SHOWN_NAMES = re.compile(r"COMPILE_ONCE_\w+|\w+_(DIR|PATH|HOME|MANAGER|BACKEND|LOGS|DEBUG|IFNAME)|CC|TMPDIR")
_SHOWN_VALUES = re.compile(r"[\d,.]{0,16}|true|false|on|off", re.IGNORECASE)


def for_bug_report(settings: Settings) -> dict[str, dict[str, str]]:
    machine = {
        "system": platform.platform(),
        "Python": sys.executable,
        "compiles at once": str(resources.compile_slots()),
        "free memory": format_size(resources.free_memory()),
        "job": launcher.job_id() or "none",
    }
    return {
        "machine": machine,
        "packages": _packages(),
        "settings": {name: shown(getattr(settings, name)) for name in FIELDS},
        "variables": {name: _value_of(name) for name in sorted(os.environ) if _VARIABLES.fullmatch(name)},
    }


def check_auto() -> list[Finding]:
    if not is_auto():
        return []
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if any(Path(folder, "compile_once.pth").exists() for folder in folders):
        return [ok("auto", f"{AUTO_VARIABLE} is on, so every training process of this Python is active")]
    cure = "Install the package into this Python with pip or uv. Python reads no .pth file from PYTHONPATH."
    return [warning("auto", f"{AUTO_VARIABLE} is on, but has no effect without compile_once.pth", cure)]


def _packages() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _value_of(name: str) -> str:
    value = os.environ[name]
    return without_password(value) if _SHOWN_NAMES.fullmatch(name) or _SHOWN_VALUES.fullmatch(value) else MASK
