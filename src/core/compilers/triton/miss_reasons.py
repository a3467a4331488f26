"""Says why a kernel had to be compiled, and reports a late compile: one after the first step of a phase."""

import functools
from pathlib import Path
from typing import Any

import triton

from ...cache.node_cache import Entry
from ...recorder.phases import FIRST_USE
from ...utils.signals import suppress
from .. import history
from ..context import CompileContext
from ..versions import argument_name
from .compile_state import state

CANDIDATE = "it is an autotune candidate, and no cache had a winner"
GENERATED = "Inductor generated it for a graph, and no cache had it"
_REMEMBERED_KEYS = 200


def is_generated(source: Any) -> bool:
    return str(source.fn.__module__).startswith("torch._inductor")


def note_kernel(context: CompileContext, key: str, source: Any, entry: Entry | None) -> str:
    """Report a kernel that is late. Returns the reason for the miss, if it has no entry."""
    if source is None or state.is_tuning:
        return CANDIDATE if state.is_tuning else ""
    with context.faults.guard("explaining a compile", "the report leaves it out"):
        # Inductor's kernels are reported as their graph.
        if is_generated(source):
            return GENERATED
        is_new, arguments = entry is None or context.cache.is_from_this_job(entry), _arguments(source)
        note_if_late(context, f"kernel {source.name}", arguments, is_new=is_new, warn=entry is None)
        if entry is None:
            return _why_missed(context.root, key, source, arguments)
    return ""


def note_if_late(context: CompileContext, name: str, arguments: dict[str, str], *, is_new: bool, warn: bool) -> None:
    before, context.last_arguments[name] = context.last_arguments.get(name), arguments
    if is_new:
        cause = FIRST_USE if before is None else _changes(before, arguments) or "its launch options changed"
        context.phases.note(name, cause, warn=warn)


def _arguments(source: Any) -> dict[str, str]:
    """What Triton specialised each argument on."""
    name_of = functools.partial(argument_name, source.fn)
    arguments = {name_of(key): str(kind) for key, kind in source.signature.items()}
    attrs = source.attrs
    aligned = [key for key in attrs if attrs[key]] if isinstance(attrs, dict) else getattr(attrs, "divisible_by_16", ())
    for key in aligned:
        if name_of(key) in arguments:
            arguments[name_of(key)] += " (a multiple of 16)"
    return arguments | {name_of(key): repr(value) for key, value in source.constants.items()}


def _why_missed(cache_root: Path, key: str, source: Any, arguments: dict[str, str]) -> str:
    """Compares the kernel with the last one of its name that this node compiled."""
    name = f"{source.fn.__module__}.{source.name}"
    now = {"triton": triton.__version__, "stack": cache_root.name, "code": source.fn.cache_key, "arguments": arguments}
    keys, cause = [], "this node had never compiled it, and neither a peer nor the archive had it"
    with suppress(KeyError, TypeError, AttributeError):
        before = history.read(cache_root, name)
        keys, cause = list(before["keys"]), _difference(before, now, key)
    history.write(cache_root, name, now | {"keys": [*keys, key][-_REMEMBERED_KEYS:]})
    return cause


def _changes(before: dict[str, str], now: dict[str, str]) -> str:
    changed = (name for name in before | now if before.get(name) != now.get(name))
    return ", ".join(f"{name} changed from {before.get(name)} to {now.get(name)}" for name in changed)


def _difference(before: dict[str, Any], now: dict[str, Any], key: str) -> str:
    if before["triton"] != now["triton"]:
        return f"Triton changed from {before['triton']} to {now['triton']}"
    if before["stack"] != now["stack"]:
        return "the version of torch, Python or libc changed"
    if key in before["keys"]:
        return "this node compiled it before, but it was evicted or deleted, or that compile did not finish"
    if before["code"] != now["code"]:
        return "its source, or that of a function that it calls, changed"
    return _changes(before["arguments"], now["arguments"]) or "its launch options, the GPU or a Triton variable changed"
