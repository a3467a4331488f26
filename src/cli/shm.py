"""`compile-once shm`: the shared-memory segments of mosaicml-streaming on this node."""

import argparse
from dataclasses import asdict

from ..core.errors import CompileOnceError
from ..core.guards import shm
from ..core.guards.shm import Dataset, Use
from ..core.utils.text import format_size, plural, table
from ._common import OK, Commands, command, emit


def register(commands: Commands) -> None:
    summary = "list or remove the shared memory that mosaicml-streaming leaves behind"
    parser = commands.add_parser("shm", help=summary, description=f"{summary.capitalize()}.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    command(actions, "list", _list, "list each dataset's segments, and whether a process uses them")
    details = "Segments that any process has open or mapped stay, in any container, and so do other users'."
    clean = command(actions, "clean", _clean, "remove the segments that are proven unused", details)
    clean.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def _list(arguments: argparse.Namespace) -> int:
    datasets = _list_datasets()
    rows = [(f"{each.prefix:06}", len(each.paths), format_size(each.bytes), each.use.value) for each in datasets]
    lines = table([("prefix", "segments", "size", "state"), *rows])
    emit(arguments, {"datasets": list(map(asdict, datasets))}, lines if rows else ["no streaming segments"])
    return OK


def _clean(arguments: argparse.Namespace) -> int:
    datasets = _list_datasets()
    if arguments.dry_run:
        paths = [path for each in datasets if each.use is Use.UNUSED for path in each.paths]
    else:
        with shm.lock():
            paths = shm.remove_unused()
    kept = sum(path not in paths for each in datasets for path in each.paths)
    summary = f"{'would remove' if arguments.dry_run else 'removed'} {plural(len(paths), 'segment')}; {kept} kept"
    data = {"dry_run": arguments.dry_run, "removed": sorted(paths), "kept": kept}
    emit(arguments, data, [*map(str, sorted(paths)), summary])
    return OK


def _list_datasets() -> list[Dataset]:
    try:
        return shm.list_datasets()
    except OSError as error:
        raise CompileOnceError(f"{shm.SHM} cannot be read ({error.strerror}): mount a tmpfs there") from None
