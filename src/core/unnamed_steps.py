"""The start of a job whose program opens no scope. It lasts until the first step of an optimizer."""

import contextlib
import threading
import time
from collections.abc import Callable

from .recorder.phases import Phases
from .recorder.timeline import Timeline
from .reporting import start_clock
from .reporting.start_clock import StartClock

QUIET_S = 30.0
_PHASE = "train"


class UnnamedSteps:
    """Keeps timeouts long until that step, and then counts the steps for the report.

    A program may never take such a step. So the timeouts also go back after `QUIET_S` in which no compiler has
    worked, until one does again.
    """

    def __init__(
        self,
        clock: StartClock,
        timeline: Timeline,
        phases: Phases,
        stretched: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._clock, self._timeline, self._phases, self._stretched = clock, timeline, phases, stretched
        self._lock = threading.RLock()
        self._stretch: contextlib.ExitStack | None = None
        self._is_starting = True
        self._optimizer = self._steps = 0
        clock.settled_s, phases.are_named = QUIET_S, False
        timeline.training_thread = None  # Ray Train makes the process group on one thread, and trains on another.
        self.begin_again()

    def begin_again(self) -> None:
        """Call this for a new default group too. The program may have spent minutes before it made that."""
        with self._lock:
            self._began_at = time.monotonic()
            self._restore()
            self.update()

    def update(self) -> None:
        with self._lock:
            is_quiet = time.monotonic() - max(self._began_at, self._clock.worked_at) > QUIET_S
            is_wanted = self._is_starting and not is_quiet
            if is_wanted and not self._stretch:
                self._stretch = contextlib.ExitStack()
                self._stretch.enter_context(self._stretched())
            elif not is_wanted:
                self._restore()

    def on_step(self, optimizer: object) -> bool:
        """Returns whether this was the first. Of several optimizers, only the first to step is counted."""
        is_first = not self._steps
        if is_first:
            self._optimizer, self._clock.settled_s = id(optimizer), start_clock.SETTLED_S
            self._clock.end_start(_PHASE, "step", self._timeline.began)
            self.close()
        if id(optimizer) == self._optimizer:
            self._steps += 1
            self._phases.enter(_PHASE, self._steps)
        return is_first

    def close(self) -> None:
        self._is_starting = False
        self.update()

    def _restore(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch:
            stretch.close()
