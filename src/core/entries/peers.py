"""The job's other ranks: a place that holds entries, and a few counters and notes that last for one attempt.

Without a store every method answers as for a job of one rank.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from ..cache import entry as entry_format
from ..cache.entry import Files
from ..cache.node_cache import Entry
from ..distributed import blobs
from ..errors import DamagedEntryError, StoreLostError
from ..exchange.claims import Claims, Lease
from ..exchange.records import Record
from ..exchange.task_board import MAX_HELPERS, TaskBoard
from ..recorder.stats import Stats
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.polls import polls
from ..utils.signals import suppress
from .kinds import JOB_ONLY, EntryKey, Home

BUILD_LOCALLY = "this rank builds what it needs itself"
_ALWAYS_COMPRESSED_BYTES = 8 << 20
_NOTES_GUARD = ("sharing a note on a candidate", "other ranks find it out themselves")


class Member(Protocol):
    """A rank's membership of its job, or that of one of its workers."""

    @property
    def rank(self) -> int: ...

    def claims(self) -> Claims | None: ...

    def claims_if_connected(self) -> Claims | None: ...

    def wait_timeout_s(self) -> float: ...

    def compile_threads(self) -> int: ...


class Peers:
    """`to_send` picks the files of a kernel that other ranks get."""

    figure = "received"

    def __init__(self, member: Member, stats: Stats, faults: Faults, to_send: Callable[[Files], Files] = dict) -> None:
        self.claims, self.wait_timeout_s = member.claims, member.wait_timeout_s
        self._member, self._stats, self._faults, self._to_send = member, stats, faults, to_send
        self._notes: dict[str, str] = {}

    @property
    def rank(self) -> int:
        return self._member.rank

    def are_connected(self) -> bool:
        return self.claims() is not None

    # Entries.

    def get(self, key: EntryKey) -> Entry | None:
        record = self.find(key)
        return self.download(key, record) if record else None

    def put(self, key: EntryKey, files: Files, lease: Lease | None = None) -> Entry:
        with self._faults.guard("publishing a kernel", "other ranks build it themselves"):
            claims = self.claims()
            earlier = claims and claims.publish(self.name_of(key), self.encode(key.name, files), lease)
            if earlier and (entry := self.download(key, earlier)):
                return entry
        return Entry.in_memory(files)

    def put_unless_known(self, key: EntryKey, files: Files) -> None:
        with self._faults.guard("sending an entry to rank 0", "it is not archived"):
            claims = self.claims()
            if claims and (lease := claims.try_acquire(key.name)):
                try:
                    self.put(key, files, lease)
                finally:
                    claims.release(lease)

    def offer(self, key: EntryKey, written_at: float = 0.0) -> None:
        """Say that this node has an entry. It is uploaded only if a peer asks."""
        if claims := self.claims():
            claims.offer(key.name, written_at)

    def find(self, key: EntryKey) -> Record | None:
        claims = self.claims()
        return claims.find(self.name_of(key), key.label) if claims else None

    def download(self, key: EntryKey, publication: Record) -> Entry | None:
        if not (claims := self.claims()):
            return None
        try:
            return Entry.in_memory(entry_format.decode(key.name, claims.download(publication)), peer=publication.rank)
        except DamagedEntryError as error:
            if claims.is_published(self.name_of(key), publication):  # Otherwise the store's budget has removed it.
                self._stats.add("damaged")
                log.warning("%s from rank %d is damaged (%s); %s", key.label, publication.rank, error, BUILD_LOCALLY)
            return None

    def has_published(self, key: EntryKey, files: Files, publication: Record) -> bool:
        return blobs.digest_of_head(self.encode(key.name, files)) == publication.sha256

    def encode(self, name: str, files: Files, *, for_archive: bool = False) -> bytes:
        """It is quicker to send a large entry as it is, unless many nodes fetch it or the store lacks the room."""
        if Home.of(name) is Home.KERNELS:
            files = entry_format.HashedFiles(self._to_send(files), hashed=files)
        size = sum(map(len, files.values()))
        claims = self.claims() if size > _ALWAYS_COMPRESSED_BYTES and not for_archive else None
        is_sent_as_it_is = claims and not claims.client.is_large_job and size < 0.9 * claims.largest_payload
        return entry_format.encode(name, files, compress=not is_sent_as_it_is)

    def name_of(self, key: EntryKey) -> str:
        """In the store. A publication outlives a restart, which one that holds only for this attempt must not."""
        claims = self.claims() if key.row.home is Home.NONE else None
        return f"{JOB_ONLY}{claims.attempt}-{key.name}" if claims else key.name

    # Counters and notes.

    def count(self, name: str, amount: int = 1) -> int:
        """Add to a counter, and return its value. That is 0 if there is no store."""
        claims = self.claims()
        return claims.count(name, amount) if claims else 0

    def should_help(self, name: str) -> bool:
        """Whether this rank is among the first to reach some work. Later ones would find all of it taken."""
        with self._faults.guard("counting the ranks that help", "this one helps too"):
            claims = self.claims()
            return not (claims and claims.client.is_large_job) or self.is_among_first(name, MAX_HELPERS)
        return True

    def is_among_first(self, name: str, first: int) -> bool:
        """Count this rank under a name. `False` if there is no store."""
        claims = self.claims()
        return bool(claims and claims.is_among_first(name, first))

    def is_first_to_say(self, name: str) -> bool:
        """So that what happens on every rank is logged once. With no store, each rank says it."""
        with suppress(StoreLostError):
            return not self.are_connected() or self.is_among_first(f"said-{name}", 1)
        return True

    def set_note(self, name: str, text: str) -> str:
        """Returns the text that stands, which is the first that any rank has set."""
        with self._faults.guard(*_NOTES_GUARD):
            if name not in self._notes and (claims := self.claims()):
                text = claims.set_note(name, text)
        return self._notes.setdefault(name, text)

    def notes(self, names: Sequence[str]) -> list[str | None]:
        unknown = [name for name in names if name not in self._notes]
        with self._faults.guard(*_NOTES_GUARD):
            if unknown and (claims := self.claims()):
                found = zip(unknown, claims.notes(unknown), strict=True)
                self._notes.update({name: text for name, text in found if text})
        return [self._notes.get(name) for name in names]

    def board(self) -> TaskBoard | None:
        claims = self.claims()
        return claims.board if claims else None

    # Waiting.

    def without_grace(self) -> contextlib.AbstractContextManager[None]:
        """In the block, work goes to the first rank that needs it. Rank 0 may be busy elsewhere for a long time."""
        claims = self.claims()
        return claims.without_grace() if claims else contextlib.nullcontext()

    def poll_interval_s(self) -> float:
        claims = self.claims()
        return claims.client.poll_interval_s if claims else 0.0

    def polls(self, wake: Callable[[], bool]) -> Iterator[float]:
        claims = self.claims()
        return claims.client.polls(wake) if claims else polls()
