"""Gives a kernel a name that covers all that shapes it, and that is the same whatever was compiled before.

For most kernels that is Triton's own key. It is changed where it is made, since Inductor finds binaries by it.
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

from ..faults import Faults, users_code
from . import workshop
from .constants import Constants, only_this_process
from .references import is_jit
from .versions import triton_version

_REMEMBERED_KEY = "_compile_once_key"


class _ThreadState(threading.local):
    named: int | None = None  # The id of the last source that got its name here.
    stock_hash: str | None = None  # Triton's own hash of that source, if ours differs.


_thread = _ThreadState()


def source_hash(original: Callable[[Any], str], source: Any) -> str:
    name = stock = original(source)
    if shop := workshop.sharing():
        hidden = _hidden_in(source, shop.faults)
        with shop.faults.shield("naming a kernel", "ranks may each compile it"):
            name = original(_with_stable_keys(source, hidden))
        if hidden:
            name = hashlib.sha256(f"{name}-{hidden}".encode()).hexdigest()[: len(stock)]
    _thread.named, _thread.stock_hash = id(source), stock if stock != name else None
    return name


def take_stock_hash() -> str | None:
    """Triton's dump and override folders keep their names, so that those of a stock run are found."""
    stock, _thread.stock_hash = _thread.stock_hash, None
    return stock


def has_full_name(source: Any, faults: Faults) -> bool:
    """False for a kernel that needs our name and did not get it, as a worker's first one is hashed before any hook."""
    named, _thread.named, _thread.stock_hash = _thread.named, None, None
    return named == id(source) or not _hidden_in(source, faults)


def stable_key(function: Any, hidden: str = "") -> str:
    """A function's `cache_key`, as it is in a process that has hashed nothing else.

    In Triton 3.5 to 3.7 it also lists the globals of those helpers that happen to have been hashed before.
    """
    key: str = function.cache_key
    if not (3, 5) <= triton_version() <= (3, 7):
        return key
    if vars(function).get(_REMEMBERED_KEY, ())[:2] != (key, hidden):
        vars(function)[_REMEMBERED_KEY] = key, hidden, _key_in_new_process(function, {})
    return str(vars(function)[_REMEMBERED_KEY][2])


def _hidden_in(source: Any, faults: Faults) -> str:
    with faults.shield("reading a kernel's constants", "it is compiled in this process, for this process"):
        with users_code():
            source.fn.cache_key  # noqa: B018 (Triton refuses some kernels here.)
        return Constants(source.fn, source.constants).digest()
    return only_this_process()


def _with_stable_keys(source: Any, hidden: str) -> Any:
    def stable(value: Any) -> Any:
        is_changed = is_jit(value) and (key := stable_key(value, hidden)) != value.cache_key
        return SimpleNamespace(cache_key=key) if is_changed else value

    source = copy.copy(source)
    source.fn, source.constants = stable(source.fn), {key: stable(value) for key, value in source.constants.items()}
    return source


def _key_in_new_process(function: Any, hashed: dict[int, tuple[str, dict[Any, Any]]]) -> str:
    """Triton's own steps, but with `hashed` in place of what each function remembers."""

    class Finder(sys.modules["triton.runtime.jit"].DependenciesFinder):  # type: ignore[misc]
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
