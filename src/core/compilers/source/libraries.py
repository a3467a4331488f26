"""Tells the user's code from that of Triton, torch and Python, which changes only with their versions."""

import sys
import types
from typing import Any

import triton.language as tl

from .references import is_jit, module_of

# What these modules hold depends only on the installed versions, and each set of versions has its own cache.
_FIXED_MODULES = ("triton.language", "triton.experimental", "torch._inductor.runtime.triton_helpers")
_USUAL_ALIASES = {"tl": "language", "gl": "language", "ttgl": "language", "tl_math": "math", "tldevice": "libdevice"}
# Packages whose functions depend only on their arguments.
_PURE = ("triton", "builtins", "math", "operator", "_operator", "functools", "_functools", "copy", "dataclasses")


def is_from_triton(value: Any) -> bool:
    return module_of(value).partition(".")[0] == "triton"


def provides(value: Any) -> bool:
    module = module_of(value)
    # Inductor's kernels are generated, and a function that `exec` made may claim to be built in.
    is_from_exec = module == "builtins" and is_jit(value)
    is_generated = module.startswith("torch._inductor.runtime.compile_tasks") or is_from_exec
    package = module.partition(".")[0]
    return not is_generated and (package in ("triton", "torch") or package in sys.stdlib_module_names)


def is_definition(value: Any) -> bool:
    """Whether it is a module, class or function that Triton, torch or Python provides."""
    if isinstance(value, types.BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType)
    return (isinstance(value, type | types.FunctionType | types.ModuleType) or is_jit(value)) and provides(value)


def is_pure(definition: Any) -> bool:
    """False for a function such as `os.getenv`, whose result cannot be told from the source that calls it."""
    is_function = isinstance(definition, types.FunctionType | types.BuiltinFunctionType)
    return not is_function or module_of(definition).partition(".")[0] in _PURE


def is_fixed_module(module: types.ModuleType) -> bool:
    return module.__name__ in ("triton", "math") or module.__name__.startswith(_FIXED_MODULES)


def has_usual_name(name: str, value: Any, reader: Any) -> bool:
    """False for `exp = libdevice.fast_expf`, or for libdevice's `exp` where `tl` has its own."""
    if module_of(reader).startswith("torch._inductor"):
        return True
    if isinstance(value, types.ModuleType):
        return value.__name__.rpartition(".")[2] == _USUAL_ALIASES.get(name, name)
    return value is getattr(tl, name) if hasattr(tl, name) else getattr(value, "__name__", None) == name


def name_of(value: Any) -> str:
    return f"{module_of(value)}.{getattr(value, '__qualname__', None) or value.__name__}"
