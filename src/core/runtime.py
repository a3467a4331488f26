"""What one process has while the library is active, whether it is a rank or one of a rank's workers."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

from .archive.location import ArchiveLocation
from .archive.reader import ArchiveReader, read_first
from .cache.read_only import ReadOnlyCache
from .cache.usage import Usage
from .distributed import launcher, process_group
from .entries import Files, Peers, SharedCache
from .entries.kinds import Home
from .entries.peers import Member
from .entries.places import ArchivePlace, KernelFolder, Place, ReadOnlyPlace
from .exchange.worker_membership import WorkerMembership
from .recorder.phases import Phases
from .recorder.stats import Stats
from .settings import Settings
from .utils.faults import Faults
from .worker_env import Archives, WorkerEnv


class Runtime:
    """The settings, the recorder, the peers and the shared cache. A worker passes no `member`."""

    def __init__(
        self, worker_env: WorkerEnv, member: Member | None, stats: Stats, faults: Faults, phases: Phases
    ) -> None:
        self.worker_env, self.stats, self.faults, self.phases = worker_env, stats, faults, phases
        self.settings = Settings(**worker_env.settings)
        self.root, self.run_dir = Path(worker_env.root), worker_env.run_dir
        self.is_rank = member is not None
        member = member or WorkerMembership(worker_env)
        self.compile_threads = member.compile_threads
        self.peers = Peers(member, stats, faults, self.files_to_send)

        addresses = Archives(*worker_env.archives)
        readers = {
            address: ArchiveReader(ArchiveLocation(address, worker_env, faults, stats), member.claims_if_connected)
            for address in filter(None, addresses)
        }
        homes = {Home.KERNELS: addresses.kernels, Home.GRAPHS: addresses.graphs, Home.TILELANG: addresses.tilelang}
        self.archives = {home: readers[address] for home, address in homes.items() if address}
        self.base_archives = [
            ArchiveReader(ArchiveLocation(address, worker_env, faults, stats, is_base=True), member.claims_if_connected)
            for address in map(str, self.settings.base_archives)
            if address not in readers
        ]
        self.all_archives = [*dict.fromkeys(self.archives.values()), *self.base_archives]
        self._with_old_graphs = [*filter(None, [readers.get(addresses.old_graphs)]), *self.base_archives]

        self.read_only = ReadOnlyCache(Path(worker_env.read_only), worker_env.stack) if worker_env.read_only else None
        self.usage = Usage(self.root.parent, self.run_dir)
        self.cache = SharedCache(
            KernelFolder(self.root, self.run_dir, stats, self.usage),
            self.peers,
            stats,
            faults,
            since=worker_env.since,
            read_only=ReadOnlyPlace(self.read_only.read, "cached") if self.read_only else None,
            archives={home: self._archives_as_place(home) for home in homes if self.layers(home)},
        )
        self.make_run_dir_again: Callable[[], bool] = bool  # A rank sets this. It returns whether it had to.
        self._run_dir_lock = threading.RLock()

    @property
    def rank(self) -> int:
        return self.peers.rank

    def files_to_send(self, files: Files) -> Files:
        return files

    def check_run_dir(self) -> None:
        """Someone may delete the node's cache while the job runs, and the job's own folder is in there."""
        with self._run_dir_lock, self.faults.guard("making the job's folder again", "less is shared", can_raise=False):
            if self.make_run_dir_again():
                self.usage.pin_again()

    def old_graphs(self, folder: str) -> list[bytes]:
        """What this script and rank archived from one of Inductor's folders, in version 1."""
        world_size = max(process_group.group_size(), launcher.expected_world_size())
        found = (reader.read_old_graphs(folder, self.rank, world_size) for reader in self._with_old_graphs)
        return next(filter(None, found), [])

    def describe_archives(self) -> str:
        first_homes = {reader.location.name: home for home, reader in reversed(self.archives.items())}
        first, *others = dict.fromkeys(reader.location.name for reader in self.archives.values())
        held = {Home.GRAPHS: "graphs", Home.TILELANG: "TileLang"}
        only = " for TileLang" * (first_homes[first] is Home.TILELANG)
        return ", and ".join([first + only, *(f"for {held[first_homes[name]]} {name}" for name in others)])

    def layers(self, home: Home) -> list[ArchiveReader]:
        """The archives that are asked for an entry, in that order."""
        return [*filter(None, [self.archives.get(home)]), *self.base_archives]

    def _archives_as_place(self, home: Home) -> Place:
        read = functools.partial(read_first, self.layers(home))
        if self.settings.archive_read_only or home not in self.archives:
            return ReadOnlyPlace(read, "restored")
        return ArchivePlace(read, self.peers.put_unless_known)
