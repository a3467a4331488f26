"""What a rank did with each entry, and when."""

import os
import threading
import time
from dataclasses import dataclass, field

MAX_EVENTS = 5000  # For one rank.


@dataclass(frozen=True)
class Event:
    what: str  # compiled, launchers or tuned; received, restored or cached; waited.
    label: str
    entry: str
    seconds: float = 0.0
    cost_s: float = 0.0  # For an entry that was not built here: how long its build took.
    peer: int | None = None
    why: str = ""  # For a build: why no cache had the entry.
    ended_at: float = field(default_factory=time.time)
    lane: str = field(default_factory=lambda: f"{os.getpid()}/{threading.get_native_id()}")
