"""Makes one of Inductor's timed decisions once for the job: which template, whether to fuse, or where to descend."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from ...entries import Build
from ...utils.faults import user_code
from ..autotune import results
from ..autotune.dispatch_modes import hiding_dispatch_modes
from ..autotune.results import AutotuneResult, Tuning
from ..context import CompileContext
from ..watchdog import Watchdog
from . import compile_tasks
from .graphs import demand


class _ThreadState(threading.local):
    """Set while this thread measures."""

    is_measuring = False


_thread = _ThreadState()


def is_measuring() -> bool:
    """No other rank comes to the timings within a decision, so waiting for one to agree on them would be in vain."""
    return _thread.is_measuring


def decide(context: CompileContext, tuning: Tuning, measure: Callable[[Build], AutotuneResult]) -> AutotuneResult:
    """The job's result. One rank runs `measure`, and the others compile its candidates while they wait."""
    if result := results.find(context, tuning):
        return result
    with context.peers.without_grace(), contextlib.ExitStack() as helping:

        def help_meanwhile() -> None:
            """Not before the claim is lost, or this rank would take other tasks, and then have to wait for them."""
            helping.enter_context(compile_tasks.helping(context))

        def measure_alone(build: Build) -> AutotuneResult:
            helping.close()
            with _measuring(context, build):
                return measure(build)

        return results.agree(context, tuning, measure_alone, idle_first=True, before_waiting=help_meanwhile)


@contextlib.contextmanager
def inductors_code() -> Iterator[None]:
    """For the part of `measure` that stock runs too, whose errors are the program's."""
    with user_code(), hiding_dispatch_modes():
        yield


@contextlib.contextmanager
def _measuring(context: CompileContext, build: Build) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.stats.span("timing_s"))
        if context.peers.are_connected():
            stack.callback(Watchdog(context, build, gives_up=False, on_tick=demand.work_reporter(context)).stop)
        stack.enter_context(compile_tasks.trying_candidates())
        stack.callback(setattr, _thread, "is_measuring", _thread.is_measuring)
        _thread.is_measuring = True
        yield
