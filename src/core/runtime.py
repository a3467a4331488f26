"""What one process has while the library is active, whether it is a rank or one of a rank's workers."""

import threading
from collections.abc import Callable
from pathlib import Path

from .archive.location import ArchiveLocation
from .archive.reader import ArchiveReader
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
            address: ArchiveReader(ArchiveLocation(address, worker_env, faults, stats), member.claims)
            for address in filter(None, addresses)
        }
        homes = {Home.KERNELS: addresses.kernels, Home.GRAPHS: addresses.graphs}
        self.archives = {home: readers[address] for home, address in homes.items() if address}
        self._old_graphs = readers.get(addresses.old_graphs)

        self.read_only = ReadOnlyCache(Path(worker_env.read_only), worker_env.stack) if worker_env.read_only else None
        self.usage = Usage(self.root.parent, self.run_dir)
        self.cache = SharedCache(
            KernelFolder(self.root, self.run_dir, stats, self.usage),
            self.peers,
            stats,
            faults,
            since=worker_env.since,
            read_only=ReadOnlyPlace(self.read_only.read, "cached") if self.read_only else None,
            archives={home: self._as_place(reader) for home, reader in self.archives.items()},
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
        if not self._old_graphs:
            return []
        world_size = max(process_group.group_size(), launcher.expected_world_size())
        return self._old_graphs.read_old_graphs(folder, self.rank, world_size)

    def _as_place(self, reader: ArchiveReader) -> Place:
        if self.settings.archive_read_only:
            return ReadOnlyPlace(reader.read, "restored")
        return ArchivePlace(reader.read, self.peers.put_unless_known)
