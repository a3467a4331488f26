"""The place in the store where a rank lists batches of compiles, for idle ranks to take.

The board is a ring of slots. A batch that is overwritten, damaged or never read costs nothing, since the rank that
posted it compiles whatever is left. A slot holds an entry that is named after the batch's number, with one file::

    batch.json    [<name>, <priority>, [<task>, ...]]
"""

import json
import math
from collections.abc import Sequence

from ..cache import entry as entry_format
from ..distributed.blobs import CHUNK_BYTES
from ..distributed.store import StoreClient, StoreConnection
from ..errors import DamagedEntryError
from ..utils import resources

MAX_HELPERS = 64
_FILE = "batch.json"
_MAX_SLOTS = 256
_MAX_BACKLOG = 64  # A rank that has not looked for a while reads only this many of the newest batches.
_MAX_READS = 3  # A slot is numbered before it is written, so a reader may come too early.

Posted = tuple[str, int, list[str]]


class TaskBoard:
    """One process's side of the board. Only one thread uses it."""

    def __init__(self, client: StoreClient, prefix: str, limit_bytes: int) -> None:
        self._client, self._prefix = client, prefix
        self._slots = min(_MAX_SLOTS, limit_bytes // CHUNK_BYTES)
        self._seen = 0
        self._reads: dict[int, int] = {}  # By number, for the batches that have not been read yet.
        self._is_taking = False
        # In a large job a few ranks read the board, and the others keep to their own batches.
        self.is_helper = client.rank % math.ceil(client.world_size / MAX_HELPERS) == 0
        self._takers = f"{prefix}/takers/{resources.cpu_pool_id()}"

    def post(self, name: str, priority: int, tasks: Sequence[str]) -> None:
        if self._slots:
            number = self._client.add(f"{self._prefix}/last", 1)
            data = entry_format.encode(str(number), {_FILE: json.dumps([name, priority, tasks]).encode()})
            if len(data) <= CHUNK_BYTES:
                self._client.set(self._slot(number), data)

    def read_new(self) -> list[Posted]:
        last = self._client.add(f"{self._prefix}/last", 0)
        self._reads |= dict.fromkeys(range(max(self._seen, last - min(self._slots, _MAX_BACKLOG)) + 1, last + 1), 0)
        self._seen, found = last, []
        for number in list(self._reads):
            reads = self._reads.pop(number) + 1
            try:
                data = entry_format.decode(str(number), self._client.read(self._slot(number)))[_FILE]
            except DamagedEntryError:
                if reads < _MAX_READS:
                    self._reads[number] = reads
            else:
                name, priority, tasks = json.loads(data)
                found.append((name, priority, tasks))
        return found

    def set_taking(self, is_taking: bool) -> None:
        """Say whether this process takes tasks. Does not wait."""
        if is_taking != self._is_taking:
            self._is_taking = is_taking
            self._client.submit(StoreConnection.add, self._takers, 1 if is_taking else -1)

    def takers(self) -> int:
        """How many processes on this one's CPUs take tasks."""
        return max(1, self._client.add(self._takers, 0))

    def _slot(self, number: int) -> str:
        return f"{self._prefix}/slot/{number % self._slots}"
