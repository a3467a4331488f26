"""Reads the graphs of version 1, which were kept by script, rank and world size. Nothing writes this format.

::

    <archive>/v1/<stack>/graphs/<world size>/
        <script>-<command>-<time>-<id>/          one job's; the first two are digests
            <time>-<id>.r0-7.g12.pack            ranks 0 to 7
            <time>-<id>.r0-7.g12.final           empty

The entry `rank-<n>` of a pack maps paths in Inductor's folder to the entries that hold their content.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial

from ...cache import entry as entry_format
from ...errors import DamagedEntryError
from ..storage import FileInfo, Storage
from . import pack as pack_format
from .pack import Pack

JOB_FOLDER = rf"[0-9a-f]{{8}}-[0-9a-f]{{8}}-{pack_format.NAME}"
NODE_FILE = rf"{pack_format.NAME}\.r(?P<ranks>\d{{1,7}}(-\d{{1,7}})?(_\d{{1,7}}(-\d{{1,7}})?)*)\.g(\d+|x)"
_MAX_JOBS = 3
_FILE = "data"


class Section:
    """The files that one rank of one job used. A damaged pack raises `DamagedEntryError`."""

    def __init__(self, storage: Storage, path: str, size: int, rank: int) -> None:
        self.path = path
        self._pack = Pack(partial(storage.read, path), size, path.rpartition("/")[0])
        try:
            contents = json.loads(self._pack.files(f"rank-{rank}")[_FILE]).items()
        except (ValueError, KeyError, AttributeError, RecursionError):
            raise DamagedEntryError(f"the section of rank {rank} cannot be read") from None
        self._entries = {relative: entry_format.check_name(name) for relative, name in contents}

    def files_in(self, folder: str) -> list[bytes]:
        names = [name for relative, name in self._entries.items() if relative.rpartition("/")[0] == folder]
        return [self._pack.files(name).get(_FILE, b"") for name in names]


def packs_of(
    storage: Storage, stack: str, rank: int, world_size: int, command: Sequence[str]
) -> Iterator[tuple[str, int]]:
    """The path and size of the rank's pack in the newest few jobs of this command line or, if none, of this script."""
    parent, digest = f"v{pack_format.FORMAT}/{stack}/graphs/{world_size}", _command_digest(command)
    jobs = [each.name for each in storage.list(parent) if re.fullmatch(JOB_FOLDER, each.name)]
    jobs.sort(key=lambda name: name[len(digest) :], reverse=True)
    of_command = [name for name in jobs if name.startswith(digest)]
    of_script = [name for name in jobs if name.startswith(digest.partition("-")[0])]
    for job in (of_command or of_script)[:_MAX_JOBS]:
        packs = [file for file in storage.list(f"{parent}/{job}") if file.is_trusted and _holds(file, rank)]
        if packs:
            newest = max(packs, key=lambda file: file.name)
            yield f"{parent}/{job}/{newest.name}", newest.size


def _holds(file: FileInfo, rank: int) -> bool:
    match = re.fullmatch(NODE_FILE + re.escape(pack_format.SUFFIX), file.name)
    spans = [span.split("-") for span in match["ranks"].split("_")] if match else []
    return any(int(span[0]) <= rank <= int(span[-1]) for span in spans)


def _command_digest(command: Sequence[str]) -> str:
    """The script's folder is left out, since a job may be checked out in a new place each time."""
    script = command[0].rpartition("/")[2] if command else ""
    return "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:8] for part in (script, [script, *command[1:]]))
