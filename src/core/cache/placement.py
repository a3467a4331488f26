"""Chooses cache folders that are on this node and that work."""

import mmap
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import CompileOnceError

_NETWORK_TYPES = (
    *("nfs", "lustre", "gpfs", "mmfs", "ceph", "beegfs", "fhgfs", "weka", "cifs", "smb", "fuse"),
    *("glusterfs", "panfs", "pvfs2", "orangefs", "afs", "9p", "virtiofs", "dvs", "ocfs2", "gfs2", "efs", "vast"),
)
# Rootless containers keep their own, local, root file system on these.
_LOCAL_FUSE_TYPES = ("fuse.fuse-overlayfs", "fuse-overlayfs")
_PROBE_BYTES = 64 << 10


@dataclass(frozen=True)
class Place:
    """Where a cache is. If that is not where it was wanted, `reason` says why."""

    folder: Path
    wanted: Path
    reason: str | None = None
    unusable: bool = False


def private_name() -> str:
    return f"compile-once-{os.getuid()}"


def place(wanted: Path, purpose: str, *, private: bool, allow_network: bool = False) -> Place:
    """Use `wanted`, or with `private` a subfolder of it for this user alone; failing that, a folder on this node."""
    folder = wanted / private_name() if private else wanted
    # The type comes first: a probe would write to the very mount that is to be left alone.
    network = None if allow_network else network_type(wanted)
    reason = f"is on a network file system ({network})" if network else why_unusable(folder, private=private)
    if reason is None:
        return Place(folder, wanted)
    return Place(local_folder(purpose), wanted, reason, unusable=not network)


def local_folder(purpose: str, avoid: Path | None = None) -> Path:
    """A private, working folder on this node, outside the file system of `avoid` if that can be."""
    refusals = []
    for base in sorted(map(Path, local_bases()), key=lambda base: _same_device(base, avoid)):
        home = base / private_name()
        if not base.is_dir():
            reason: str | None = "does not exist"
        elif network := network_type(base):
            reason = f"is on {network}"
        else:
            reason = why_unusable(home, private=True) or why_unusable(home / purpose, private=False)
        if reason is None:
            return home / purpose
        refusals.append(f"{base} {reason}")
    raise CompileOnceError(f"no folder on this node can hold a cache ({'; '.join(refusals)}): set cache_dir to one")


def local_bases() -> list[str]:
    named = (os.environ.get(name) for name in ("TMPDIR", "SLURM_TMPDIR"))
    return list(dict.fromkeys(filter(None, [*named, "/tmp", "/var/tmp", "/dev/shm"])))


def network_type(path: Path) -> str | None:
    """The type of the file system that `path` is on or would be on, if that is not local."""
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not mounts:
        return None
    # Of two mounts on one point the later hides the earlier, as NFS hides its automounter.
    kind: str = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    return kind if kind.startswith(_NETWORK_TYPES) and kind not in _LOCAL_FUSE_TYPES else None


def why_unusable(folder: Path, *, private: bool) -> str | None:
    """Do what a compiler will do: make the folder, write a file in it, and map that file as code."""
    step = "cannot be created"
    try:
        folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
        if private:
            status = folder.lstat()
            if stat.S_ISLNK(status.st_mode) or status.st_uid != os.geteuid():
                return f"holds a {folder.name} that is a link or belongs to another user"
            if status.st_mode & 0o077:
                folder.chmod(0o700)
        step = "cannot be written"
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            if file.write(bytes(_PROBE_BYTES)) < _PROBE_BYTES:
                return f"{step} (No space left on device)"
            step = "cannot hold code, as on a noexec mount"
            mmap.mmap(file.fileno(), _PROBE_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
    except OSError as error:
        return f"{step} ({error.strerror})"
    return None


def _same_device(one: Path, other: Path | None) -> bool:
    try:
        return other is not None and one.stat().st_dev == other.stat().st_dev
    except OSError:
        return False
