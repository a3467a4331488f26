"""Explains why a kernel or a graph had to be compiled again."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..cache.node import Entry
from ..phases import FIRST_USE, Phases
from . import misses
from .workshop import Workshop


class _ThreadState(threading.local):
    muted = False


_thread = _ThreadState()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For autotune candidates, which differ from each other by design."""
    previous, _thread.muted = _thread.muted, True
    try:
        yield
    finally:
        _thread.muted = previous


def is_generated(source: Any) -> bool:
    return str(source.fn.__module__).startswith("torch._inductor")


def note_kernel(shop: Workshop, key: str, source: Any, entry: Entry | None) -> str:
    """For a kernel that has no entry, gives the reason."""
    if source is None or _thread.muted:
        return misses.CANDIDATE if _thread.muted else ""
    with shop.faults.shield("explaining a compile", "the report leaves it out"):
        # Inductor's kernels are reported as their graph.
        if is_generated(source):
            return misses.GENERATED
        is_new, arguments = entry is None or shop.supply.is_from_this_job(entry), _arguments(source)
        note(shop, f"kernel {source.name}", arguments, is_new=is_new, speak=entry is None)
        if entry is None:
            return misses.explain(shop.supply.cache.root, key, source, arguments)
    return ""


def note(shop: Workshop, name: str, arguments: dict[str, str], *, is_new: bool, speak: bool) -> None:
    before, shop.history[name] = shop.history.get(name), arguments
    if not is_new:
        return
    cause = FIRST_USE if before is None else misses.changes(before, arguments) or "its launch options changed"
    shop.phases.note(name, cause, speak=speak)


def _arguments(source: Any) -> dict[str, str]:
    """What Triton specialised each argument on. Its tables are keyed by name, position or path, by version."""
    names = source.fn.arg_names

    def name_of(key: Any) -> str:
        key = key[0] if isinstance(key, tuple) else key
        return str(key if isinstance(key, str) else names[key])

    arguments = {name_of(key): str(kind) for key, kind in source.signature.items()}
    attrs = source.attrs
    aligned = [key for key in attrs if attrs[key]] if isinstance(attrs, dict) else getattr(attrs, "divisible_by_16", ())
    for key in aligned:
        if name_of(key) in arguments:
            arguments[name_of(key)] += " (a multiple of 16)"
    return arguments | {name_of(key): repr(value) for key, value in source.constants.items()}


class GraphWatch:
    """Reads Dynamo's own records, which cost nothing while no graph compiles."""

    def __init__(self) -> None:
        self._graphs = 0
        self._failures: dict[int, int] = {}

    def check(self, phases: Phases, *, speak: bool) -> None:
        dynamo = sys.modules.get("torch._dynamo.utils")
        graphs = dynamo.counters.get("stats", {}).get("unique_graphs", 0) if dynamo else 0
        is_new, self._graphs = graphs > self._graphs, graphs
        if not dynamo or not is_new:
            return
        explained = False
        for code, failures in list(dynamo.guard_failures.items()):
            if len(failures) > self._failures.get(id(code), 0):
                reason = re.sub(
                    r"^\d+/\d+: ", "", str(getattr(failures[-1], "reason", failures[-1])).strip()
                ).partition("\n")[0]
                phases.note(f"graph {code.co_name}", reason, speak=speak)
                explained = True
            self._failures[id(code)] = len(failures)
        if not explained:
            phases.note("a graph", FIRST_USE, speak=speak)
