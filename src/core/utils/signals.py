"""Recognises an exception that a signal handler raised, so that it reaches the program and is not taken for ours.

Python runs a handler inside whatever the main thread is doing, so its exception can come out of any wait or call.
"""

import contextlib
import functools
import inspect
import itertools
import signal
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import Any

_SIGNALS = signal.valid_signals()


def is_from_signal(error: BaseException | None) -> bool:
    """Also true for an error that wraps such an exception, as Triton's front end does."""
    handlers = {_code_of(handler) for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_code in handlers or _has_handler_arguments(frame) for frame in frames[1:]):
            return True
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return False


def raise_if_from_signal(error: BaseException) -> None:
    if is_from_signal(error):
        raise error


class suppress(contextlib.suppress):
    """`contextlib.suppress` that lets a signal handler's exception through, such as an alarm's `TimeoutError`."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return bool(super().__exit__(kind, error, trace)) and not is_from_signal(error)


def _code_of(handler: Callable[..., Any]) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _has_handler_arguments(frame: FrameType) -> bool:
    """Recognises a handler that has uninstalled itself, by its arguments: a number and the interrupted frame."""
    if frame.f_code.co_argcount < 2 and not frame.f_code.co_flags & inspect.CO_VARARGS:
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest) if rest else ()
    given = [*(values.get(name) for name in names), *(more if type(more) is tuple else ())]
    pairs = itertools.pairwise(given)
    return any(type(number) is int and caller is frame.f_back is not None for number, caller in pairs)
