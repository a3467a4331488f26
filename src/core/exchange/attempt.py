"""Tells the attempts of an elastic job apart, although they share one store and its keys.

Restart counts can differ between nodes, so they are of no use. Instead each process signs for its rank under the
current attempt. One that finds another signature there has been restarted, and opens the next attempt.
"""

import os
import uuid

from .link import Keys

_SIGNATURE = uuid.uuid4().hex


def sign_in(keys: Keys, rank: int) -> int:
    """The number of the current attempt. A process that signs in again gets the same one."""
    me = f"{_SIGNATURE}-{os.getpid()}"
    attempt = int(keys.swap("attempt", "", "0"))
    while keys.swap(f"{attempt}/signature/{rank}", "", me) != me:
        attempt = int(keys.swap("attempt", str(attempt), str(attempt + 1)))
    return attempt
