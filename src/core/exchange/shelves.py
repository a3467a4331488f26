"""How a warm node serves cold ones: it lists what it has, and uploads an entry when it is asked to."""

import hashlib
import threading
import uuid
from collections.abc import Callable, Collection, Sequence

from ..errors import StoreLostError
from ..signals import suppress
from .link import Keys, Link
from .records import Record, State

MAX_LISTS = 4
MAX_NAMES = 7000  # At 8 bytes a name, a list is one chunk.
_STOP = b"/"


class Lists:
    """The lists of the first few nodes whose caches differ, so that the cost to a rank does not grow with the job.

    They let a cold rank that gets to a kernel first ask for it. What is on no list is offered when it is used.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._known: list[tuple[Record, set[bytes]]] = []

    def post(self, keys: Keys, offer: Record, names: Sequence[str]) -> None:
        marks = b"".join(sorted(map(_mark, names)))
        if not marks or keys.add(f"{self._prefix}/seen/{hashlib.sha256(marks).hexdigest()}", 1) > 1:
            return
        if (slot := keys.add(f"{self._prefix}/count", 1) - 1) < MAX_LISTS:
            keys.set(f"{self._prefix}/{slot}", str(offer).encode() + b"\n" + marks)

    def holder(self, keys: Keys, name: str, excluded: Collection[object]) -> Record | None:
        """The offer of a node that lists `name`, and whose rank and mailbox are not among `excluded`."""
        while len(self._known) < MAX_LISTS and b"\n" in (posted := keys.read(f"{self._prefix}/{len(self._known)}")):
            head, _, marks = posted.partition(b"\n")
            offer = Record.parse(head.decode(errors="replace"), attempt=0)
            self._known.append((offer, {marks[at : at + 8] for at in range(0, len(marks), 8)}))
        for offer, marked in self._known:
            if _mark(name) in marked and offer.rank not in excluded and offer.token not in excluded:
                return offer
        return None


def ask(keys: Keys, mailbox: str, name: str) -> bool:
    """Ask a node to upload an entry. Gives `False` if the node has stopped answering."""
    _post(keys, mailbox, name.encode())
    return not keys.peek(f"mail/{mailbox}/closed")


class Mailbox:
    """Answers requests for a whole node. It blocks on a connection of its own, so an idle job sends nothing."""

    def __init__(self, link: Link, attempt: int) -> None:
        self.offer = Record(State.OFFERED, link.seat.rank, attempt, uuid.uuid4().hex)
        self._link = link
        self._thread: threading.Thread | None = None

    def open(self, serve: Callable[[str], None]) -> None:
        self._thread = threading.Thread(target=self._answer, args=(serve,), name="compile-once-mailbox", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Answer what has been asked so far, and turn later requests away."""
        if self._thread is None:
            return
        with suppress(StoreLostError):
            self._link.call(lambda keys: keys.set(f"mail/{self.offer.token}/closed", "1"))
            self._link.call(lambda keys: _post(keys, self.offer.token, _STOP))
        self._thread.join(0.1 if self._link.lost else self._link.timeout_s)

    def _answer(self, serve: Callable[[str], None]) -> None:
        # If the store goes, the rank's own link finds that out and reports it.
        with suppress(RuntimeError, OSError):
            keys = Keys(self._link.seat, self._link.timeout_s)
            number = 1
            while (name := keys.await_value(key := f"mail/{self.offer.token}/{number}")) != _STOP:
                keys.delete(key)
                serve(name.decode(errors="replace"))
                number += 1


def _post(keys: Keys, mailbox: str, message: bytes) -> None:
    keys.set(f"mail/{mailbox}/{keys.add(f'mail/{mailbox}/count', 1)}", message)


def _mark(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]
