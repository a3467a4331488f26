"""Shows that a long compile is moving: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any

from ..recorder.stats import Stats
from ..utils import threads
from ..utils.log import log
from ..utils.text import plural

TICK_S = 0.5
QUIET_S = 5.0
LINE_EVERY_S = 30.0
_STALE_S = 600.0  # A worker that is killed in a compile never says that it has stopped.


class Progress:
    """Shows the counters from another thread. The rank's own may be blocked on Inductor's workers."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._bar: Any = None
        self._counts: dict[str, float] = {}
        self._started_at: float | None = None
        self._active_at = self._changed_at = self._next_line_at = 0.0
        self._task = threads.every(TICK_S, "progress", self._tick)

    def close(self) -> None:
        self._task.cancel(wait_s=2 * TICK_S)
        if self._task.has_ended:
            self._erase()

    def _tick(self) -> None:
        now, before, counts = time.monotonic(), self._counts, self._stats.counts()
        if counts != before:
            self._counts, self._changed_at = counts, now
        is_busy = counts.get("busy", 0) > 0 and now - self._changed_at < _STALE_S
        if is_busy or _seconds(counts) > _seconds(before) + TICK_S / 10:
            self._active_at = now
            self._show(now, counts)
        elif now - self._active_at > QUIET_S:
            self._started_at = None
            self._erase()

    def _show(self, now: float, counts: dict[str, float]) -> None:
        if self._started_at is None:
            self._started_at, self._next_line_at = now, now + QUIET_S
        if now - self._started_at >= QUIET_S and sys.stderr.isatty():
            self._draw(counts)
        elif now >= self._next_line_at:
            self._next_line_at = now + LINE_EVERY_S
            log.info("compiling for %.0f s: %s", now - self._started_at, _status(counts))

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
