"""What a rank leaves for the processes that it starts, such as Inductor's and a DataLoader's workers.

What never changes travels in a variable. The store's address is in a file, since workers may start before it is known.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .patches import restore_variable
from .utils.signals import suppress

VARIABLE = "_COMPILE_ONCE_PARENT"
_STARTED_RANKS = "started-ranks"


class Archives(NamedTuple):
    """The path or URL of the archive for each kind of entry, or "" for none."""

    kernels: str  # And launchers and winners.
    graphs: str
    old_graphs: str  # Those of version 1.
    tilelang: str


@dataclass(frozen=True)
class WorkerEnv:
    """The value of `VARIABLE`."""

    settings: dict[str, Any]
    stack: str  # See `stack_id()`.
    root: str  # The node's kernel cache.
    run: str  # The rank's own folder for this activation.
    since: float  # When the rank activated.
    variables: dict[str, tuple[str, str | None]]  # For each variable that the rank set: its value, and the user's.
    archives: tuple[str, str, str, str] = ("", "", "", "")  # The fields of `Archives`.
    read_only: str = ""  # The folder of a Triton cache that can only be read.
    stock_dir: str = ""  # Where Triton's cache would be without the library.

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def inherited(cls) -> "WorkerEnv | None":
        with suppress(KeyError, ValueError, TypeError):
            return cls(**json.loads(os.environ[VARIABLE]))
        return None

    @property
    def run_dir(self) -> Path:
        return Path(self.run)

    @property
    def journal(self) -> Path:
        return self.run_dir / "journal"

    @property
    def session_file(self) -> Path:
        return self.run_dir / "session"

    def our_value(self, variable: str) -> str:
        return self.variables[variable][0]

    def note_rank(self) -> None:
        """A child calls this as it becomes a rank of its own."""
        with suppress(OSError):
            (self.run_dir / _STARTED_RANKS).touch()

    def has_started_ranks(self) -> bool:
        return os.path.exists(self.run_dir / _STARTED_RANKS)

    def restore_user_variables(self) -> None:
        """For a child that is a rank of its own, as under Lightning's launcher."""
        for name, (ours, theirs) in self.variables.items():
            restore_variable(name, ours=ours, theirs=theirs)
        os.environ.pop(VARIABLE, None)
