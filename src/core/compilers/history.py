"""What this node last built under a name, from which the reason for a later miss is found. It is only a hint."""

import json
import os
from pathlib import Path
from typing import Any

from ..utils.files import digest_of, write_atomic
from ..utils.signals import suppress


def read(cache_root: Path, name: str) -> Any:
    """`None` if there is none."""
    with suppress(OSError, ValueError):
        return json.loads(_path(cache_root, name).read_text())
    return None


def write(cache_root: Path, name: str, value: object) -> None:
    with suppress(OSError):
        (path := _path(cache_root, name)).parent.mkdir(exist_ok=True)
        write_atomic(path, json.dumps(value).encode())


def _path(cache_root: Path, name: str) -> Path:
    return cache_root.parent / ".history" / digest_of(os.fsencode(name))[:32]
