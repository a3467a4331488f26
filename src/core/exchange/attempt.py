"""Tells the attempts of an elastic job apart, although they share one store and its keys.

Restart counts can differ between nodes, so they are of no use. Instead each process signs for its rank under the
current attempt. One that finds another signature there has been restarted, and opens the next attempt.
"""

import os
import uuid

from .link import Keys, Seat

_SIGNATURE = uuid.uuid4().hex


def sign_in(keys: Keys, seat: Seat) -> int:
    """The number of the current attempt. A process that signs in again gets the same, unless its group shrank."""
    me = f"{_SIGNATURE}-{os.getpid()}-{seat.world_size}"
    attempt = int(keys.swap("attempt", "", "0"))
    while keys.swap(f"{attempt}/signature/{seat.rank}", "", me) != me:
        attempt = int(keys.swap("attempt", str(attempt), str(attempt + 1)))
    return attempt
