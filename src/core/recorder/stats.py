"""The counters and events of a rank, including those of its worker processes."""

import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..utils.files import LineFollower, append_line
from ..utils.log import log
from ..utils.signals import suppress
from .timeline import Timeline

BUILDS = ("compiled", "launchers", "tuned", "lowered")  # The values of `Event.what` for a build.
MAX_EVENTS = 5000  # For one rank.
_EVENT = "event"
_WARNING = "warning"
_USE = "use"


@dataclass(frozen=True)
class Event:
    """One thing that a rank did with one entry. Its fields are part of the saved report's format."""

    what: str  # compiled, launchers, tuned or lowered; received, restored or cached; waited.
    label: str
    entry: str
    seconds: float = 0.0
    cost_s: float = 0.0  # For an entry that was not built here: how long its build took.
    peer: int | None = None
    why: str = ""  # For a build: why no cache had the entry.
    ended_at: float = field(default_factory=time.time)
    lane: str = field(default_factory=lambda: f"{os.getpid()}/{threading.get_native_id()}")
    config: str = ""  # For an autotune candidate.


class Stats:
    """A process's counters and events. A worker appends its own to a journal file, which its rank reads."""

    def __init__(self, journal: Path | None = None, *, worker: bool = False, began_at: float | None = None) -> None:
        self.timeline = Timeline(began_at)
        self.span = self.timeline.span
        self._journal = journal
        self._follower = LineFollower(journal) if journal and not worker else None
        self._counts: dict[str, float] = defaultdict(int)
        self._events: list[Event] = []
        self._counted: set[str] = set()  # The entries that the rank or a worker has built or found.
        self._lock = threading.Lock()
        self._rank_pid = None if worker else os.getpid()  # A forked child is a worker too.

    def record(self, event: Event) -> None:
        self.add(_EVENT, asdict(event))

    def record_use(self, event: Event, counts: Mapping[str, float]) -> None:
        """For an entry that was found. What a rank's worker has built or found does not count again for the rank."""
        self.counts()
        self.add(_USE, [asdict(event), counts])

    def warn(self, message: str) -> None:
        """Log a warning from the rank, since torch discards what its compile workers print."""
        self.add(_WARNING, message)

    def events(self) -> list[Event]:
        self.counts()  # Reads the workers' journal.
        return list(self._events)

    def add(self, name: str, value: Any = 1) -> None:
        if self._rank_pid == os.getpid():
            with self._lock:
                self._apply(name, value)
        elif self._journal:
            # The journal is gone once the rank has closed its job, and no one is left to read the count.
            with suppress(OSError):
                append_line(self._journal, json.dumps([name, value]))

    def _apply(self, name: str, value: Any) -> None:
        if name == _WARNING:
            log.warning("%s", value)
        elif name == _USE:
            event, counts = value
            if event["entry"] not in self._counted:
                for each in [(_EVENT, event), *counts.items()]:
                    self._apply(*each)
        elif name == _EVENT:
            if value["what"] != "waited":
                self._counted.add(value["entry"])
            if len(self._events) < MAX_EVENTS:
                self._events.append(Event(**value))
        else:
            self._counts[name] += value

    @contextlib.contextmanager
    def timing(self, *names: str) -> Iterator[None]:
        """Add the block's seconds to each of these counters. `busy` counts the blocks that are running."""
        started = time.monotonic()
        self.add("busy")
        try:
            yield
        finally:
            self.add("busy", -1)
            seconds = time.monotonic() - started
            for name in names:
                self.add(name, seconds)

    def counts(self) -> dict[str, float]:
        with self._lock:
            for line in self._follower.read_new() if self._follower else ():
                with suppress(ValueError):
                    self._apply(*json.loads(line))
            return dict(self._counts)
