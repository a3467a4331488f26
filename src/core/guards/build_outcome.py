"""How an extension's build ended, written to its folder for the processes that waited. The lock does not tell them.

If the file cannot be read or written, a waiter runs the build itself.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..utils.files import write_atomic
from ..utils.signals import suppress

NAME = ".compile-once-outcome"


@dataclass(frozen=True)
class Outcome:
    """The result of one build. `error` is `None` if it succeeded."""

    request: str
    error: str | None
    builder: str = field(default_factory=lambda: f"process {os.getpid()} on {os.uname().nodename}")
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells two builds of one request apart.

    def write(self, folder: Path) -> None:
        with suppress(OSError):
            write_atomic(folder / NAME, json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, folder: Path) -> "Outcome | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((folder / NAME).read_bytes()))
        return None


def request_of(arguments: Mapping[str, Any], last_version: int | None) -> str:
    """Equal for calls of `_jit_compile` that build the same library."""
    digest = hashlib.sha256(repr(({**arguments, "verbose": None}, last_version)).encode())
    for source in arguments["sources"]:
        with suppress(OSError):  # torch raises this itself.
            digest.update(Path(source).read_bytes())
    return digest.hexdigest()
