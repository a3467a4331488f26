"""Renews a claim for as long as Inductor makes progress under it, which Inductor does not report.

Progress is that the thread has moved on in its Python code, or that a kernel has been compiled or received.
"""

import threading
import time
from collections.abc import Callable

from ...shared_cache import Build
from ...utils import stacks
from ..context import CompileContext

BLOCKED_S = 5.0
_TICK_S = 0.25
_OURS = "compile_once"  # Our own waits have deadlines.
_COMPILING = ("threading", "subprocess", "selectors", "filelock", "triton")  # A thread waits for a compile in these.


class Watchdog:
    """Watches the calling thread. If `gives_up`, a thread that stays blocked in one call loses its claim.

    Such a call is a collective, or a wait for a GPU that waits for a peer. The peer may be waiting for this very claim.
    """

    def __init__(self, context: CompileContext, build: Build, *, gives_up: bool, on_tick: Callable[[], None]) -> None:
        self._context, self._build, self._gives_up, self._on_tick = context, build, gives_up, on_tick
        self._stop = threading.Event()
        watched = (threading.get_ident(),)
        self._thread = threading.Thread(target=self._watch, args=watched, name="compile-once-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self, watched: int) -> None:
        context = self._context
        tick_s = min(_TICK_S, context.membership.wait_timeout_s() / 8)
        deadline = time.monotonic() + context.settings.barrier_timeout_s  # An endless loop moves too.
        position, counts, blocked_s = None, None, 0.0
        while not self._stop.wait(tick_s) and time.monotonic() < deadline:
            self._on_tick()
            if counts != (counts := context.stats.counts()):
                self._build.progress()
            if not (stacks.can_read() and (frame := stacks.top_frame(watched))):
                continue
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            has_moved = position != (position := (frame, frame.f_lasti)) or package == _OURS
            blocked_s = 0.0 if has_moved or package in _COMPILING else blocked_s + tick_s
            if has_moved:
                self._build.progress()
            if self._gives_up and blocked_s >= BLOCKED_S:
                self._build.abandon(RuntimeError(f"it was blocked in {frame.f_code.co_name} for {BLOCKED_S:g} s"))
                self._gives_up = False
