"""Which Triton is installed, and whether its internals are ones that we know."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from ..patch_table import KERNEL_NAME, version_of
from ..patch_targets import Namespace, owner_of

OLDEST_TRITON = (2, 3)
CACHE_VARIABLE = "TRITON_CACHE_DIR"
MANAGER_VARIABLE = "TRITON_CACHE_MANAGER"
INDUCTOR_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def triton_installed() -> bool:
    if "triton" in sys.modules:
        return sys.modules["triton"] is not None
    # An empty folder named triton, which an uninstall can leave, has a spec but no origin.
    return getattr(importlib.util.find_spec("triton"), "origin", None) is not None


def triton_version() -> tuple[int, ...]:
    return version_of(importlib.import_module("triton").__name__)


def why_unsupported() -> str | None:
    import triton

    if triton_version() < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, OLDEST_TRITON))}"
    needs = {
        "triton.runtime.cache": ("CacheManager", "FileCacheManager", "get_cache_manager"),
        "triton.compiler.compiler": ("ASTSource", "CompiledKernel", "compile"),
    }
    for module, names in needs.items():
        for name in names:
            if not hasattr(sys.modules.get(module), name):
                return f"Triton {triton.__version__} has no {module}.{name}"
    for target in KERNEL_NAME.targets:
        if not owner_of(target, sys.modules[target.module]):
            return f"Triton {triton.__version__} has no {target.path.replace(':', '.')}"
    return None


def triton_modules() -> list[Any]:
    """Triton's loaded modules. Version 3.3 keeps its backends out of `sys.modules`, so their classes lead to those."""
    modules: list[Any] = [module for name, module in list(sys.modules.items()) if name.startswith("triton.") and module]
    known = {id(vars(module)) for module in modules}
    for backend in getattr(sys.modules.get("triton.backends"), "backends", {}).values():
        for method in (backend.compiler.__init__, backend.driver.__init__):
            if id(namespace := getattr(method, "__globals__", {})) not in known:
                modules.append(Namespace(namespace))
    return modules


@functools.cache
def stack_id() -> str:
    """Equal on hosts that can load each other's launchers. Triton's own keys leave the ABI and libc out."""
    import torch
    import triton

    parts = (sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((*parts, str(torch.__version__), triton.__version__)).encode())
    return digest.hexdigest()[:16]


def tritons_folder() -> Path:
    """Where stock Triton would keep its cache. It starts with `~` for a user who has no home folder."""
    knobs = sys.modules.get("triton.knobs")
    chosen = (knobs.cache.dir if knobs else os.environ.get(CACHE_VARIABLE, "")).strip()
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = chosen or os.path.join(home, ".triton", "cache")
    # Made absolute, it would put a folder named `~` among the user's files.
    is_homeless = folder.startswith("~/") and os.path.expanduser("~") == "~"
    return Path(folder if is_homeless else os.path.abspath(folder))


def inductors_folder() -> Path:
    """Where stock Inductor would keep its cache, found without the seconds that importing it takes."""
    import getpass
    import tempfile

    if chosen := os.environ.get(INDUCTOR_VARIABLE):
        return Path(os.path.abspath(chosen))
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    try:
        temporary = tempfile.gettempdir()
    except FileNotFoundError:  # None can be written, as under a read-only root. The probe will say so.
        temporary = "/tmp"
    return Path(temporary, f"torchinductor_{user}")
