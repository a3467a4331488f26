"""Adds up the wall seconds that the training thread spends tracing, lowering, compiling, timing and waiting."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ..report import Start
from ..utils import threads

Part = Literal["tracing_s", "lowering_s", "compiling_s", "timing_s", "waiting_s"]  # The fields of `Start`.

MAX_STRETCHES = 20
_GAP_S = 30.0  # Work that follows a longer pause begins a new stretch.


@dataclass(frozen=True)
class Reading:
    """The clock at one moment, with the seconds of each part so far."""

    at: float
    parts: Mapping[str, float]

    def since(self, earlier: "Reading", phase: str, until: str) -> Start:
        parts = {name: seconds - earlier.parts.get(name, 0.0) for name, seconds in self.parts.items()}
        return Start(phase, self.at - earlier.at, **parts, until=until)


class Timeline:
    """Each second goes to the innermost span that is open, so a compile within a timing counts as compiling."""

    def __init__(self, began_at: float | None = None) -> None:
        self.training_thread: int | None = threading.get_ident()  # `None` if it may be any of the program's.
        self.began = self._last = Reading(began_at or time.monotonic(), {})
        self.stretches: list[tuple[Reading, Reading]] = []  # The beginning and the end of each stretch of work.
        self._open: dict[object, Part] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    @contextlib.contextmanager
    def span(self, part: Part) -> Iterator[None]:
        if not self._is_training_thread():
            yield
            return
        token = object()
        try:
            self.read()
            self._open[token] = part
            yield
        finally:
            self.read()
            self._open.pop(token, None)

    def read(self) -> Reading:
        with self._lock:
            before, now = self._last, time.monotonic()
            parts = defaultdict(float, before.parts)
            innermost = list(self._open.values())[-1:]
            for part in innermost:
                parts[part] += now - before.at
            self._last = Reading(now, dict(parts))
            if innermost:
                self._extend_stretch(before)
            return self._last

    def _is_training_thread(self) -> bool:
        """On a GPU the backward pass runs on threads of autograd's own, which `threading` did not start."""
        if self._pid != os.getpid():
            return False
        if threading.get_ident() == self.training_thread:
            return True
        if self.training_thread is None:
            return not threads.is_ours()
        started = (thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread")
        return threading.get_ident() not in started

    def _extend_stretch(self, before: Reading) -> None:
        stretches = self.stretches
        if stretches and before.at - stretches[-1][1].at < _GAP_S:
            stretches[-1] = stretches[-1][0], self._last
        elif len(stretches) < MAX_STRETCHES:
            stretches.append((before if stretches else self.began, self._last))
