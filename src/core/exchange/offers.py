"""Tells the job which entries this node has, without waiting for the store."""

import collections
import itertools
import random
from collections.abc import Callable

from .link import Keys, Link

_MOST_AT_ONCE = 256  # Their keys make a request of about 30 kB.


class Offers:
    """In a large job most ranks have the same entries, so a rank that has a backlog asks whether all are known."""

    def __init__(self, link: Link, key_of: Callable[[str], str], post: Callable[[Keys, str], None]) -> None:
        self._link, self._key_of, self._post = link, key_of, post
        self._backlog: collections.deque[str] = collections.deque()

    def add(self, name: str) -> None:
        if not self._link.lost:
            self._backlog.append(name)
            self._link.submit(self._post_backlog)

    def _post_backlog(self, keys: Keys) -> None:
        names = [self._backlog.popleft() for _ in range(min(len(self._backlog), _MOST_AT_ONCE))]
        is_batched = self._link.seat.is_in_large_job
        if is_batched:
            random.Random(self._link.seat.rank).shuffle(names)  # Ranks that keep step then cover the list between them.
        for posted in itertools.count():
            is_time_to_ask = is_batched and len(names) > 1 and posted & (posted - 1) == 0  # After 0, 1, 2, 4, ...
            if not names or (is_time_to_ask and keys.has_all(list(map(self._key_of, names)))):
                return
            self._post(keys, names.pop())
