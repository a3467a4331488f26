"""Finds the lowerings, decompositions, patterns and back ends that were registered with Inductor from outside torch."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .....utils.files import digest_of
from . import NotPlain, origin

_PASSES = "torch._inductor.fx_passes."
_REMEMBERED_TABLES = 8
_T = TypeVar("_T")


@dataclass(frozen=True)
class Registration:
    """One of them. A pattern's `operator` is that of its last node."""

    kind: str
    operator: Any
    functions: tuple[Any, ...]
    pattern: Any = None

    def __str__(self) -> str:
        return f"a {self.kind} for {self.operator}"

    def applies_to(self, graphs: Collection[Any], operators: Collection[str]) -> bool:
        if self.pattern is None:
            return str(self.operator) in operators
        nodes = (node for graph in graphs for node in graph.nodes if node.target == self.operator)
        return any(self.pattern.match(node) for node in nodes)


class _Rows(tuple[int, ...]):
    """A table as it is now, as a key under which to remember what was read from it. Its copy keeps the ids in use."""

    table: dict[Any, Any]

    def __new__(cls, table: Mapping[Any, Any]) -> "_Rows":
        copy = dict(table)
        rows = super().__new__(cls, map(id, [*copy, *copy.values()]))
        rows.table = copy
        return rows


def foreign(decompositions: Mapping[Any, Any]) -> list[Registration]:
    lowering = sys.modules["torch._inductor.lowering"]
    tables = [
        ("lowering", lowering.lowerings),
        ("lowering", getattr(lowering, "user_lowerings", {})),
        ("layout constraint", lowering._maybe_layout_constraints),
        ("decomposition", decompositions),
    ]
    found = [registration for kind, table in tables for registration in _foreign_in(kind, _Rows(table))]
    for operator, entry in _patterns():
        functions = (entry.extra_check, getattr(entry, "handler", None))
        if any(map(_has_foreign_code, functions)):
            found.append(Registration("pattern", operator, functions, entry.pattern))
    return sorted(found, key=str)


def torchs_own(decompositions: Mapping[Any, Any]) -> list[str]:
    """Which function of torch's handles each ATen operator. A program can change that, as with `make_fallback`.

    Fallbacks are left out, since Inductor adds one when it first meets an operator that has no lowering.
    """
    return [_digest_of(_Rows(table)) for table in (sys.modules["torch._inductor.lowering"].lowerings, decompositions)]


def check_back_ends(devices: Collection[str]) -> None:
    common = sys.modules["torch._inductor.codegen.common"]
    for device in devices:
        generators = common.device_codegens.get(device)
        if generators and any(map(origin.has_foreign_code, vars(generators).values())):
            raise NotPlain(f"the code generator for {device} is not torch's")
        if getattr(common, "custom_backend_passes", {}).get(device):
            raise NotPlain(f"a pass from outside torch is registered for {device}")
    choices = sys.modules["torch._inductor.virtualized"].V.choices
    if not origin.is_provided(choices):
        raise NotPlain(f"Inductor's choices are made by {type(choices).__name__}")


@functools.lru_cache(maxsize=_REMEMBERED_TABLES)
def _foreign_in(kind: str, rows: _Rows) -> list[Registration]:
    table = rows.table.items()
    return [Registration(kind, operator, (each,)) for operator, each in table if _is_foreign(kind, operator, each)]


@functools.lru_cache(maxsize=_REMEMBERED_TABLES)
def _digest_of(rows: _Rows) -> str:
    lines = sorted(
        f"{_name_of(operator)} {_name_of(function)}"
        for operator, function in rows.table.items()
        if getattr(operator, "namespace", None) in ("aten", "prims") and not _is_fallback(function)
    )
    return digest_of("\n".join(lines).encode())


def _is_foreign(kind: str, operator: Any, function: Any) -> bool:
    # A custom operator's lowering may be put together from torch's own functions.
    is_custom = kind == "lowering" and not _is_fallback(function) and _is_custom(operator)
    return is_custom or _has_foreign_code(function)


def _is_fallback(function: Any) -> bool:
    return hasattr(function, "_is_fallback_handler")


def _patterns() -> Iterator[tuple[Any, Any]]:
    """Each of Inductor's passes is a global of its module, or is in a list or dict that is."""
    matcher = sys.modules["torch._inductor.pattern_matcher"].PatternMatcherPass
    passes: dict[int, Any] = {}
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(_PASSES)]:
        for value in list(vars(module).values()):
            members = value.values() if type(value) is dict else value if type(value) is list else [value]
            passes |= {id(member): member for member in members if type(member) is matcher}
    for each in passes.values():
        for (_, operator), entries in list(each.patterns.items()):
            yield from ((operator, entry) for entry in entries)


def _by_identity(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """A table has thousands of rows, is read again whenever it changes, and its values need not be hashable."""
    known: dict[int, tuple[Any, _T]] = {}

    @functools.wraps(function)
    def remembered(value: Any) -> _T:
        if id(value) not in known:
            known[id(value)] = value, function(value)
        return known[id(value)][1]

    return remembered


_has_foreign_code = _by_identity(origin.has_foreign_code)
_is_custom = _by_identity(origin.is_custom_operator)


@_by_identity
def _name_of(value: Any) -> str:
    if origin.is_operator(value):
        return str(value)
    return str(getattr(inspect.unwrap(value), "__qualname__", type(value).__name__))
