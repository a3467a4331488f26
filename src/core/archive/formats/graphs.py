"""A generation, which is the graphs of one job: a folder with a pack for each node, and in it a section for each rank.

::

    <script>-<command>-<time>-<id>/              the first two are digests, by which a rerun finds it
        <time>-<id>.r0-7.g12.pack                ranks 0 to 7, with 12 graphs each; `gx` if their counts differ
        <time>-<id>.r0-7.g12.final               empty; all those ranks ended, and had no more

The entry `rank-<n>` maps relative paths to the entries that hold their content. A generation is complete if it has
every rank, and either all ended or all have equally many graphs. The file names alone show whether it is.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ...cache import entry as entry_format
from ...errors import DamagedEntryError
from ..storage import FileInfo, Storage
from . import pack as pack_format
from .pack import Pack

MAX_RESTORED = 3
MAX_SECTION_BYTES = 1 << 30
FINAL = ".final"
GENERATION = rf"[0-9a-f]{{8}}-[0-9a-f]{{8}}-{pack_format.NAME}"
NODE_FILE = rf"{pack_format.NAME}\.r(?P<ranks>\d{{1,7}}(-\d{{1,7}})?(_\d{{1,7}}(-\d{{1,7}})?)*)\.g(?P<count>\d+|x)"
_MAX_EXAMINED = 8
_MAX_DEPTH = 4
_FILE = "data"


@dataclass(frozen=True)
class Generation:
    """A complete generation, with the pack that holds each rank's section."""

    folder: str
    packs: Sequence[FileInfo]


def folder_of(stack: str, world_size: int) -> str:
    return f"v{pack_format.FORMAT}/{stack}/graphs/{world_size}"


def new_generation(command: Sequence[str]) -> str:
    return f"{_command_digest(command)}-{pack_format.new_name()}"


def node_name(ranks: Iterable[int], counts: set[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0])]
    spans = "_".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{pack_format.new_name()}.r{spans}.g{min(counts) if len(counts) == 1 else 'x'}"


def choose(storage: Storage, stack: str, world_size: int, command: Sequence[str]) -> list[Generation]:
    """The newest few complete generations of this command line or, if it has none, of this script."""
    parent, digest = folder_of(stack, world_size), _command_digest(command)
    names = [each.name for each in storage.list(parent) if re.fullmatch(GENERATION, each.name)]
    names.sort(key=lambda name: name[len(digest) :], reverse=True)
    for prefix in (digest, digest.partition("-")[0]):
        alike = [name for name in names if name.startswith(prefix)][:_MAX_EXAMINED]
        examined = (_complete_generation(storage, f"{parent}/{name}", world_size) for name in alike)
        if found := list(itertools.islice(filter(None, examined), MAX_RESTORED)):
            return found
    return []


def content_entry(name: str, data: bytes) -> tuple[str, bytes]:
    if hashlib.sha256(data).hexdigest() != name:
        raise DamagedEntryError("a graph was damaged while it waited to be archived")
    return name, entry_format.encode(name, {_FILE: data})


def section_entry(rank: int, contents: Mapping[str, str]) -> tuple[str, bytes]:
    return f"rank-{rank}", entry_format.encode(f"rank-{rank}", {_FILE: json.dumps(contents).encode()})


def read_section(storage: Storage, path: str, size: int, rank: int) -> dict[str, bytes]:
    """A rank's files by relative path, all of them checked."""
    pack = Pack(partial(storage.read, path), size, path.rpartition("/")[0])
    files, total = {}, 0
    for relative, name in _contents(pack, rank):
        files[relative] = pack.files(name).get(_FILE, b"")
        if (total := total + len(files[relative])) > MAX_SECTION_BYTES:
            raise DamagedEntryError(f"a rank's graphs are past the limit of {MAX_SECTION_BYTES >> 20} MiB")
    return files


def _contents(pack: Pack, rank: int) -> Iterator[tuple[str, str]]:
    try:
        contents = json.loads(pack.files(f"rank-{rank}")[_FILE]).items()
    except (ValueError, KeyError, AttributeError, RecursionError):
        raise DamagedEntryError(f"the section of rank {rank} cannot be read") from None
    for relative, name in contents:
        if len([entry_format.check_name(part) for part in relative.split("/")]) > _MAX_DEPTH:
            raise DamagedEntryError(f"{relative!r:.80} is more than {_MAX_DEPTH} folders deep")
        yield relative, entry_format.check_name(name)


def _complete_generation(storage: Storage, folder: str, world_size: int) -> Generation | None:
    files = {file.name: file for file in storage.list(folder) if file.is_trusted}
    packs: dict[int, FileInfo] = {}
    counts, all_ended = set(), True
    for name in sorted(files, reverse=True):
        if match := re.fullmatch(NODE_FILE + re.escape(pack_format.SUFFIX), name):
            spans = ([int(end) for end in span.split("-")] for span in match["ranks"].split("_"))
            ranks = {rank for span in spans for rank in range(span[0], min(span[-1] + 1, world_size))}
            if ranks := {rank for rank in ranks if rank not in packs}:
                packs |= dict.fromkeys(ranks, files[name])
                counts.add(match["count"])
                all_ended &= name.removesuffix(pack_format.SUFFIX) + FINAL in files
    if len(packs) == world_size and (all_ended or (len(counts) == 1 and "x" not in counts)):
        return Generation(folder, [packs[rank] for rank in range(world_size)])
    return None


def _command_digest(command: Sequence[str]) -> str:
    """The script's folder is left out, since a job may be checked out in a new place each time."""
    script = command[0].rpartition("/")[2] if command else ""
    return "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:8] for part in (script, [script, *command[1:]]))
