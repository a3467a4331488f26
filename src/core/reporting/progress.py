"""Shows that a long compile is moving: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from typing import Any

from ..utils.log import log
from ..utils.text import plural
from .stats import Stats

TICK_S = 0.5
QUIET_S = 5.0
LINE_EVERY_S = 30.0
_STALE_S = 600.0  # A worker that is killed in a compile never says that it has stopped.


class Progress:
    """A thread that shows the counters. The rank's own thread may be blocked on Inductor's workers."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._stop = threading.Event()
        self._bar: Any = None
        self._thread = threading.Thread(target=self._watch, name="compile-once-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(2 * TICK_S)

    def _watch(self) -> None:
        before: dict[str, float] = {}
        started = None
        active_at = changed_at = next_line = 0.0
        while not self._stop.wait(TICK_S):
            now, counts = time.monotonic(), self._stats.counts()
            changed_at = now if counts != before else changed_at
            is_busy = counts.get("busy", 0) > 0 and now - changed_at < _STALE_S
            if is_busy or _seconds(counts) > _seconds(before) + TICK_S / 10:
                active_at = now
                if started is None:
                    started, next_line = now, now + QUIET_S
                if now - started >= QUIET_S and sys.stderr.isatty():
                    self._draw(counts)
                elif now >= next_line:
                    next_line = now + LINE_EVERY_S
                    log.info("compiling for %.0f s: %s", now - started, _status(counts))
            elif now - active_at > QUIET_S:
                started = None
                self._erase()
            before = counts
        self._erase()

    def _draw(self, counts: dict[str, float]) -> None:
        if self._bar is None:
            from tqdm import tqdm

            # tqdm's own monitor thread would outlive the job.
            bar = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar(leave=False, bar_format="[compile-once] |{bar:20}| {desc} [{elapsed}]")
        queued = counts.get("candidates", 0)
        self._bar.n = counts.get("candidates_done", 0) if queued else _ready(counts)
        self._bar.total = max(1, queued or _ready(counts) + counts.get("busy", 0))
        self._bar.set_description_str(_status(counts))

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _seconds(counts: dict[str, float]) -> float:
    return sum(counts.get(name, 0) for name in ("compile_s", "wait_s", "tune_s", "lower_s"))


def _ready(counts: dict[str, float]) -> int:
    return int(sum(counts.get(name, 0) for name in ("compiled", "received", "cached")))


def _status(counts: dict[str, float]) -> str:
    status = f"{plural(_ready(counts), 'kernel')} ready"
    if queued := counts.get("candidates"):
        status += f", {counts.get('candidates_done', 0):.0f} of {queued:.0f} autotune candidates handed out"
    return status
