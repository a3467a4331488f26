"""What a rank leaves for the processes that it starts, such as Inductor's and a DataLoader's workers.

What never changes travels in a variable. The store's address is in a file, since workers may start before it is known.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .cache.whole_file import write_whole
from .exchange.session import Pass
from .patches import restore_variable
from .signals import suppress

VARIABLE = "_COMPILE_ONCE_PARENT"


@dataclass(frozen=True)
class Handoff:
    settings: dict[str, Any]
    stack: str
    root: str
    run: str
    since: float
    variables: dict[str, tuple[str, str | None]]  # For each variable that the rank set: its value, and the user's.
    archive: str = ""

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def inherited(cls) -> "Handoff | None":
        with suppress(KeyError, ValueError, TypeError):
            return cls(**json.loads(os.environ[VARIABLE]))
        return None

    @property
    def journal(self) -> Path:
        return Path(self.run, "journal")

    def users_value(self, variable: str) -> str | None:
        return self.variables[variable][1] if variable in self.variables else None

    def disown(self) -> None:
        """Give the user's variables back, in a child that is a rank of its own, as under Lightning's launcher."""
        for name, (ours, theirs) in self.variables.items():
            restore_variable(name, ours=ours, theirs=theirs)
        os.environ.pop(VARIABLE, None)

    def write_pass(self, worker_pass: Pass | None) -> None:
        write_whole(Path(self.run, "pass"), str(worker_pass or "").encode())

    def read_pass(self) -> Pass | None:
        with suppress(OSError, ValueError):
            return Pass.parse(Path(self.run, "pass").read_text())
        return None
