"""Ties the node's copy of a cache that was moved off a network mount to the folder that it stands in for.

::

    <folder on the mount>/compile-once-<uid>/created    empty; its date tells this folder from one made later
    <copy>/.origin                                      {"format": 1, "folder": <path>, "created": <that date>}

Deleting the folder, which is the usual cure for a stale cache, then also ends each node's copy.
"""

import json
import os
import shutil
import uuid
from pathlib import Path

import filelock

from ..utils.files import digest_of, read_if_possible, write_atomic
from ..utils.signals import suppress
from .placement import private_name
from .run_dirs import is_unused

FORMAT = 1
ORIGIN = ".origin"
MAX_IDLE_COPIES = 2  # Of other folders. A cluster may give each job a cache folder of its own.
_LOCK_TIMEOUT_S = 10.0


def creation_date(folder: Path, *, create: bool = True) -> str:
    """Text that changes if the folder is deleted and made again. Empty if the folder cannot be written."""
    marker = folder / private_name() / "created"
    with suppress(OSError):
        if create and not marker.exists():
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o600))
        return str(marker.stat().st_mtime_ns)
    return ""


def copy_of(folder: Path, created: str, first: Path) -> Path:
    """The copy of `folder` on this node: `first`, or a folder beside it if that belongs to another."""
    origin = json.dumps({"format": FORMAT, "folder": str(folder), "created": created}).encode()
    chosen = first.with_name(f"{first.name}-{digest_of(origin)[:16]}")
    with suppress(OSError), filelock.FileLock(first.with_name(f".{first.name}.lock"), timeout=_LOCK_TIMEOUT_S):
        _set_aside_ended(first, folder, origin)
        if not chosen.exists() and read_if_possible(first / ORIGIN) in (None, origin):
            chosen = first
        chosen.mkdir(exist_ok=True)
        write_atomic(chosen / ORIGIN, origin)
    for ended in first.parent.glob(f".{first.name}.ended-*"):
        shutil.rmtree(ended, ignore_errors=True)
    return chosen


def all_copies(first: Path) -> list[Path]:
    return [first, *first.parent.glob(f"{first.name}-{'[0-9a-f]' * 16}")]


def _set_aside_ended(first: Path, folder: Path, origin: bytes) -> None:
    """Those of an earlier folder at the same path, and the oldest of other folders. A live job's copy stays."""
    origins = {copy: read_if_possible(copy / ORIGIN) for copy in all_copies(first)}
    idle = {copy: other for copy, other in origins.items() if other and other != origin and is_unused(copy)}
    others = [copy for copy, other in idle.items() if _folder_in(other) != str(folder)]
    others.sort(key=lambda copy: (copy / ORIGIN).stat().st_mtime, reverse=True)
    for copy in idle.keys() - others[:MAX_IDLE_COPIES]:
        copy.rename(first.with_name(f".{first.name}.ended-{uuid.uuid4().hex}"))


def _folder_in(origin: bytes) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(origin)["folder"])
    return None
