"""The table of the kinds of entry. A new compiler adds a row."""

from dataclasses import dataclass
from enum import Enum

JOB_ONLY = "agreed-"  # In the store, the prefix of an entry that holds only for one attempt of one job.
GRAPH = "graph-"


class Home(Enum):
    """Which folder of the node, and which archive, keep an entry."""

    KERNELS = "kernels"  # The node cache, in Triton's folder.
    GRAPHS = "graphs"  # Inductor's folder.
    NONE = "none"  # It only passes through the store.

    @classmethod
    def of(cls, name: str) -> "Home":
        """For a name in the store, which is all that a peer's request and the archive's writer have."""
        return {JOB_ONLY: cls.NONE, GRAPH: cls.GRAPHS}.get(name[: name.find("-") + 1], cls.KERNELS)


@dataclass(frozen=True)
class _Row:
    """What the shared cache does with one kind."""

    counter: str  # The report's figure that counts its builds.
    clock: str  # The figure to which their seconds are added.
    home: Home
    is_decision: bool = False  # Two builds may differ, so the job's first publication replaces a node's own copy.
    counts_hits: bool = False  # As `cached`, `received` or `restored`.


class EntryKind(Enum):
    """What an entry holds."""

    KERNEL = _Row("compiled", "compile_s", Home.KERNELS, counts_hits=True)
    LAUNCHER = _Row("launchers", "compile_s", Home.KERNELS)
    GRAPH = _Row("lowered", "lower_s", Home.GRAPHS)
    WINNER = _Row("tuned", "tune_s", Home.KERNELS, is_decision=True)
    AGREEMENT = _Row("tuned", "tune_s", Home.NONE, is_decision=True)


@dataclass(frozen=True)
class EntryKey:
    """Identifies an entry: `name` in caches and in the store, and `label` in messages."""

    name: str
    label: str
    kind: EntryKind

    @property
    def row(self) -> _Row:
        return self.kind.value
