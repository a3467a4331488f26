"""Checksums for the files that Inductor reads and writes in its own folder and layout.

::

    <folder>/compile-once-<uid>/seals-v1/<digest of a relative path>

holds that path on its first line, and on each further line the SHA-256 of a version of the file. The line is
added before the file is written, so ranks that write one file at once never make it look damaged.
"""

import os
from pathlib import Path

from ..utils.files import append_line, digest_of, read_lines, write_atomic
from .run_dirs import create_run_dir
from .usage import Usage, on_disk

FOLDER = "seals-v1"  # The name is part of the format.


def checksum_file_name(relative: str) -> str:
    return digest_of(os.fsencode(relative))[:32]


def matches(checksum_file: Path, data: bytes) -> bool:
    return digest_of(data) in read_lines(checksum_file)


def checksum_in(private_dir: Path, relative: str, data: bytes) -> bool | None:
    """Whether a file matches its checksum. `None` if it has none, as when a stock process wrote it."""
    checksum_file = private_dir / FOLDER / checksum_file_name(relative)
    return matches(checksum_file, data) if os.path.exists(checksum_file) else None


class Checksums:
    """The checksum files of one Inductor folder. `private_dir` is this user's subfolder of it."""

    def __init__(self, private_dir: Path) -> None:
        self.folder = private_dir.parent
        self._dir = private_dir / FOLDER
        self._dir.mkdir(parents=True, exist_ok=True)
        self._run_dir = create_run_dir(private_dir)
        self._usage = Usage(private_dir, self._run_dir.path)

    def close(self) -> None:
        self._run_dir.remove()

    def relative(self, path: str | os.PathLike[str]) -> str | None:
        """`None` for a path outside the folder."""
        relative = os.path.relpath(path, self.folder)
        return None if relative.startswith("..") or "\n" in relative else relative

    def pin(self, relative: str) -> Path:
        checksum_file = self._dir / checksum_file_name(relative)
        self._usage.pin(checksum_file.name, checksum_file)
        return checksum_file

    def record(self, relative: str, data: bytes | None) -> None:
        """Call this before the file is written. With `None`, it counts as damaged until its content is recorded."""
        if self._run_dir.make_again_if_deleted():
            self._usage.pin_again()
        checksum_file = self.pin(relative)
        self._dir.mkdir(parents=True, exist_ok=True)
        if relative not in (known := read_lines(checksum_file))[:1]:
            if known or checksum_file.exists():
                checksum_file.unlink(missing_ok=True)
            append_line(checksum_file, relative)
        if data is not None and not matches(checksum_file, data):
            append_line(checksum_file, digest_of(data))
            self._usage.grew(on_disk(len(data)) + on_disk(1))

    def put(self, relative: str, data: bytes) -> None:
        self.record(relative, data)
        (path := self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, data, staging=self._run_dir.path)

    def verify(self, relative: str, data: bytes) -> bool | None:
        self.pin(relative)
        return checksum_in(self._dir.parent, relative, data)
