"""Makes a kernel's key cover everything that affects its binary, and not depend on what was compiled before.

For most kernels that is Triton's own key. We patch the hash itself, since Inductor also finds binaries by it.
"""

import copy
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton.language as tl

from ...utils.faults import Faults, user_code
from ..context import sharing_context
from ..source.constants import KernelConstants, only_this_process
from ..source.references import is_jit
from ..versions import triton_version
from . import backend_changes

_REMEMBERED_KEY = "_compile_once_key"


class _ThreadState(threading.local):
    """The last source that this thread hashed."""

    hashed: int | None = None  # Its id.
    stock_hash: str | None = None  # Triton's own hash of it, if ours differs.


_thread = _ThreadState()


def source_hash(original: Callable[[Any], str], source: Any) -> str:
    our_hash = stock_hash = original(source)
    if context := sharing_context():
        extra = _extra_key(source, context.faults)
        with context.faults.guard("naming a kernel", "ranks may each compile it"):
            our_hash = original(_with_stable_keys(source, extra))
        if extra:
            our_hash = hashlib.sha256(f"{our_hash}-{extra}".encode()).hexdigest()[: len(stock_hash)]
    _thread.hashed, _thread.stock_hash = id(source), stock_hash if stock_hash != our_hash else None
    return our_hash


def take_stock_hash() -> str | None:
    """Triton's own hash, for its dump and override folders, so that those of a stock run are found."""
    stock_hash, _thread.stock_hash = _thread.stock_hash, None
    return stock_hash


def has_full_key(source: Any, faults: Faults) -> bool:
    """False if the key lacks constants that we add. A subclass of the source may have a `hash` of its own."""
    hashed, _thread.hashed, _thread.stock_hash = _thread.hashed, None, None
    return hashed == id(source) or not _extra_key(source, faults)


def backend_key(faults: Faults) -> str:
    """Keeps the binaries of a patched back end apart from all others. Empty if it is as installed."""
    with faults.guard("checking Triton's back end", "kernels are compiled in this process, for this process"):
        return backend_changes.digest()
    return only_this_process()


def needs_callers_thread(source: Any, faults: Faults) -> bool:
    """Whether the compile runs the user's code, which a worker lacks, and which may read the state of its thread."""
    knobs = sys.modules.get("triton.knobs")
    if backend_key(faults) or (knobs and getattr(knobs.runtime, "add_stages_inspection_hook", None)):
        return True
    with faults.guard("reading a kernel's constants", "it is compiled in this process, for this process"):
        return KernelConstants(source.fn, source.constants).runs_user_code
    return True


def stable_key(function: Any, extra: str = "") -> str:
    """A function's `cache_key`, as it is in a process that has hashed nothing else.

    In Triton 3.5 to 3.7 it also lists the globals of those helpers that happen to have been hashed before.
    """
    key: str = function.cache_key
    if not (3, 5) <= triton_version() <= (3, 7):
        return key
    if vars(function).get(_REMEMBERED_KEY, ())[:2] != (key, extra):
        vars(function)[_REMEMBERED_KEY] = key, extra, _key_in_new_process(function, {})
    return str(vars(function)[_REMEMBERED_KEY][2])


def _extra_key(source: Any, faults: Faults) -> str:
    with faults.guard("reading a kernel's constants", "it is compiled in this process, for this process"):
        with user_code():
            source.fn.cache_key  # noqa: B018 (Triton refuses some kernels here.)
        return KernelConstants(source.fn, source.constants).digest() + backend_key(faults)
    return only_this_process()


def _with_stable_keys(source: Any, extra: str) -> Any:
    def stable(value: Any) -> Any:
        is_changed = is_jit(value) and (key := stable_key(value, extra)) != value.cache_key
        return SimpleNamespace(cache_key=key) if is_changed else value

    source = copy.copy(source)
    source.fn, source.constants = stable(source.fn), {key: stable(value) for key, value in source.constants.items()}
    return source


def _key_in_new_process(function: Any, hashed: dict[int, tuple[str, dict[Any, Any]]]) -> str:
    """Repeats Triton's hashing, with `hashed` in place of the hash that each function caches."""

    class Finder(sys.modules["triton.runtime.jit"].DependenciesFinder):  # type: ignore[misc]
        """Triton's walk of a function, which hashes each helper afresh."""

        def _update_hash(self, helper: Any) -> None:
            if id(unbound := getattr(helper, "__func__", helper)) in hashed:
                self.used_global_vals.update(hashed[id(unbound)][1])
            key = _key_in_new_process(unbound, hashed)
            self.hasher.update(f"{key}{getattr(helper, 'noinline', False)}".encode())

    function = getattr(function, "__func__", function)
    if id(function) not in hashed:
        hashed[id(function)] = f"recursion:{function._fn_name}", {}
        nonlocals = inspect.getclosurevars(function.fn).nonlocals
        finder = Finder(name=function._fn_name, globals=function.__globals__, nonlocals=nonlocals, src=function.src)
        finder.visit(function.parse())
        used = [(name, value) for (name, _), (value, _) in finder.used_global_vals.items()]
        constants = sorted((pair for pair in used if isinstance(pair[1], tl.constexpr)), key=repr)
        text = f"{finder.ret}{function.starting_line_number}{constants}"
        hashed[id(function)] = hashlib.sha256(text.encode()).hexdigest(), finder.used_global_vals
    return hashed[id(function)][0]
