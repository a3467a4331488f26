"""Renews a claim for as long as a compiler makes progress under it, which only Triton reports.

Progress is that the thread has moved on in its Python code, or that a kernel has been compiled or received. No hook
can tell the first: a slow pass and a blocked collective both call none, and a wait for the GPU keeps the CPU busy too.
"""

import threading
import time
from collections.abc import Callable

from ..entries import Build
from ..utils import stacks, threads
from .context import CompileContext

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
        self._watched = threading.get_ident()
        self._deadline = time.monotonic() + context.settings.barrier_timeout_s  # An endless loop moves too.
        self._tick_s = min(_TICK_S, context.peers.wait_timeout_s() / 8)
        self._counts: dict[str, float] = {}
        self._position: object = None
        self._blocked_s = 0.0
        self._task = threads.every(self._tick_s, "watchdog", self._tick)

    def stop(self) -> None:
        self._task.cancel(wait_s=None)
        self._position = None  # The frame would keep its tensors alive.

    def _tick(self) -> None:
        if time.monotonic() > self._deadline:
            return
        self._on_tick()
        counts = self._context.stats.counts()
        if counts != self._counts:
            self._counts = counts
            self._build.progress()
        frame = stacks.top_frame(self._watched)
        if frame is None:
            return
        package, position = str(frame.f_globals.get("__name__")).partition(".")[0], (frame, frame.f_lasti)
        has_moved, self._position = position != self._position or package == _OURS, position
        self._blocked_s = 0.0 if has_moved or package in _COMPILING else self._blocked_s + self._tick_s
        if has_moved:
            self._build.progress()
        if self._gives_up and self._blocked_s >= BLOCKED_S:
            self._build.abandon(RuntimeError(f"it was blocked in {frame.f_code.co_name} for {BLOCKED_S:g} s"))
            self._gives_up = False
