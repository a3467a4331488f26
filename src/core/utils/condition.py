"""A condition variable that the main thread can share with ours, whatever a signal handler raises."""

import threading
from typing import Any


class Condition(threading.Condition):  # noqa: TID251
    """Its `with` block takes and frees the lock in C, where no signal handler runs.

    The standard one does so in Python. A handler's exception there leaves the lock held, and other threads stuck.
    """

    def __init__(self) -> None:
        self._own_lock = threading.RLock()
        super().__init__(self._own_lock)

    @property
    def __enter__(self) -> Any:
        return self._own_lock.__enter__

    @property
    def __exit__(self) -> Any:
        return self._own_lock.__exit__
