"""Tells the attempts of an elastic job apart, although they share one store and its keys.

Restart counts can differ between nodes, so they cannot number the attempts. Instead each process writes its id under
its rank and the current attempt. One that finds another id there has been restarted, and opens the next attempt. A rank
that never joined the last attempt finds no id, so the restart count of its node is compared in the same way. A new
rank of a job that has grown finds neither, so each size of the job has a current attempt of its own.
"""

import os
import uuid

from . import launcher
from .store import RankInfo, StoreConnection

_PROCESS_TOKEN = uuid.uuid4().hex


def current_attempt(store: StoreConnection, rank_info: RankInfo) -> int:
    """The attempt's number, which is higher than that of any earlier one. A process that asks again gets the same."""
    signatures = {f"signature/{rank_info.rank}": f"{_PROCESS_TOKEN}-{os.getpid()}"}
    if agent := launcher.restarts_of_agent(rank_info):
        signatures[f"restarts/{agent[0]}"] = str(agent[1])

    def sign(attempt: str) -> bool:
        return all(store.compare_set(f"{attempt}/{name}", "", ours) == ours for name, ours in signatures.items())

    attempt = store.peek(key := _key(rank_info))
    while not attempt or not sign(attempt):
        attempt = store.compare_set(key, attempt, str(store.add("attempts", 1) - 1))
    return int(attempt)


def has_ended(store: StoreConnection, rank_info: RankInfo, attempt: int) -> bool:
    """Whether a later one has been opened. If no rank of its node joined the last, a rank may have signed that one."""
    return int(store.peek(_key(rank_info)) or attempt) > attempt


def _key(rank_info: RankInfo) -> str:
    return f"attempt/{rank_info.world_size}"
