"""Notices when a thread that traces or lowers a graph reads its rank, or is about to communicate."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..... import patch_table
from .....patches import Patches

READ_RANK, COMMUNICATED = "read the rank", "communicated"
_C10D = "torch.distributed.distributed_c10d"
# They put the rank into a log, and not into the code.
_LOGGERS = ("logging", "torch._logging._internal", "torch.distributed.c10d_logger")
_SCRIPT_WRITER = ("torch._dynamo.repro.after_aot", "save_graph_repro")
_QUESTIONS = ("get_", "set_", "_set_")  # The functions of c10d that take a group and do not communicate.


class _ThreadState(threading.local):
    """The innermost watcher on this thread."""

    on_use: Callable[[str], None] | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def watching(on_use: Callable[[str], None]) -> Iterator[None]:
    """In the block, `on_use` is given `READ_RANK` or `COMMUNICATED` just before that happens."""
    outer, _thread.on_use = _thread.on_use, on_use
    try:
        with Patches() as patches:
            if outer is None and _C10D in sys.modules:
                patches.apply(patch_table.RANK_READ, _read_rank)
                patches.apply(patch_table.GROUP_USE, _use_group)
            yield
    finally:
        _thread.on_use = outer


def _read_rank(original: Callable[[Any], int], group: Any) -> int:
    if _thread.on_use:
        callers = list(_callers())
        reader = next((module for module, _ in callers if module != _C10D), "")
        is_for_a_log = _SCRIPT_WRITER in callers or any(module in _LOGGERS for module, _ in callers)
        if not is_for_a_log and not reader.startswith("compile_once."):
            _thread.on_use(READ_RANK)
    return original(group)


def _use_group(original: Callable[[Any], bool], group: Any) -> bool:
    """Every collective of c10d begins by asking whether the rank is in the group."""
    if _thread.on_use:
        module, function = next(_callers())
        if module == _C10D and not function.startswith(_QUESTIONS):
            _thread.on_use(COMMUNICATED)
    return original(group)


def _callers() -> Iterator[tuple[str, str]]:
    """The module and function of each call that led to the hook, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module not in (__name__, Patches.__module__):
            yield module, frame.f_code.co_name
