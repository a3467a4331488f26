"""The cache manager that the program has given Triton, and whether one rank can call it without the others.

It is looked up at each use, as Triton does, since a program may name one at any time.
"""

import dis
import functools
import importlib
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ..utils.signals import suppress
from .versions import MANAGER_VARIABLE

# Besides Python's own: packages that reach files or a server, and never another rank.
_STORAGE_PACKAGES = frozenset({"triton", "filelock", "fsspec", "redis", "boto3", "botocore", "s3fs", "requests"})
_CHANNELS = frozenset({"socket", "_socket", "select", "subprocess", "multiprocessing", "asyncio", "ctypes"})
_LOCAL_QUERIES = frozenset(
    {"get_rank", "get_world_size", "is_initialized", "is_available", "current_device", "gethostname"}
)
# Such a method may belong to an object that the manager gets only while it runs.
_WAITING = re.compile(r"sleep|wait|barrier|broadcast|bcast|all_?(reduce|gather)|recv|blpop", re.IGNORECASE)
_MAX_VALUES = 2000


def chosen() -> Any:
    """The class, or `None` for Triton's own. Raises what Triton would if the variable names no class."""
    if not (cache := sys.modules.get("triton.runtime.cache")):
        return None
    if knobs := sys.modules.get("triton.knobs"):
        manager = knobs.cache.manager_class
    elif path := os.environ.get(MANAGER_VARIABLE):
        module, name = path.split(":")
        manager = getattr(importlib.import_module(module), name)
    else:
        manager = vars(cache).get("__cache_cls")
    return None if manager is cache.FileCacheManager else manager


def why_not_plain() -> str | None:
    """Why the manager may need every rank to call it for every kernel, as on stock. `None` if it only stores files."""
    with suppress(Exception):
        manager = chosen()
        if manager is None:
            return None
        if name := next(_Search().unknown_in(manager), None) or next(_Search().unknown_in(_remote_backend()), None):
            return f"the cache manager {manager.__qualname__} uses {name}, and so may wait for other ranks"
        return None
    return f"the cache manager {os.environ.get(MANAGER_VARIABLE)} cannot be loaded or checked"


def _remote_backend() -> Any:
    if knobs := sys.modules.get("triton.knobs"):
        return knobs.cache.remote_manager_class
    module, _, name = os.environ.get("TRITON_REMOTE_CACHE_BACKEND", "").partition(":")
    return getattr(importlib.import_module(module), name) if module else None


class _Search:
    """Follows a manager's code through its globals and closures, to whatever is not known to act alone."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, frozenset[str]], object] = {}

    def unknown_in(self, value: Any, words: frozenset[str] = frozenset()) -> Iterator[str]:
        """`words` are the attribute names in the code that holds `value`: all that it can read from a module."""
        key = id(value), words if isinstance(value, types.ModuleType) else frozenset()
        if key in self._seen or isinstance(value, str | bytes | int | float | None):
            return
        self._seen[key] = value
        if len(self._seen) > _MAX_VALUES:
            yield "too many objects to check"
        elif isinstance(value, types.ModuleType):
            if not _acts_alone(value.__name__):
                for word in words & vars(value).keys():
                    yield from self.unknown_in(vars(value)[word], words)
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            yield from self._in_definition(value)
        else:
            yield from self.unknown_in(type(value))
            for part in _parts_of(value):
                yield from self.unknown_in(part, words)

    def _in_definition(self, value: Any) -> Iterator[str]:
        # A decorator gives its wrapper the module and name of what it wraps.
        module = str(getattr(value, "__globals__", {}).get("__name__") or value.__module__ or "builtins")
        package = module.partition(".")[0]
        is_library = package == "torch" or package in _CHANNELS or isinstance(value, types.BuiltinFunctionType)
        if _acts_alone(module):
            yield from self.unknown_in(vars(value).get("__wrapped__") if hasattr(value, "__code__") else None)
        elif is_library:
            if value.__name__ not in _LOCAL_QUERIES:
                yield f"{module}.{value.__name__}"
        elif isinstance(value, type):
            for part in (*value.__bases__, *vars(value).values()):
                yield from self.unknown_in(part)
        else:
            yield from self._in_function(value)

    def _in_function(self, function: types.FunctionType) -> Iterator[str]:
        code, scope = function.__code__, function.__globals__
        words = _names_in(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        global_names = _names_in(code, "LOAD_GLOBAL")
        yield from filter(_WAITING.search, sorted(words | global_names))
        reached = [scope[name] for name in global_names & scope.keys()]
        reached += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is still empty.
                reached.append(cell.cell_contents)
        for name in _names_in(code, "IMPORT_NAME"):
            if name in sys.modules:
                reached.append(sys.modules[name])
            elif not _acts_alone(name):
                yield name
        for value in reached:
            yield from self.unknown_in(value, words)


def _acts_alone(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _STORAGE_PACKAGES or (package in sys.stdlib_module_names and package not in _CHANNELS)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple | set):
        parts = list(value.values() if isinstance(value, Mapping) else value)
        return [part for part in parts if not isinstance(part, str | bytes | int | float | tuple)]
    if _acts_alone(type(value).__module__) and not isinstance(value, types.SimpleNamespace):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "__wrapped__", "func", "fget")]
    return list(getattr(value, "__dict__", {}).values())


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType, *operations: str) -> frozenset[str]:
    """The names that these operations take, in the code and in the functions that it defines."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    inner = (_names_in(each, *operations) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*inner))
