"""Leaves a lowering in mid-run, at another thread's request. Inductor itself has no way to cancel one.

A signal makes the main thread look at where it is. It raises only where an error of Inductor's own could arise too, so
that every `finally` and `with` restores what it changed. Elsewhere it goes on until the next request.
"""

import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

_SIGNAL = signal.SIGURG  # It is ignored by default, so one that arrives late does no harm.
# The code that works on the graph alone. The rest of torch also sets and restores the thread's modes.
_WORKING = (
    *(f"torch._inductor.{name}" for name in ("graph", "lowering", "ir", "scheduler", "dependencies", "loop_body")),
    *(f"torch._inductor.{name}" for name in ("sizevars", "codegen.", "kernel.", "fx_passes.", "pattern_matcher")),
    *("sympy.", "triton.compiler.", "triton.backends."),
)
_WAITING = ("threading", "selectors", "subprocess", "compile_once")  # Safe only in a call that blocks.
_LIBRARIES = ("torch", "triton", "compile_once", "filelock", "wrapt")
# These run once for the process or clean up, and must not be left half done.
_UNBROKEN = ("<module>", "__enter__", "__exit__", "__del__", "lazy_init", "register", "_find_and_load")


def is_possible() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(_SIGNAL) in (signal.SIG_DFL, signal.SIG_IGN)


class Interruption:
    """Runs one piece of work on the main thread, and raises `exception` in it on request."""

    def __init__(self, exception: type[BaseException]) -> None:
        self.is_requested = False
        self._exception = exception
        self._handled_before = sys.exc_info()[1]
        self._position: object = None

    def run(self, work: Callable[[], object]) -> None:
        previous = signal.signal(_SIGNAL, self._on_signal)
        try:
            work()
        finally:
            signal.signal(_SIGNAL, previous)

    def request(self) -> None:
        """Call this again until the work has ended."""
        self.is_requested = True
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_unwinding = sys.exc_info()[1] is not self._handled_before
        if self.is_requested and frame and not is_unwinding and self._is_safe(frame):
            raise self._exception

    def _is_safe(self, top: FrameType) -> bool:
        position = top.f_code, top.f_lasti
        is_blocked, self._position = position == self._position, position
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is Interruption.run.__code__:
                break
            if any(word in frame.f_code.co_name for word in _UNBROKEN):
                return False
        module = str(top.f_globals.get("__name__"))
        package = module.partition(".")[0]
        is_programs = package not in _LIBRARIES and package not in sys.stdlib_module_names
        return is_programs or module.startswith(_WORKING) or (is_blocked and package in _WAITING)
