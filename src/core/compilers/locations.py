"""The preferred and the fallback folders of the caches whose kernels are shared, for jobs and the command line."""

import getpass
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..cache import moved_copies, placement
from ..cache.placement import SPARE, Placement, default_archive
from ..guards import jit_caches
from ..settings import Settings
from ..utils.files import read_if_possible, write_atomic
from ..utils.parsing import OFF
from ..utils.signals import suppress
from ..worker_env import Archives
from .versions import CACHE_VARIABLE, INDUCTOR_VARIABLE


@dataclass(frozen=True)
class CompilerCache:
    """The rules that place one compiler's cache."""

    name: str
    default_dir: Callable[[], Path]
    spare_name: str  # Of the local folder that takes new files if the cache fills during a job.
    is_private: bool  # Jobs use a subfolder that belongs to this user.

    def wanted(self, settings: Settings) -> Path:
        return Path(settings.cache_dir, self.name.lower()) if settings.cache_dir else self.default_dir()

    def place(self, settings: Settings) -> Placement:
        """Create the folder that a job will use."""
        wanted, is_chosen = self.wanted(settings), bool(settings.cache_dir)
        found = placement.place(wanted, self.name.lower(), private=self.is_private, allow_network=is_chosen)
        if not found.is_copy:
            return found
        created = moved_copies.creation_date(wanted)
        return replace(found, folder=moved_copies.copy_of(wanted, created, found.folder), created=created)

    def moved_dirs(self, settings: Settings) -> list[Path]:
        """Every other folder that `place` can choose. None is created."""
        wanted, purpose = self.wanted(settings), self.name.lower()
        if settings.cache_dir and not placement.probe(wanted, code=True):  # Jobs leave it only if it is unusable.
            return []
        local = [copy for first in placement.local_folders(purpose) for copy in moved_copies.all_copies(first)]
        return [*placement.per_host_folders(wanted, purpose).values(), *local]


def triton_cache_dir() -> Path:
    """Where stock Triton would keep its cache. It starts with `~` for a user who has no home folder."""
    knobs = sys.modules.get("triton.knobs")
    chosen = (knobs.cache.dir if knobs else os.environ.get(CACHE_VARIABLE, "")).strip()
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = chosen or os.path.join(home, ".triton", "cache")
    # With no home folder, `abspath` would put a folder named `~` in the working directory.
    has_no_home = folder.startswith("~/") and os.path.expanduser("~") == "~"
    return Path(folder if has_no_home else os.path.abspath(folder))


def inductor_cache_dir() -> Path:
    """Where stock Inductor would keep its cache, found without the seconds that importing it takes."""
    if chosen := os.environ.get(INDUCTOR_VARIABLE):
        return Path(os.path.abspath(chosen))
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    try:
        temporary = tempfile.gettempdir()
    except FileNotFoundError:  # None can be written, as under a read-only root. The probe will say so.
        temporary = "/tmp"
    return Path(temporary, f"torchinductor_{user}")


def first_users_folder(folders: Sequence[str]) -> Path:
    """Of TileLang's list, at whose front this process or its parent may have put a folder of ours."""
    theirs = (folder for folder in folders if placement.private_name() not in Path(folder).parts)
    return Path(os.path.abspath(next(theirs, folders[0])))


def _tilelang_cache_dir() -> Path:
    return first_users_folder(jit_caches.TILELANG.folders)


def _tilelang_archive(settings: Settings) -> str:
    """The default one. Its folder is made only once a job has compiled a kernel with TileLang."""
    if not jit_caches.TILELANG.is_installed or (settings.cache_dir and settings.move_jit_caches):
        return ""
    return str(default_archive(folder)) if placement.network_type(folder := _tilelang_cache_dir()) else ""


TILELANG = CompilerCache("TileLang", _tilelang_cache_dir, SPARE, is_private=False)
TRITON = CompilerCache("Triton", triton_cache_dir, SPARE, is_private=True)
INDUCTOR = CompilerCache("Inductor", inductor_cache_dir, "spare-inductor", is_private=False)


def archives_of(settings: Settings, triton: Placement, inductor: Placement) -> Archives:
    """A default archive is in the folder on a network mount that a cache left, and so is deleted with that folder."""
    if settings.archive is not None:
        address = "" if settings.archive == OFF else str(settings.archive)
        return Archives(address, address, address, address)
    kernels, graphs = (str(default_archive(each.wanted)) if each.is_copy else "" for each in (triton, inductor))
    tilelang = _tilelang_archive(settings)
    if not kernels or not graphs or kernels == graphs:
        return Archives(kernels or graphs, graphs, graphs, tilelang)
    # Version 1 kept graphs with the kernels. They are read for as long as Inductor's folder is not deleted.
    first_seen = Path(kernels).with_name("inductor-created")
    with suppress(OSError):
        if not first_seen.exists():
            write_atomic(first_seen, inductor.created.encode())
    old_graphs = kernels if read_if_possible(first_seen) == inductor.created.encode() else ""
    return Archives(kernels, graphs, old_graphs, tilelang)


def archive_addresses(settings: Settings) -> list[str]:
    """The archives that a job started here would use, if they are chosen or exist. That of kernels is first."""
    if settings.archive is not None:
        return [] if settings.archive == OFF else [str(settings.archive)]
    folders = TRITON.wanted(settings), INDUCTOR.wanted(settings), _tilelang_cache_dir()
    defaults = dict.fromkeys(map(default_archive, folders))
    return [str(path) for path in defaults if path.is_dir()]
