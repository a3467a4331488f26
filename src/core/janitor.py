"""Keeps this node's caches within their limit while a job runs. A job that adds nothing never looks through them."""

import math
import threading
import time
from collections.abc import Sequence

import filelock

from .cache import eviction
from .cache.eviction import Area
from .cache.usage import estimated_size
from .faults import Faults
from .signals import suppress

CLOSE_S = 5.0
_REST_S = 60.0
_KEPT_SHARE = 0.9  # Room for a while, so that each new entry does not start another round.


class Janitor:
    def __init__(self, areas: Sequence[Area], limit_bytes: int) -> None:
        self._areas, self._limit_bytes = areas, limit_bytes
        self._faults = Faults(strict=False)  # No one is there to catch what its thread would raise.
        self._thread: threading.Thread | None = None
        self._rested_at = -math.inf
        self._deadline = math.inf

    def nudge(self) -> None:
        if time.monotonic() > self._rested_at and self._too_large():
            self._rested_at = math.inf
            self._thread = threading.Thread(target=self._sweep, name="compile-once-janitor", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._deadline = time.monotonic() + CLOSE_S
        if self._thread:
            self._thread.join(CLOSE_S)
        self._sweep()

    def _too_large(self) -> list[Area]:
        return [area for area in self._areas if estimated_size(area.home) > self._limit_bytes]

    def _sweep(self) -> None:
        with self._faults.shield("pruning the node's cache", "it may stay past cache_limit_gb"):
            for area in self._too_large():
                with suppress(filelock.Timeout), filelock.FileLock(area.home / ".janitor", timeout=0):
                    eviction.prune(
                        area, int(self._limit_bytes * _KEPT_SHARE), lambda: time.monotonic() > self._deadline
                    )
        self._rested_at = time.monotonic() + _REST_S
