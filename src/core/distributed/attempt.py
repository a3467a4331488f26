"""Tells the attempts of an elastic job apart, although they share one store and its keys.

Restart counts can differ between nodes, so they are of no use. Instead each process writes its id under its rank
and the current attempt. One that finds another id there has been restarted, and opens the next attempt. A new rank of
a job that has grown finds no id, so each size of the job has a current attempt of its own.
"""

import os
import uuid

from .store import RankInfo, StoreConnection

_PROCESS_TOKEN = uuid.uuid4().hex


def current_attempt(store: StoreConnection, rank_info: RankInfo) -> int:
    """The attempt's number, which is higher than that of any earlier one. A process that asks again gets the same."""
    me, key = f"{_PROCESS_TOKEN}-{os.getpid()}", f"attempt/{rank_info.world_size}"
    attempt = store.peek(key)
    while not attempt or store.compare_set(f"{attempt}/signature/{rank_info.rank}", "", me) != me:
        attempt = store.compare_set(key, attempt, str(store.add("attempts", 1) - 1))
    return int(attempt)
