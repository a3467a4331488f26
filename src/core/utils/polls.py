"""The pace of a loop that waits for something."""

import time
from collections.abc import Iterator


def polls(longest_s: float = 0.1) -> Iterator[float]:
    """Yields the time, at once and then after pauses that grow to a tenth of the wait so far."""
    started = time.monotonic()
    while True:
        now = time.monotonic()
        yield now
        time.sleep(min(longest_s, 0.002 + (now - started) / 10))
