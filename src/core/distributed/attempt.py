"""Tells the attempts of an elastic job apart, although they share one store and its keys.

Restart counts can differ between nodes, so they are of no use. Instead each process writes its id under its rank
and the current attempt. One that finds another id there has been restarted, and opens the next attempt.
"""

import os
import uuid

from .store import RankInfo, StoreConnection

_PROCESS_TOKEN = uuid.uuid4().hex


def current_attempt(store: StoreConnection, rank_info: RankInfo) -> int:
    """The attempt's number. A process that asks again gets the same one, unless its group has shrunk."""
    me = f"{_PROCESS_TOKEN}-{os.getpid()}-{rank_info.world_size}"
    attempt = int(store.compare_set("attempt", "", "0"))
    while store.compare_set(f"{attempt}/signature/{rank_info.rank}", "", me) != me:
        attempt = int(store.compare_set("attempt", str(attempt), str(attempt + 1)))
    return attempt
