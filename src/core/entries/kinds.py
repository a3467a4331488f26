"""The table of the kinds of entry. A new compiler adds a row."""

from dataclasses import dataclass
from enum import Enum

JOB_ONLY = "agreed-"  # In the store, the prefix of an entry that holds only for one attempt of one job.
GRAPH = "graph-"
_TILELANG = "tilelang-"


class Home(Enum):
    """Which folder of the node, and which archive, keep an entry."""

    KERNELS = "kernels"  # The node cache, in Triton's folder.
    TILELANG = "tilelang"  # The node cache too, but the default archive is in TileLang's folder.
    GRAPHS = "graphs"  # Inductor's folder.
    NONE = "none"  # It only passes through the store.

    @classmethod
    def of(cls, name: str) -> "Home":
        """For a name in the store, which is all that a peer's request and the archive's writer have."""
        homes = {JOB_ONLY: cls.NONE, GRAPH: cls.GRAPHS, _TILELANG: cls.TILELANG}
        return homes.get(name[: name.find("-") + 1], cls.KERNELS)


@dataclass(frozen=True)
class _Row:
    """What the shared cache does with one kind."""

    counter: str  # The report's figure that counts its builds.
    clock: str  # The figure to which their seconds are added.
    home: Home
    is_decision: bool = False  # Two builds may differ, so the job's first publication replaces a node's own copy.
    compiler: str = ""  # For a kernel. Only these count as `cached`, `received` or `restored`.
    prefix: str = ""  # Of its entries' names. Triton's have none.

    def counters(self, figure: str) -> list[str]:
        """A kernel counts for the rank, and for its compiler."""
        return [figure, f"{self.compiler}/{figure}"] if self.compiler else [figure]


class EntryKind(Enum):
    """What an entry holds."""

    KERNEL = _Row("compiled", "compile_s", Home.KERNELS, compiler="Triton")
    TILELANG = _Row("compiled", "compile_s", Home.TILELANG, compiler="TileLang", prefix=_TILELANG)
    CUTE = _Row("compiled", "compile_s", Home.KERNELS, compiler="CuTe DSL", prefix="cute-")
    CPP = _Row("compiled", "compile_s", Home.KERNELS, compiler="C++", prefix="cpp-")
    LAUNCHER = _Row("launchers", "compile_s", Home.KERNELS)
    GRAPH = _Row("lowered", "lower_s", Home.GRAPHS)
    WINNER = _Row("tuned", "tune_s", Home.KERNELS, is_decision=True)
    AGREEMENT = _Row("tuned", "tune_s", Home.NONE, is_decision=True)


def compiler_of(name: str) -> str | None:
    """For the kernel of any compiler but Triton."""
    rows = (kind.value for kind in EntryKind)
    return next((row.compiler for row in rows if row.prefix and name.startswith(row.prefix)), None)


@dataclass(frozen=True)
class EntryKey:
    """Identifies an entry: `name` in caches and in the store, and `label` in messages."""

    name: str
    label: str
    kind: EntryKind

    @property
    def row(self) -> _Row:
        return self.kind.value
