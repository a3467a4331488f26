"""Measures each phase's start in wall seconds, and says when the report is due."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ..report import Start
from . import activity
from .phases import SETUP
from .stats import Stats

SETTLED_S = 5.0  # With no compiler's work for this long, start-up has settled.
_SETTLED_IN_SCOPE_S = 60.0  # A first step may wait for its data, but a barrier may also hold a whole epoch.
UPDATE_EVERY_S = 30.0  # While it has not.
MAX_STARTS = 20
_BUSY_TICK_S, _IDLE_TICK_S = 0.05, 0.5


@dataclass(frozen=True)
class _Reading:
    """The clock at one moment, with the seconds of each part so far."""

    at: float
    parts: Mapping[str, float]

    def since(self, earlier: "_Reading", phase: str) -> Start:
        parts = {name: seconds - earlier.parts.get(name, 0.0) for name, seconds in self.parts.items()}
        return Start(phase, self.at - earlier.at, **parts)


class StartClock:
    """A thread that samples the training thread, and calls `on_tick(is_due, has_settled)` twice a second."""

    def __init__(self, stats: Stats, on_tick: Callable[[bool, bool], None]) -> None:
        self._stats, self._on_tick = stats, on_tick
        self._watched = threading.get_ident()
        self._parts: dict[str, float] = defaultdict(float)
        self._activated = self._read()
        self._named: dict[str, Start] = {}
        # For a program that names no steps: the beginning and the end of each stretch of the compilers' work.
        self._stretches: list[tuple[_Reading, _Reading]] = []
        self._open_scopes = 0
        self._changed_at: float | None = None  # `None` once the latest change has settled.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="compile-once-start-clock", daemon=True)
        self._thread.start()

    def starts(self) -> tuple[Start, ...]:
        names = ("start-up", *(f"later work {number}" for number in range(1, MAX_STARTS)))
        unnamed = (end.since(begin, name) for (begin, end), name in zip(self._stretches, names, strict=False))
        return tuple(self._named.values() or unnamed)

    def waited_s(self) -> float:
        return self._parts.get("waiting_s", 0.0)

    @contextlib.contextmanager
    def first_step(self, phase: str) -> Iterator[None]:
        """The job's first phase is measured from activation, and each other one from the beginning of its step."""
        began, self._watched = self._read() if self._named else self._activated, threading.get_ident()
        self._open_scopes += 1
        try:
            yield
        finally:
            self._open_scopes -= 1
        if phase != SETUP and phase not in self._named and len(self._named) < MAX_STARTS:
            self._named = {**self._named, phase: self._read().since(began, phase)}
            self._changed_at = time.monotonic()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1.0)

    def _read(self) -> _Reading:
        return _Reading(time.monotonic(), dict(self._parts))

    def _watch(self) -> None:
        before = ticked = updated = self._activated
        counts: dict[str, float] = {}
        while not self._stop.wait(_BUSY_TICK_S if self._is_busy(before.at) else _IDLE_TICK_S):
            if part := activity.current_part(self._watched):
                self._parts[part] += time.monotonic() - before.at
                self._extend_stretch(before)
            before = now = self._read()
            if now.at - ticked.at < _IDLE_TICK_S:
                continue
            if counts != (counts := self._stats.counts()) or now.parts != ticked.parts:
                self._changed_at = now.at
            ticked, changed_at = now, self._changed_at
            quiet_s = _SETTLED_IN_SCOPE_S if self._open_scopes else SETTLED_S
            has_settled = changed_at is not None and now.at - changed_at > quiet_s
            if is_due := has_settled or (changed_at is not None and now.at - updated.at > UPDATE_EVERY_S):
                updated = now
            if has_settled:
                self._changed_at = None
            self._on_tick(is_due, has_settled)
            before = self._read()

    def _is_busy(self, now: float) -> bool:
        return bool(self._open_scopes or self._changed_at or now - self._activated.at < UPDATE_EVERY_S)

    def _extend_stretch(self, before: _Reading) -> None:
        stretches, now = self._stretches, self._read()
        if stretches and before.at - stretches[-1][1].at < UPDATE_EVERY_S:
            stretches[-1] = stretches[-1][0], now
        elif len(stretches) < MAX_STARTS:
            stretches.append((before if stretches else self._activated, now))
