"""The record that says under which name a file in Inductor's folder was made. It also travels with the file.

::

    <Inductor's folder>/compile-once-<uid>/names-v1/<digest of the file's relative path>

holds `{"format": 1, ...}` with the fields of `GraphRecord`. It is written before its file.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..utils.files import read_if_possible, write_atomic
from ..utils.signals import suppress
from .checksums import checksum_file_name

FORMAT = 1
FOLDER = "names-v1"


@dataclass(frozen=True)
class GraphRecord:
    """What is known of a graph of Inductor's, or an entry of AOTAutograd's, beyond torch's key."""

    name: str  # A rank for which this differs must not use the file.
    entry: str | None = None  # The name and a number, under which it is passed on. `None` if it stays on the node.
    sizes: str = ""  # The dynamic sizes for which it was made. The name has them only roughly.
    graphs: Sequence[str] = ()  # For an entry of AOTAutograd's, the entries of its graphs.
    cost_s: float = 0.0
    sha256: str = ""
    gpu: int | None = None  # The device index that its graphs have, if they can be moved to another.

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT} | asdict(self)).encode()

    def write(self, private_dir: Path, relative: str) -> None:
        (private_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        write_atomic(private_dir / FOLDER / checksum_file_name(relative), self.to_bytes())


def parse(data: bytes | None) -> GraphRecord | None:
    """`None` for anything but a record of this format."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        fields = json.loads(data or b"")
        if fields["format"] == FORMAT:
            return GraphRecord(
                name=str(fields["name"]),
                entry=None if fields["entry"] is None else str(fields["entry"]),
                sizes=str(fields["sizes"]),
                graphs=tuple(map(str, fields["graphs"])),
                cost_s=float(fields["cost_s"]),
                sha256=str(fields["sha256"]),
                gpu=None if fields.get("gpu") is None else int(fields["gpu"]),
            )
    return None


def read(private_dir: Path, relative: str) -> GraphRecord | None:
    return parse(read_if_possible(private_dir / FOLDER / checksum_file_name(relative)))
