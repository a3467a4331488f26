"""Finds what the program has changed in Triton's back end. A worker would lack it, and Triton's key leaves it out.

A back end's module is compared with a second run of its file, and the C bindings must hold only what C defines. So it
does not matter whether a change was made before or after activation.
"""

import enum
import functools
import hashlib
import importlib.machinery
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import triton

from ...patches import without_hook
from ..source.pass_through import passes_through
from ..source.patch_text import text_of, with_variables

Change = tuple[str, Any]  # An attribute's name, and what the program has put there.

_TRITON = os.path.dirname(triton.__file__)
_LAST_STAGES = ("make_cubin", "make_hsaco")
_NATIVE_PACKAGES = ("builtins", "nanobind", "pybind11_builtins", "triton")
_ABSENT = object()

_texts: dict[int, tuple[object, str]] = {}  # Kept, or a patch that counts its calls would give every compile a new key.


def names() -> list[str]:
    return sorted(name for name, _ in _changes())


def digest() -> str:
    """Equal in processes that have made the same changes. Empty if the back end is as installed."""
    lines = []
    for name, found in _changes():
        value = without_hook(found)  # Each activation wraps it anew.
        if id(value) not in _texts:
            _texts[id(value)] = value, text_of(value)
        lines.append(f"{name} = {with_variables(_texts[id(value)][1])}")
    return hashlib.sha256("\n".join(sorted(lines)).encode(errors="replace")).hexdigest() if lines else ""


def _changes() -> Iterator[Change]:
    compiler = sys.modules["triton.compiler.compiler"]
    if hasattr(compiler, "make_backend"):
        classes = [each.compiler for each in compiler.backends.values()]
        if not _is_tritons(compiler.make_backend):
            yield "make_backend", compiler.make_backend
    else:
        classes = [compiler.CUDABackend]
    for backend in classes:
        if found := _module_of(backend):
            installed = _as_installed(found["__file__"], found["__name__"])
            yield from _differences(backend.__name__, found, installed, found["__name__"])
            if found.get(backend.__name__) is not backend:
                yield "the registered back end", backend
    if not _bindings().is_current():
        _bindings.cache_clear()
    yield from _bindings().changes


def _is_tritons(function: Any) -> bool:
    return type(function) is types.FunctionType and function.__code__.co_filename.startswith(_TRITON)


@functools.cache
def _module_of(backend: type) -> dict[str, Any] | None:
    """The globals of NVIDIA's or AMD's back end, which Triton 3.0 to 3.3 keep out of `sys.modules`."""
    for kind in backend.__mro__:
        if kind.__name__ in ("CUDABackend", "HIPBackend"):
            for function in filter(_is_tritons, vars(kind).values()):
                return function.__globals__  # type: ignore[no-any-return]
    return None


@functools.cache
def _as_installed(file: str, name: str) -> dict[str, Any]:
    namespace = {"__name__": name, "__file__": file, "__package__": name.rpartition(".")[0]}
    exec(importlib.machinery.SourceFileLoader(name, file).get_code(name) or "", namespace)
    return namespace


def _differences(label: str, found: Mapping[str, Any], installed: Mapping[str, Any], module: str) -> Iterator[Change]:
    is_module = "__file__" in installed
    for name in {*found, *installed}:
        value, expected = found.get(name, _ABSENT), installed.get(name, _ABSENT)
        if value is expected or (name in _LAST_STAGES and _only_observes(value, expected)):
            continue
        if isinstance(expected, type) and expected.__module__ == module and isinstance(value, type):
            yield from _differences(name, vars(value), vars(expected), module)
            continue
        is_code = any(callable(each) or isinstance(each, classmethod | property) for each in (value, expected))
        # A class's other attributes are defaults of options, which are in the key. What starts empty is a cache.
        is_constant = is_module and not name.startswith("__") and expected not in (_ABSENT, None, {}, [])
        if (is_code or is_constant) and not _is_same(value, expected):
            yield f"{label}.{name}", value


def _only_observes(stage: Any, installed: Any) -> bool:
    """Programs wrap the last stage to count or time compiles, which is no change."""
    return passes_through(stage, lambda inner: _is_same(inner, getattr(installed, "__func__", installed)))


def _is_same(value: Any, expected: Any) -> bool:
    value, expected = without_hook(value), without_hook(expected)
    if value is expected or type(value) is not type(expected):
        return value is expected
    if isinstance(value, types.FunctionType):
        has_same_defaults = repr(value.__defaults__) == repr(expected.__defaults__)
        return value.__code__ == expected.__code__ and (has_same_defaults or value.__name__ == "__init__")
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return False
    for inner in ("__func__", "__wrapped__", "fget", "func"):
        if hasattr(expected, inner):
            return _is_same(getattr(value, inner), getattr(expected, inner))
    has_own_equality = any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    return not has_own_equality or bool(value == expected)


class _Bindings:
    """The attributes of `libtriton` at one time. They are many, so they are judged again only if one is replaced."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._judge("libtriton", sys.modules["triton._C.libtriton"])
        self._judged = self._values()

    def is_current(self) -> bool:
        values = self._values()
        return len(values) == len(self._judged) and all(map(operator.is_, values, self._judged))

    def _values(self) -> list[Any]:
        values: list[Any] = []
        for namespace in self._namespaces.values():
            values += namespace.values()
        return values

    def _judge(self, label: str, owner: Any) -> None:
        self._namespaces[id(owner)] = vars(owner)
        for name, value in list(vars(owner).items()):
            if name.startswith("__") and not callable(value):
                continue
            if type(value) is types.ModuleType or (isinstance(value, type) and _is_native(value)):
                if id(value) not in self._namespaces and not isinstance(value, enum.EnumMeta):
                    self._judge(f"{label}.{name}", value)
            elif not _is_from_c(name, value):
                self.changes.append((f"{label}.{name}", value))


_bindings = functools.cache(_Bindings)


def _is_native(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _NATIVE_PACKAGES


def _is_from_c(name: str, value: Any) -> bool:
    value = value.__func__ if type(value) is staticmethod else value
    if type(value) in (types.FunctionType, types.MethodType) or not _is_native(type(value)):
        return _is_tritons(value)
    # One pass may have been put in the place of another.
    return not callable(value) or name.startswith("_") or getattr(value, "__name__", name) == name
