"""Which Triton is installed, and whether its internals are ones that we know."""

import functools
import hashlib
import importlib.util
import platform
import sys
import sysconfig
from typing import Any

from ..patch_table import KERNEL_CACHE, KERNEL_NAME, version_of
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
    for target in (*KERNEL_NAME.targets, *KERNEL_CACHE.targets):
        if not owner_of(target, sys.modules[target.module]):
            return f"Triton {triton.__version__} has no {target.path.replace(':', '.')}"
    return None


def triton_modules() -> list[Any]:
    """Triton's loaded modules, including the backends that version 3.3 keeps out of `sys.modules`."""
    modules: list[Any] = [module for name, module in list(sys.modules.items()) if name.startswith("triton.") and module]
    known = {id(vars(module)) for module in modules}
    for backend in getattr(sys.modules.get("triton.backends"), "backends", {}).values():
        for method in (backend.compiler.__init__, backend.driver.__init__):
            if id(namespace := getattr(method, "__globals__", {})) not in known:
                modules.append(Namespace(namespace))
    return modules


def argument_name(function: Any, key: Any) -> str:
    """Triton's tables of a kernel's arguments are keyed by name, position or path, depending on its version."""
    key = key[0] if isinstance(key, tuple) else key
    return str(key if isinstance(key, str) else function.arg_names[key])


@functools.cache
def stack_id() -> str:
    """Names the software stack: torch, Triton, Python's ABI and libc. Triton's own keys leave the last two out."""
    import torch

    triton = importlib.import_module("triton").__version__ if triton_installed() else None
    parts = (sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((*parts, str(torch.__version__), triton)).encode())
    return digest.hexdigest()[:16]
