"""`compile-once cache`: shows, checks and shrinks this node's caches and an archive."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..core import settings as settings_module
from ..core.archive.storage import is_url, open_storage
from ..core.archive.survey import StackContents
from ..core.compilers.locations import archive_addresses
from ..core.errors import CompileOnceError
from ..core.utils.parsing import OFF
from ..core.utils.text import table
from ..core.utils.urls import describe_failure, without_password
from . import _caches, _common, _import
from ._caches import ArchiveView, CacheView, StoredItem

_KEPT = "What a live job uses stays, and so does a pack that any job has used in the last 15 minutes."


def register(commands: _common.Commands) -> None:
    summary = "show, check or shrink this node's caches and the archive"
    details = "With neither --cache-dir nor --archive, this acts on all that a job started here would use."
    parser = commands.add_parser("cache", help=summary, description=details)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    stats = _common.command(actions, "stats", _stats, "show where they are, how large, and what they hold")
    verify = _common.command(actions, "verify", _verify, "check every checksum", "Exit 1 means that some are damaged.")
    prune = _common.command(actions, "prune", _prune, "remove the least recently used, down to the limits", _KEPT)
    clear = _common.command(actions, "clear", _clear, "remove all that compile-once has stored", _KEPT)
    _import.register(actions)
    for each in (stats, verify, prune, clear):
        each.add_argument("--cache-dir", metavar="FOLDER", help="act on the node caches that this cache_dir has")
        each.add_argument("--archive", metavar="FOLDER_OR_URL", help="act on this archive")
    verify.add_argument("--remove", action="store_true", help="remove what is damaged")
    prune.add_argument("--limit-gb", metavar="GB", help="for each, instead of cache_limit_gb and archive_limit_gb")
    for each in (verify, prune, clear):
        each.add_argument("--dry-run", action="store_true", help="list what would be removed, and remove nothing")


def _stats(arguments: argparse.Namespace) -> int:
    def row(view: CacheView) -> dict[str, Any]:
        items = view.items()
        figures = {"items": len(items), "in_use": sum(item.in_use for item in items), "bytes": _size(items)}
        return figures | {"limit_bytes": view.limit_bytes, "stacks": list(map(_stack_row, view.stacks(items)))}

    rows = _row_per_cache(arguments, row)
    cells = [(r["kind"], r["items"], r["in_use"], _mb(r["bytes"]), _mb(r["limit_bytes"]), r["place"]) for r in rows]
    lines = table([("kind", "items", "in use", "size", "limit", "place"), *cells])
    stacks = [
        (row["kind"], each["stack"], ", ".join(each["triton"]) or "?", each["winners"], _kernels(each))
        for row in rows
        for each in row["stacks"]
    ]
    if stacks:
        lines += ["", *table([("kind", "stack", "Triton", "winners", "kernels"), *stacks])]
    return _print_rows(arguments, rows, lines)


def _stack_row(contents: StackContents) -> dict[str, Any]:
    entries = {gpu: sum(n for facts, n in contents.facts.items() if facts.gpu == gpu) for gpu in contents.gpus()}
    return {
        "stack": contents.stack,
        "triton": contents.triton_versions(),
        "winners": contents.winners,
        "entries": entries,
        "compilers": dict(sorted((+Counter(Triton=sum(entries.values())) + contents.other_kernels).items())),
    }


def _kernels(stack: dict[str, Any]) -> str:
    """Triton's by GPU, and the others by compiler."""
    others = (f"{count} of {name}" for name, count in stack["compilers"].items() if name != "Triton")
    return ", ".join([*(f"{count} for {gpu}" for gpu, count in stack["entries"].items()), *others])


def _verify(arguments: argparse.Namespace) -> int:
    def row(view: CacheView) -> dict[str, Any]:
        causes = {item: view.find_damage(item) for item in view.items()}
        damaged = [item for item, cause in causes.items() if cause]
        chosen = [item for item in damaged if arguments.remove and not item.in_use]
        removed = chosen if arguments.dry_run else view.remove(chosen)
        found = [{"path": item.path, "cause": causes[item], "removed": item in removed} for item in damaged]
        return {"checked": len(causes), "damaged": found, "dry_run": arguments.dry_run}

    rows, lines = _row_per_cache(arguments, row), []
    gone = " (would be removed)" if arguments.dry_run else " (removed)"
    for each in rows:
        lines.append(f"{each['kind']} {each['place']}: {each['checked']} checked, {len(each['damaged'])} damaged")
        lines += [f"  {item['path']}: {item['cause']}{gone * item['removed']}" for item in each["damaged"]]
    damage_remains = any(arguments.dry_run or not item["removed"] for each in rows for item in each["damaged"])
    if damage_remains:
        lines.append("Jobs skip what is damaged and build it again. --remove deletes it, unless it is in use.")
    _print_rows(arguments, rows, lines)
    return _common.CHECK_FAILED if damage_remains else _common.OK


def _clear(arguments: argparse.Namespace) -> int:
    return _prune(arguments, everything=True)


def _prune(arguments: argparse.Namespace, *, everything: bool = False) -> int:
    def row(view: CacheView) -> dict[str, Any]:
        items, limit_bytes = view.items(), 0 if everything else view.limit_bytes
        removed = view.prune(limit_bytes, dry_run=arguments.dry_run)
        left = {"left_bytes": _size(items) - _size(removed), "in_use": sum(item.in_use for item in items)}
        paths = [item.path for item in removed]
        return {"removed": paths, "bytes": _size(removed), "dry_run": arguments.dry_run} | left

    rows, lines = _row_per_cache(arguments, row), []
    for each in rows:
        lines.append(
            f"{each['kind']} {each['place']}: {'would remove' if arguments.dry_run else 'removed'} "
            f"{len(each['removed'])} ({_mb(each['bytes'])}), leaving {_mb(each['left_bytes'])}; {each['in_use']} in use"
        )
        lines += [f"  {path}" for path in each["removed"] if arguments.dry_run]
    return _print_rows(arguments, rows, lines)


def _print_rows(arguments: argparse.Namespace, rows: list[dict[str, Any]], lines: list[str]) -> int:
    _common.emit(arguments, {"caches": rows}, lines if rows else ["compile-once has stored nothing here yet."])
    return _common.OK


def _row_per_cache(arguments: argparse.Namespace, row: Callable[[CacheView], dict[str, Any]]) -> list[dict[str, Any]]:
    limit = getattr(arguments, "limit_gb", None)
    keywords = {"cache_dir": arguments.cache_dir, "archive": arguments.archive}
    settings = settings_module.resolve_strictly(keywords | {"cache_limit_gb": limit, "archive_limit_gb": limit})
    for name, given in keywords.items():
        place = getattr(settings, name)
        if given and not (place and (is_url(place) or place == OFF or os.path.isdir(place))):
            shown = without_password(place or given)
            raise CompileOnceError(f"{shown!r} is not a folder: give the one that your jobs have as {name}")
    views: list[CacheView] = []
    if arguments.cache_dir or not arguments.archive:
        views += _caches.node_views(settings, elsewhere=not arguments.cache_dir)
    rows = [{"kind": view.kind, "place": view.place} | row(view) for view in views]
    for location in archive_addresses(settings) if arguments.archive or not arguments.cache_dir else ():
        name = without_password(location)
        try:
            storage = open_storage(location, trust_others=True)  # Packs are only checked here, never loaded.
            if (missing := storage.missing()) == "bucket":
                raise FileNotFoundError("there is no such bucket")
            if missing:
                print(f"compile-once: the archive {name} does not exist yet", file=sys.stderr)
            view = ArchiveView(storage, name, int(settings.archive_limit_gb * 1e9))
            rows.append({"kind": view.kind, "place": view.place} | row(view))
        except Exception as error:  # Each fsspec client has errors of its own.
            cause = describe_failure(error, location)
            message = f"the archive {name} cannot be reached ({cause}): check its address and your keys"
            raise CompileOnceError(message) from None
    return rows


def _size(items: list[StoredItem]) -> int:
    return sum(item.size for item in items)


def _mb(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
