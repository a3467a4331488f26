"""Chooses cache folders that are on this node and that work."""

import mmap
import os
import re
import socket
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import CompileOnceError
from ..utils.signals import raise_if_from_signal, suppress

_NETWORK_TYPES = (
    *("nfs", "lustre", "gpfs", "mmfs", "ceph", "beegfs", "fhgfs", "weka", "cifs", "smb", "fuse"),
    *("glusterfs", "panfs", "pvfs2", "orangefs", "afs", "9p", "virtiofs", "dvs", "ocfs2", "gfs2", "efs", "vast"),
)
# Local disks, and the images and overlays on which rootless containers keep their root file system.
_LOCAL_FUSE_TYPES = ("fuseblk", "fuse.fuse-overlayfs", "fuse-overlayfs", "fuse.squashfuse", "fuse.fuse2fs")
_SCRATCH_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR")
_INDUCTOR_SUBFOLDERS = re.compile(r"[a-z2-7]{2}|aotautograd|cache|fxgraph|locks|triton")
_PROBE_BYTES = 64 << 10
_NO_HOME = "is in a home folder that this user does not have"
_NO_CODE = "cannot hold code, as on a noexec mount"

SPARE = "spare"  # The name of the folder that takes new kernels once the node's cache is full.
MIN_FREE_BYTES = 256 << 20
SHM = "/dev/shm"
SHM_BYTES = 1 << 30


@dataclass(frozen=True)
class Placement:
    """Where a cache is. If that is not where it was wanted, `reason` says why."""

    folder: Path
    wanted: Path
    reason: str | None = None
    unusable: bool = False
    created: str = ""  # For a copy: tells `wanted` from an earlier folder at its path.

    @property
    def is_copy(self) -> bool:
        """Whether the folder stands in for a usable one on a network mount."""
        return bool(self.reason) and not self.unusable

    @property
    def read_only(self) -> Path | None:
        """`wanted`, if it was left because it cannot be written. One that holds another user's files is not read."""
        is_read_only = self.unusable and os.path.isdir(self.wanted) and not os.access(self.wanted, os.W_OK)
        return self.wanted if is_read_only else None


def private_name(user: int | None = None) -> str:
    return f"compile-once-{os.getuid() if user is None else user}"


def default_archive(compiler_dir: Path) -> Path:
    return compiler_dir / private_name() / "archive"


def place(wanted: Path, purpose: str, *, private: bool, allow_network: bool = False) -> Placement:
    """Use `wanted`, or with `private` a subfolder of it for this user alone; failing that, a folder on this node."""
    folder = wanted / private_name() if private else wanted
    # The type is checked first, since a probe would write to the network mount.
    network = None if allow_network else network_type(wanted)
    reason = f"is on a network file system ({network})" if network else create_and_probe(folder, private=private)
    if reason is None:
        return Placement(folder, wanted)
    try:
        return Placement(local_folder(purpose), wanted, reason, unusable=not network)
    except CompileOnceError:
        # A folder per host is safer than one for all nodes: NFS handles go stale only when clients share files.
        for base, own in per_host_folders(wanted, purpose).items():
            if network_type(base) and not _probe_private(base, own):
                return Placement(own, wanted, f"{reason}, and no local folder is usable", unusable=True)
        raise


def per_host_folders(wanted: Path, purpose: str) -> dict[Path, Path]:
    """For a node that has only network mounts: maps each base folder to a subfolder that only this host uses."""
    return {base: base / private_name() / f"host-{socket.gethostname()}" / purpose for base in (wanted, user_cache())}


def local_folders(purpose: str) -> list[Path]:
    """Every folder that `local_folder` can return."""
    return [Path(os.path.abspath(base), private_name(), purpose) for base in local_bases()]


def local_folder(purpose: str, avoid: Path | None = None) -> Path:
    """A private, working folder on this node, if possible with free space and off the device of `avoid`."""
    bases = [Path(os.path.abspath(base)) for base in local_bases()]
    refusals = []
    for base in sorted(bases, key=lambda base: (_same_device(base, avoid), _free_bytes(base) < MIN_FREE_BYTES)):
        folder = base / private_name() / purpose
        if not os.path.isdir(base) and base != user_cache():
            reason: str | None = "does not exist"
        elif network := network_type(base):
            reason = f"is on {network}"
        elif base == Path(SHM) and (free := _free_bytes(base)) < SHM_BYTES:
            # Filling it would kill DataLoader workers and NCCL with SIGBUS.
            reason = f"has only {free >> 20} MiB free, which the job needs for shared memory"
        else:
            reason = _probe_private(base, folder)
        if reason is None:
            return folder
        refusals.append(f"{base} {reason}")
    raise CompileOnceError(f"no folder on this node can hold a cache ({'; '.join(refusals)}): set cache_dir to one")


def local_bases() -> list[str]:
    """Where a cache can move, best first. Home is listed since hardened hosts mount temporary folders noexec."""
    named = (os.environ.get(name) for name in _SCRATCH_VARIABLES)
    home = str(user_cache()) if user_cache().is_absolute() else None
    return list(dict.fromkeys(filter(None, [*named, "/tmp", "/var/tmp", home, SHM])))


def user_cache() -> Path:
    """The user's cache folder. It still starts with `~` for a user who has neither `HOME` nor a passwd entry."""
    chosen = os.environ.get("XDG_CACHE_HOME")
    return Path(os.path.abspath(chosen) if chosen else os.path.expanduser("~/.cache"))


def network_type(path: Path) -> str | None:
    """The type of the file system that `path` is on or would be on, if that is not local."""
    kind = file_system(path)
    return kind if kind.startswith(_NETWORK_TYPES) and not kind.startswith(_LOCAL_FUSE_TYPES) else None


def file_system(path: Path) -> str:
    """The type of the file system that `path` is on or would be on. Empty if that cannot be told."""
    if _lacks_home(path):
        return ""
    real = Path(os.path.realpath(path))
    os.path.exists(f"{real}/.")  # An automounter mounts a folder only when it is entered.
    with suppress(OSError):
        mounts = [(point, kind) for point, kind in _mounts() if real.is_relative_to(point)]
        # A mount hides the earlier ones at and below its point. Only `/` may be listed out of order.
        return sorted(mounts, key=lambda mount: mount[0] != "/")[-1][1] if mounts else ""
    return ""


def create_and_probe(folder: Path, *, private: bool) -> str | None:
    """Why a folder is unusable, if it is. Like a compiler, this creates it, writes a file and maps that as code."""
    if _lacks_home(folder):
        return _NO_HOME
    try:
        folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
        status = folder.lstat()
        if private:
            if stat.S_ISLNK(status.st_mode) or status.st_uid != os.geteuid():
                return f"holds a {folder.name} that is a link or belongs to another user"
            if status.st_mode & 0o077:
                folder.chmod(0o700)
        elif reason := _why_not_ours(folder, status.st_uid):
            return reason
    except OSError as error:
        raise_if_from_signal(error)
        return f"cannot be created ({error.strerror})"
    return _try_write(folder, code=True)


def probe(folder: Path, *, code: bool) -> str | None:
    """Like `create_and_probe`, but it creates no folder, leaves no file, and writes nothing to a network mount."""
    if _lacks_home(folder):
        return _NO_HOME
    nearest = _nearest_existing(folder)
    if not os.path.isdir(nearest):
        return f"cannot be created ({nearest} is not a folder)"
    if not network_type(nearest):
        return _try_write(nearest, code=code)
    try:
        disk = os.statvfs(nearest)
    except OSError as error:
        raise_if_from_signal(error)
        return f"cannot be reached ({error.strerror})"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"cannot be written ({'Read-only file system' if disk.f_flag & os.ST_RDONLY else 'Permission denied'})"
    if disk.f_blocks and not disk.f_bavail:
        return "cannot be written (No space left on device)"
    return _NO_CODE if code and disk.f_flag & os.ST_NOEXEC else None


def _try_write(folder: Path, *, code: bool) -> str | None:
    step = "cannot be written"
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            # A write that reaches a limit is cut short, and only the next one names the limit.
            while (missing := _PROBE_BYTES - file.tell()) > 0:
                file.write(bytes(missing))
            if network_type(folder):
                os.fsync(file.fileno())  # A client learns of a quota only when it sends the data.
            if code:
                step = _NO_CODE
                mmap.mmap(file.fileno(), _PROBE_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
    except OSError as error:
        raise_if_from_signal(error)
        return f"{step} ({error.strerror})"
    return None


def _probe_private(base: Path, folder: Path) -> str | None:
    return create_and_probe(base / private_name(), private=True) or create_and_probe(folder, private=False)


def _why_not_ours(folder: Path, owner: int) -> str | None:
    """A writable folder may still belong to another user, or hold subfolders that are not writable."""
    # Anyone can make Inductor's default folder first, and its files are code. One that a user named is their choice.
    if folder.name.startswith("torchinductor_") and owner not in (0, os.geteuid()):
        return f"belongs to another user (uid {owner})"
    for name in filter(_INDUCTOR_SUBFOLDERS.fullmatch, os.listdir(folder)):
        if os.path.isdir(folder / name) and not os.access(folder / name, os.W_OK | os.X_OK):
            return f"holds {name}/, which is read-only or belongs to another user"
    return None


def _mounts() -> list[tuple[str, str]]:
    if os.path.islink("/etc/mtab") or not os.path.isfile("/etc/mtab"):
        return [(mount.mountpoint, mount.fstype) for mount in psutil.disk_partitions(all=True)]
    # psutil would believe this file, which in a container image lists the mounts of the host that built it.
    rows = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().splitlines())
    return [
        (os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), row[1])), os.fsdecode(row[2]))
        for row in rows
    ]


def _lacks_home(path: Path) -> bool:
    return path.parts[:1] == ("~",)


def _nearest_existing(path: Path) -> Path:
    return next((each for each in (path, *path.parents) if os.path.lexists(each)), path)


def _free_bytes(path: Path) -> int:
    """A file system that states no size, such as ramfs, counts as having enough."""
    try:
        disk = os.statvfs(_nearest_existing(path))
    except OSError:
        return 0
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else SHM_BYTES


def _same_device(one: Path, other: Path | None) -> bool:
    try:
        return other is not None and one.stat().st_dev == other.stat().st_dev
    except OSError:
        return False
