"""The wait that ends a barrier or a vote."""

import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from .store import NOTICE_S, StoreClient, StoreConnection

# A rank adds 1 to a counter when it enters and this when it has finished, so that one request reads both counts.
FINISHED = 1 << 32
_T = TypeVar("_T")


class WaitForRanks(ABC, Generic[_T]):
    """A wait for other ranks to finish something. The first rank to see that it is over writes the result for all."""

    _client: StoreClient
    _logs_absent_ranks: bool  # Whether a long wait is logged even if every rank that entered has finished.

    @abstractmethod
    def _poll(self, store: StoreConnection) -> tuple[_T | None, int]:
        """The result, if another rank has written it, and the counter."""

    @abstractmethod
    def _conclude(self, store: StoreConnection, all_finished: bool) -> _T: ...

    @abstractmethod
    def _log_wait(self, store: StoreConnection) -> None: ...

    def _wait(self, expected: int, timeout_s: float, absent_timeout_s: float) -> _T:
        """Waits `timeout_s` for ranks that entered, and `absent_timeout_s` after the last change for the others."""
        started = changed = time.monotonic()
        seen, has_logged, polls = None, False, self._client.polls()
        while True:
            now = next(polls)
            result, counter = self._client.call(self._poll)
            if result is not None:
                return result
            finished, entered = divmod(counter, FINISHED)
            if counter != seen:
                seen, changed = counter, now
            is_overdue = now - started > timeout_s or (finished >= entered and now - changed > absent_timeout_s)
            if finished >= expected or is_overdue:
                return self._client.call(self._conclude, finished >= expected)
            if now - started > NOTICE_S and not has_logged and (self._logs_absent_ranks or finished < entered):
                has_logged = True
                self._client.call(self._log_wait)
