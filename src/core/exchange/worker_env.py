"""What a rank leaves for the processes that it starts, such as Inductor's and a DataLoader's workers.

What never changes travels in a variable. The store's address is in a file, since workers may start before it is known.
"""

import atexit
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..patches import restore_variable
from ..settings import DEFAULT_WAIT_S, Settings
from ..utils.files import write_atomic
from ..utils.signals import suppress
from .claims import Claims
from .session import SessionInfo

VARIABLE = "_COMPILE_ONCE_PARENT"
_STARTED_RANKS = "started-ranks"


class Archives(NamedTuple):
    """The path or URL of the archive for each kind of entry, or "" for none."""

    kernels: str  # And launchers and winners.
    graphs: str
    old_graphs: str  # Those of version 1.


@dataclass(frozen=True)
class WorkerEnv:
    """The value of `VARIABLE`. It is stored as JSON, so the names of the fields must not change."""

    settings: dict[str, Any]
    stack: str  # See `stack_id()`.
    root: str  # The node's kernel cache.
    run: str  # The rank's own folder for this activation.
    since: float  # When the rank activated.
    variables: dict[str, tuple[str, str | None]]  # For each variable that the rank set: its value, and the user's.
    archives: tuple[str, str, str] = ("", "", "")  # The fields of `Archives`.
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

    def write_session(self, session_info: SessionInfo | None) -> None:
        write_atomic(self.run_dir / "pass", str(session_info or "").encode())

    def read_session(self) -> SessionInfo | None:
        with suppress(OSError, ValueError):
            return SessionInfo.parse((self.run_dir / "pass").read_text())
        return None


class WorkerMembership:
    """A worker's counterpart of its rank's `Membership`. It follows the session that the rank has written."""

    def __init__(self, worker_env: WorkerEnv) -> None:
        self._env, self._settings = worker_env, Settings(**worker_env.settings)
        self._claims: Claims | None = None
        self._joined: object = None

    @property
    def rank(self) -> int:
        return info.rank_info.rank if (info := self._env.read_session()) else 0

    def claims(self) -> Claims | None:
        if not (info := self._env.read_session()):
            return None
        if not (claims := self._claims) or self._joined != (info.rank_info, info.node):  # The rank has a new store.
            if claims:
                claims.client.close()
            env, settings = self._env, self._settings
            claims = info.connect(env.stack, settings.leader_grace_s, settings.store_bytes, env.run_dir)
            self._claims, self._joined = claims, (info.rank_info, info.node)
            atexit.register(claims.client.close)
        return None if claims.client.lost else claims

    def wait_timeout_s(self) -> float:
        info = self._env.read_session()
        return info.wait_timeout_s if info else self._settings.wait_timeout_s or DEFAULT_WAIT_S

    def compile_threads(self) -> int:
        return 1
