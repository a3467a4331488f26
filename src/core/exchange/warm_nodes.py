"""How a node with a filled cache (a warm node) serves the others: it lists its entries, and uploads them on request."""

import hashlib
import uuid
from collections.abc import Callable, Collection, Sequence

from ..distributed.store import StoreClient, StoreConnection
from ..errors import StoreLostError
from ..utils import threads
from ..utils.signals import suppress
from .records import Record, State

MAX_LISTS = 4
MAX_NAMES = 7000  # At 8 bytes a name, a list is one chunk.
_STOP = b"/"


class NodeListings:
    """Lists of what the warm nodes have, from which a cold rank that gets to a kernel first learns whom to ask.

    Only the first few nodes whose caches differ post one, so that the cost to a rank does not grow with the job.
    An entry that is on no list is offered when it is used.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._known: list[tuple[Record, set[bytes]]] = []

    def post(self, store: StoreConnection, offer: Record, names: Sequence[str]) -> None:
        hashes = b"".join(sorted(map(_short_hash, names)))
        if not hashes or store.add(f"{self._prefix}/seen/{hashlib.sha256(hashes).hexdigest()}", 1) > 1:
            return
        if (slot := store.add(f"{self._prefix}/count", 1) - 1) < MAX_LISTS:
            store.set(f"{self._prefix}/{slot}", str(offer).encode() + b"\n" + hashes)

    def find_offer(self, read: Callable[[str], bytes], name: str, excluded: Collection[object]) -> Record | None:
        """The offer of a node that lists `name`, and whose rank and upload server are not among `excluded`."""
        while len(self._known) < MAX_LISTS and b"\n" in (posted := read(f"{self._prefix}/{len(self._known)}")):
            head, _, hashes = posted.partition(b"\n")
            offer = Record.parse(head.decode(errors="replace"), attempt=0)
            self._known.append((offer, {hashes[at : at + 8] for at in range(0, len(hashes), 8)}))
        for offer, listed in self._known:
            if _short_hash(name) in listed and offer.rank not in excluded and offer.server not in excluded:
                return offer
        return None


def request_upload(store: StoreConnection, server_id: str, name: str) -> bool:
    """Ask a node to upload an entry. Returns `False` if the node has stopped answering."""
    _post(store, server_id, name.encode())
    return not store.peek(f"mail/{server_id}/closed")


class UploadServer:
    """Uploads a node's entries on request. It blocks on its own connection, so idling costs nothing."""

    def __init__(self, client: StoreClient, attempt: int) -> None:
        self.offer = Record(State.OFFERED, client.rank, attempt, uuid.uuid4().hex)
        self._client = client
        self._task: threads.Task | None = None

    def open(self, serve: Callable[[str], None]) -> None:
        self._task = threads.run("upload", lambda: self._serve(serve))

    def close(self) -> None:
        """Answer what has been asked so far, and turn later requests away."""
        if self._task is None:
            return
        with suppress(StoreLostError):
            self._client.set(f"mail/{self.offer.server}/closed", "1")
            self._client.call(_post, self.offer.server, _STOP)
        self._task.wait(0.1 if self._client.lost else self._client.timeout_s)

    def _serve(self, serve: Callable[[str], None]) -> None:
        # If the store goes, the rank's own client finds that out and reports it.
        with suppress(RuntimeError, OSError):
            store = StoreConnection(self._client.rank_info, self._client.timeout_s)
            number = 1
            while (name := store.await_value(key := f"mail/{self.offer.server}/{number}")) != _STOP:
                store.delete(key)
                serve(name.decode(errors="replace"))
                number += 1


def _post(store: StoreConnection, server_id: str, message: bytes) -> None:
    store.set(f"mail/{server_id}/{store.add(f'mail/{server_id}/count', 1)}", message)


def _short_hash(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]
