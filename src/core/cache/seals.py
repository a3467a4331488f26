"""Checksums for files that another compiler reads and writes in its own folder, in its own way.

::

    <folder>/compile-once-<uid>/seals-v1/<digest of a relative path>

holds that path on its first line, and on each further line the SHA-256 of a content that it was given. The line is
added before the file is written, so ranks that write one file at once never make it look damaged.
"""

import hashlib
import os
from pathlib import Path

from .runs import start_run
from .usage import Usage, append, lines, on_disk
from .whole_file import write_whole

FOLDER = "seals-v1"


def seal_name(relative: str) -> str:
    return hashlib.sha256(os.fsencode(relative)).hexdigest()[:32]


def matches(seal: Path, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() in lines(seal)


class Seals:
    def __init__(self, home: Path) -> None:
        """`home` is the private subfolder of the compiler's folder."""
        self.folder = home.parent
        self._seals = home / FOLDER
        self._seals.mkdir(parents=True, exist_ok=True)
        self._run = start_run(home)
        self._usage = Usage(home, self._run.path)

    def close(self) -> None:
        self._run.remove()

    def relative(self, path: str | os.PathLike[str]) -> str | None:
        """`None` for a path outside the folder."""
        relative = os.path.relpath(path, self.folder)
        return None if relative.startswith("..") or "\n" in relative else relative

    def pin(self, relative: str) -> Path:
        seal = self._seals / seal_name(relative)
        self._usage.pin(seal.name, seal)
        return seal

    def expect(self, relative: str, data: bytes | None) -> None:
        """Call this before the file is written. With `None`, whatever is written counts as damaged for now."""
        seal = self.pin(relative)
        self._seals.mkdir(parents=True, exist_ok=True)
        if relative not in (known := lines(seal))[:1]:
            if known or seal.exists():
                seal.unlink(missing_ok=True)
            append(seal, relative)
        if data is not None and not matches(seal, data):
            append(seal, hashlib.sha256(data).hexdigest())
            self._usage.grew(on_disk(len(data)) + on_disk(1))

    def put(self, relative: str, data: bytes) -> None:
        self.expect(relative, data)
        (path := self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data, staging=self._run.path)

    def vouches_for(self, relative: str, data: bytes) -> bool | None:
        """`None` for a file that was not written under a seal, as by a stock process."""
        seal = self.pin(relative)
        return matches(seal, data) if seal.exists() else None
