"""Adds the note to a kernel's error, and collects the errors of autotune candidates."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ...diagnosis import causes, notes
from ...utils.log import SUMMARY, describe
from ...utils.signals import is_from_signal
from ..context import current_context
from . import frames

_T = TypeVar("_T")
_CONFIG = "_compile_once_config"


class _ThreadState(threading.local):
    """The kernel errors that this thread has seen."""

    collected: list[Exception] | None = None
    is_silent = False
    last: Exception | None = None  # The text and notes of the last error. The error itself would keep its frames alive.


_thread = _ThreadState()


def explain(error: BaseException, launch: frames.Launch | None = None) -> bool:
    """Add the note, unless the error has it. Returns whether it is the error of a kernel's compile, load or launch."""
    if not isinstance(error, Exception) or is_from_signal(error) or not (context := current_context()):
        return False
    if _thread.is_silent:
        return False
    if not hasattr(error, SUMMARY):
        with context.faults.guard("explaining a kernel's error", "it is raised without a note"):
            without_dynamo(lambda: _annotate(error, launch, context.rank))()
    if not hasattr(error, SUMMARY):
        return False
    notes.copy_notes(error, last := Exception(str(error)))
    _thread.last = last
    if _thread.collected is None:
        notes.show(error)
    elif error not in _thread.collected:
        _thread.collected.append(error)
    return True


def explaining(original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        explain(error)
        raise


@contextlib.contextmanager
def collecting() -> Iterator[list[Exception]]:
    """Yields a list of the block's kernel errors, including those that a tuner catches. None is shown to the user."""
    collected: list[Exception] = []
    outer, _thread.collected = _thread.collected, collected
    try:
        yield collected
    finally:
        _thread.collected = outer


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """No error in the block gets a note. For the choices that Inductor tries, and drops if they fail."""
    outer, _thread.is_silent = _thread.is_silent, True
    try:
        yield
    finally:
        _thread.is_silent = outer


def is_droppable(error: Exception) -> bool:
    """Whether it is one candidate's own failure, after which the others can still be tried."""
    with collecting():  # So that the note is not shown.
        return explain(error) and not causes.is_sticky_error(str(error))


def add_reasons(error: Exception, kernel: str, failed: Sequence[Exception]) -> None:
    """Say on `error` why each candidate failed. `failed` are errors that have been explained."""
    notes.add(error, notes.on_candidates(kernel, [(config_of(each), describe(each)) for each in failed]))
    explain(error)


def copy_last_notes(error: Exception) -> None:
    """Give an error the notes of this thread's last kernel error, if it quotes that one."""
    if _thread.last and str(_thread.last) in str(error):
        notes.copy_notes(_thread.last, error)


def config_of(error: Exception) -> str:
    return str(getattr(error, _CONFIG, ""))


def set_config(error: Exception, config: str) -> None:
    vars(error)[_CONFIG] = config


def without_dynamo(function: Callable[..., _T]) -> Callable[..., _T]:
    """Hide a function from Dynamo, which after a graph break tries to compile any frame that holds tensors."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo and hasattr(dynamo, "disable") else function


def _annotate(error: Exception, launch: frames.Launch | None, rank: int) -> None:
    if failure := frames.read(error, launch):
        cause = causes.cause_of(failure)
        notes.add(error, notes.on_failure(failure, cause, rank))
        subject = f"kernel {failure.kernel}" if failure.kernel else "Triton"
        vars(error)[_CONFIG] = failure.config
        vars(error)[SUMMARY] = f"{subject} failed to {failure.stage.value}; likely cause: {cause.text}"
