"""Measures each phase's start in wall seconds, and says when the report is due."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ..recorder.phases import SETUP
from ..recorder.stats import Stats
from ..recorder.timeline import MAX_STRETCHES, Reading
from ..report import Start
from ..utils import threads

SETTLED_S = 5.0  # With no compiler's work for this long, start-up has settled.
_SETTLED_IN_SCOPE_S = 60.0  # A first step may wait for its data, but a barrier may also hold a whole epoch.
UPDATE_EVERY_S = 30.0  # While it has not.
_TICK_S = 0.5


class StartClock:
    """Calls `on_tick(is_due, has_settled)` twice a second."""

    def __init__(self, stats: Stats, on_tick: Callable[[bool, bool], None]) -> None:
        self._stats, self._timeline, self._on_tick = stats, stats.timeline, on_tick
        self._named: dict[str, Start] = {}
        self._open_scopes = 0
        self.settled_s = SETTLED_S
        self.worked_at = time.monotonic()  # When a compiler last did.
        self._counts: dict[str, float] = {}
        self._ticked = self._timeline.began
        self._updated_at = time.monotonic()
        self._changed_at: float | None = None  # `None` once the latest change has settled.
        self._task = threads.every(_TICK_S, "report", self._tick)

    def starts(self) -> tuple[Start, ...]:
        """A program that names no steps has one for each stretch of the compilers' work."""
        names = ("start-up", *(f"later work {number}" for number in range(1, MAX_STRETCHES)))
        stretches = zip(self._timeline.stretches, names, strict=False)
        return tuple(self._named.values() or (end.since(begin, name, "work") for (begin, end), name in stretches))

    @contextlib.contextmanager
    def first_step(self, phase: str, until: str) -> Iterator[None]:
        """The job's first phase is measured from activation, and each other one from the beginning of its step."""
        timeline = self._timeline
        timeline.training_thread = threading.get_ident()
        began = timeline.read() if self._named else timeline.began
        self._open_scopes += 1
        try:
            yield
        finally:
            self._open_scopes -= 1
        self.end_start(phase, until, began)

    def end_start(self, phase: str, until: str, began: Reading) -> None:
        if phase != SETUP and phase not in self._named and len(self._named) < MAX_STRETCHES:
            self._named = {**self._named, phase: self._timeline.read().since(began, phase, until)}
            self._changed_at = time.monotonic()

    def close(self) -> None:
        self._task.cancel(wait_s=1.0)

    def _tick(self) -> None:
        now, counts = self._timeline.read(), self._stats.counts()
        worked_s = sum(now.parts.values()) - sum(self._ticked.parts.values())
        if counts != self._counts or worked_s > _TICK_S / 10:
            self._changed_at = self.worked_at = now.at
        self._ticked, self._counts = now, counts

        changed_at = self._changed_at
        quiet_s = _SETTLED_IN_SCOPE_S if self._open_scopes else self.settled_s
        has_settled = changed_at is not None and now.at - changed_at > quiet_s
        is_due = has_settled or (changed_at is not None and now.at - self._updated_at > UPDATE_EVERY_S)
        if is_due:
            self._updated_at = now.at
        if has_settled:
            self._changed_at = None
        self._on_tick(is_due, has_settled)
