"""The few operations that an archive needs, on a folder or on anything that fsspec can reach."""

import functools
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from ..utils.signals import suppress

TEMP_SUFFIX = ".draft"
_USED_SUFFIX = ".used"

Missing = Literal["bucket", "folder"]


class UntrustedFileError(PermissionError):
    """Another user could have written the file."""


@dataclass(frozen=True)
class FileInfo:
    """A file or folder in a listing. It is trusted if no other user could have written it."""

    name: str
    size: int
    used_at: float
    is_folder: bool = False
    is_trusted: bool = True


class Storage(ABC):
    """An archive's files, by relative path. A missing folder lists as empty, and a missing file can be removed."""

    @abstractmethod
    def list(self, folder: str) -> list[FileInfo]: ...

    @abstractmethod
    def missing(self) -> Missing | None:
        """What the archive lacks, if it is not there at all. A job that writes makes a folder, but not a bucket."""

    @abstractmethod
    def read(self, path: str, start: int, end: int) -> bytes: ...

    @abstractmethod
    def put(self, source: Path, path: str, *, touched: bool = False) -> None:
        """Upload a file. With `touched`, its marker of last use is created now, so that later jobs add no file."""

    @abstractmethod
    def touch(self, path: str) -> None:
        """Record a use, which leaves the file's content as it is. It is only a courtesy, and never fails."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def remove_folder(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty."""


def open_storage(location: str, *, trust_others: bool = False, private: bool = False) -> Storage:
    """With `private`, folders are made for this user alone."""
    return _FsspecStorage(location) if is_url(location) else _FileStorage(Path(location), trust_others, private)


def is_url(location: str) -> bool:
    return bool(re.match(r"([\w+-]+::)*[\w+-]+://", location))


def import_client(location: str) -> None:
    """Import a URL's client, such as s3fs. A child that is forked while another thread imports it waits for ever."""
    if is_url(location):
        with suppress(Exception):  # Opening the storage reports what is wrong.
            import fsspec

            _reset_loop_after_forks()
            for protocol in re.findall(r"(?:^|(?<=::))([\w+-]+)(?=::|://)", location):
                fsspec.get_filesystem_class(protocol)


@functools.cache
def _reset_loop_after_forks() -> None:
    """Up to fsspec 2025.3.0 a forked child inherits the event loop without its thread, and hangs in its first read.

    The loop outlives the job that started it, so this is never undone.
    """
    import fsspec.asyn

    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class _FileStorage(Storage):
    """An archive in a folder."""

    def __init__(self, root: Path, trust_others: bool, private: bool) -> None:
        self._root, self._trust_others, self._private = root, trust_others, private

    def list(self, folder: str) -> list[FileInfo]:
        found = []
        _look_again_if_missing(self._root / folder)
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as listing:
            for item in listing:
                # On NFS a file that another node has just removed is stale, not missing.
                with suppress(OSError):
                    status = item.stat(follow_symlinks=False)
                    if (is_folder := stat.S_ISDIR(status.st_mode)) or stat.S_ISREG(status.st_mode):
                        is_trusted = self._trusts(status)
                        found.append(FileInfo(item.name, status.st_size, status.st_mtime, is_folder, is_trusted))
        return found

    def missing(self) -> Missing | None:
        _look_again_if_missing(self._root)
        return None if self._root.is_dir() else "folder"

    def read(self, path: str, start: int, end: int) -> bytes:
        with open(os.open(self._root / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if not self._trusts(os.fstat(file.fileno())):  # It may have been swapped since it was listed.
                raise UntrustedFileError(path)
            file.seek(start)
            return file.read(end - start)

    def put(self, source: Path, path: str, *, touched: bool = False) -> None:
        if self._private:
            self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        target = self._root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(target.name + TEMP_SUFFIX)
        try:
            # Whatever the umask, no one else may write it, or we would not load it ourselves.
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
            with open(descriptor, "wb") as file, source.open("rb") as content:
                shutil.copyfileobj(content, file)
            temporary.rename(target)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise

    def touch(self, path: str) -> None:
        with suppress(OSError):  # It is another user's, or on a read-only mount.
            os.utime(self._root / path)

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError):
            (self._root / folder).rmdir()

    def _trusts(self, status: os.stat_result) -> bool:
        return self._trust_others or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _look_again_if_missing(folder: Path) -> None:
    """NFS remembers for up to a minute that a name is missing, unless the folder that lacked it is opened."""
    if not os.path.isdir(folder):
        with suppress(OSError):
            os.scandir(next(filter(os.path.isdir, folder.parents), folder)).close()


class _FsspecStorage(Storage):
    """An archive at a URL. Objects have no time of last use, so `touch` rewrites an empty object beside each."""

    def __init__(self, url: str) -> None:
        import fsspec

        _reset_loop_after_forks()
        self._fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        self._root: str = root.rstrip("/")

    def list(self, folder: str) -> list[FileInfo]:
        details = {details["name"].rstrip("/").rpartition("/")[2]: details for details in self._details(folder)}
        found = []
        for name, each in details.items():
            if each["type"] == "directory":
                found.append(FileInfo(name, 0, 0.0, is_folder=True))
            elif not name.endswith(_USED_SUFFIX):
                used_at = max(self._modified(each), self._modified(details.get(name + _USED_SUFFIX, each)))
                found.append(FileInfo(name, each["size"], used_at))
            elif (touched := name.removesuffix(_USED_SUFFIX)) not in details:  # Its file was removed as it was touched.
                found.append(FileInfo(touched + TEMP_SUFFIX, 0, self._modified(each)))
        return found

    def missing(self) -> Missing | None:
        if self._fs.exists(self._root):
            return None
        if self._fs.async_impl and "://" not in self._root:
            try:
                self._fs.ls(self._root.partition("/")[0])
            except FileNotFoundError:
                return "bucket"
            except PermissionError:  # The credentials cover only one folder of the bucket.
                pass
        return "folder"

    def read(self, path: str, start: int, end: int) -> bytes:
        return bytes(self._fs.cat_file(f"{self._root}/{path}", start=start, end=end))

    def put(self, source: Path, path: str, *, touched: bool = False) -> None:
        # Object stores, which are the asynchronous ones, have no folders, and would create a misspelt bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(f"{self._root}/{path}".rpartition("/")[0], exist_ok=True)
        self._fs.put_file(str(source), f"{self._root}/{path}")
        if touched:
            self.touch(path)

    def touch(self, path: str) -> None:
        with suppress(Exception):  # Each client has its own error for credentials that are read-only.
            self._fs.pipe_file(f"{self._root}/{path}{_USED_SUFFIX}", b"")

    def remove(self, path: str) -> None:
        for name in (path, path.removesuffix(TEMP_SUFFIX) + _USED_SUFFIX):
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{self._root}/{name}")

    def remove_folder(self, folder: str) -> None:
        if not self._fs.async_impl:
            with suppress(OSError):
                self._fs.rmdir(f"{self._root}/{folder}")

    def _details(self, folder: str) -> Sequence[dict[str, Any]]:
        """List a folder. Tries twice, since some file systems raise if a file is removed during the listing."""
        try:
            return tuple(self._fs.ls(f"{self._root}/{folder}", detail=True))
        except FileNotFoundError:
            if self._fs.async_impl or not self._fs.exists(f"{self._root}/{folder}"):
                return ()
        return tuple(self._fs.ls(f"{self._root}/{folder}", detail=True))

    def _modified(self, details: dict[str, Any]) -> float:
        """The time from a listing, where each file system names it differently. `modified()` costs a request."""
        for key in ("mtime", "LastModified", "last_modified", "created"):
            if isinstance(time := details.get(key), datetime | int | float):
                return time.timestamp() if isinstance(time, datetime) else time
        return float(self._fs.modified(details["name"]).timestamp())
