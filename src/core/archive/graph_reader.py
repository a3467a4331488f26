"""Fetches a rank's graphs from the archive when it joins the job. They are used only if all ranks have theirs."""

import sys
import threading
import time

from ..errors import DamagedEntryError
from ..utils.log import log
from .formats import graphs
from .graph_vote import GraphVote, Source
from .location import ArchiveLocation
from .storage import Storage

_PROPOSAL_TIMEOUT_S = 600.0


class GraphReader:
    """The thread that fetches one rank's graphs. `vote` is `None` in a job of one rank."""

    def __init__(self, location: ArchiveLocation, rank: int, world_size: int, vote: GraphVote | None) -> None:
        self._location, self._rank, self._world_size, self._vote = location, rank, world_size, vote
        self._fetched: list[tuple[str, dict[str, bytes] | None]] = []
        self._give_up_at = time.monotonic() + _PROPOSAL_TIMEOUT_S
        self._is_fetched = False
        self._thread = threading.Thread(target=self._fetch, name="compile-once-graphs", daemon=True)
        self._thread.start()

    def take(self) -> dict[str, dict[str, bytes]]:
        """The files of each accepted generation, by the path of its pack. Waits up to `archive_timeout_s`."""
        deadline = time.monotonic() + self._location.settings.archive_timeout_s
        self._thread.join(self._location.settings.archive_timeout_s)
        # A rank that is still fetching may have voted on the first generations, and must follow those results.
        numbers = range(len(self._fetched) if self._is_fetched else graphs.MAX_RESTORED)
        accepted = [not self._vote or self._vote.is_accepted(number, deadline) for number in numbers]
        fetched, self._fetched, self._give_up_at = self._fetched, [], 0.0
        taken = {path: files for (path, files), ok in zip(fetched, accepted, strict=False) if ok and files is not None}
        if fetched and not taken and self._rank == 0:
            log.info("not every rank could fetch its graphs from the archive in time, so all compile theirs")
        return taken

    def close(self) -> None:
        self._give_up_at = 0.0
        if self._vote and not self._is_fetched:
            self._vote.cancel()
        self._thread.join(0.2)

    def _fetch(self) -> None:
        with self._location.guard("reading graphs from", "all ranks compile theirs"):
            storage = self._location.open() if self._rank == 0 else None
            for number, source in enumerate(self._sources(storage)):
                storage = storage or self._location.open()
                self._fetched.append((source[0], files := self._read_section(storage, *source)))
                if self._vote:
                    self._vote.cast(number, yes=files is not None)
            self._is_fetched = True
        if self._vote and not self._is_fetched:
            self._vote.cancel()

    def _sources(self, storage: Storage | None) -> list[Source]:
        if storage is None:  # Only rank 0 lists the archive.
            assert self._vote
            sources = self._vote.proposal(stop=lambda: time.monotonic() > self._give_up_at)
            if time.monotonic() > self._give_up_at:
                self._vote.cancel()
            return sources
        generations = graphs.choose(storage, self._location.stack, self._world_size, sys.argv)
        by_rank = [
            [(f"{each.folder}/{each.packs[rank].name}", each.packs[rank].size) for each in generations]
            for rank in range(self._world_size)
        ]
        if self._vote:
            self._vote.propose(by_rank)
        return by_rank[0]

    def _read_section(self, storage: Storage, path: str, size: int) -> dict[str, bytes] | None:
        try:
            return graphs.read_section(storage, path, size, self._rank)
        except DamagedEntryError as error:
            self._location.warn_of_skipped(path.rpartition("/")[2], error)
        except OSError:  # Pruned, or replaced by a job that is still running, since rank 0 listed it.
            pass
        return None
