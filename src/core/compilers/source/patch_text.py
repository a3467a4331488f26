"""Describes what a program has put into Triton's back end, in words that are equal in every process that does so.

A variable of the environment that it names counts with its value. What cannot be described, such as a read of the
rank, gets words that no other process has.
"""

import dis
import functools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import triton
import wrapt

from ...patches import without_hook
from ...utils.signals import suppress
from . import libraries
from .constants import only_this_process
from .references import module_of

_BACKENDS = os.path.join(os.path.dirname(triton.__file__), "backends")
_RANK_QUERIES = ("get_rank", "get_node_local_rank", "current_device")
_MAX_DEPTH = 8
_MAX_PARTS = 100


def text_of(value: Any, depth: int = 0) -> str:
    """A function's code and the values that it holds or reads, with no path, line number or address."""

    def each(parts: Iterable[Any]) -> list[str]:
        parts = list(parts)
        return [text_of(part, depth + 1) for part in parts] if len(parts) <= _MAX_PARTS else [only_this_process()]

    value = without_hook(value)
    kind = type(value)
    if isinstance(value, str) and value.isidentifier():
        return f"${{{value}}}"
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if depth > _MAX_DEPTH:
        return only_this_process()
    if issubclass(kind, wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper):
        return str(each([value._self_wrapper, value.__wrapped__]))
    if kind is types.CodeType:
        if any(map(_differs_by_process, dis.get_instructions(value))):
            return only_this_process()
        return str((value.co_code.hex(), value.co_names, list(map(text_of, value.co_consts))))
    if kind is types.FunctionType and _BACKENDS in value.__code__.co_filename:  # Before 3.4 they have no module's name.
        return value.__qualname__  # type: ignore[no-any-return]
    if kind is types.FunctionType and not _is_installed(value):
        return str((text_of(value.__code__), each(_values_read_by(value))))
    if kind in (staticmethod, classmethod, types.MethodType):
        return text_of(value.__func__, depth + 1)
    if kind is functools.partial:
        return str(each([value.func, value.args, value.keywords]))
    if isinstance(value, list | tuple):
        return str(each(value))
    if isinstance(value, set | frozenset | Mapping):
        return str(sorted(each(value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, type) and not libraries.provides(value):
        return str(each(part for name, part in vars(value).items() if callable(part)))
    if isinstance(value, types.ModuleType) or libraries.is_definition(value):
        return f"{module_of(value)}.{value.__name__}"
    if libraries.provides(value) and kind is not types.SimpleNamespace:
        return str((kind.__name__, each([getattr(value, "__name__", None), getattr(value, "__wrapped__", None)])))
    return str(each([kind, getattr(value, "__dict__", None)]))


def with_variables(text: str) -> str:
    """Adds the present value of each variable that one of the text's strings may name."""
    return re.sub(r"\$\{(\w+)\}", lambda name: f"{name[0]}={os.environ.get(name[1])!r}", text)


def _differs_by_process(step: dis.Instruction) -> bool:
    """An import of the program's own module counts, since what that holds is not followed."""
    if step.opname == "IMPORT_NAME":
        return step.argval.partition(".")[0] not in (*sys.stdlib_module_names, "torch", "triton")
    return step.argval in _RANK_QUERIES


def _is_installed(function: types.FunctionType) -> bool:
    """A wrapper that `functools.wraps` made has the module of what it wraps, but globals of its own."""
    return libraries.provides(function) and function.__globals__.get("__name__") == function.__module__


def _values_read_by(function: types.FunctionType) -> list[Any]:
    values = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            values.append(cell.cell_contents)
    names = list(_names_in(function.__code__))
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    own_modules = [each for each in values if isinstance(each, types.ModuleType) and not libraries.provides(each)]
    return values + [vars(module)[name] for module in own_modules for name in names if name in vars(module)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
