"""What a job did, by rank."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .utils.text import plural, table


@dataclass(frozen=True)
class LateCompile:
    """A kernel or graph that was first needed after the first step of a phase."""

    name: str
    phase: str
    step: int | None
    cause: str
    place: str = ""  # For a graph: the file and line of the user's code.

    def __str__(self) -> str:
        when = f"after barrier {self.phase!r}" if self.step is None else f"at {self.phase} step {self.step}"
        return f"{self.name}{f' ({self.place})' * bool(self.place)} compiled {when}: {self.cause}"


@dataclass(frozen=True)
class Start:
    """The wall seconds until a phase's first step ended, and what the training thread spent them on."""

    phase: str
    wall_s: float
    tracing_s: float = 0.0
    lowering_s: float = 0.0
    compiling_s: float = 0.0
    timing_s: float = 0.0
    waiting_s: float = 0.0
    until: str = "step"  # Or "barrier", which may hold many steps; or "work", the compilers' last, if none was named.

    @property
    def working_s(self) -> float:
        return self.tracing_s + self.lowering_s + self.compiling_s + self.timing_s

    @property
    def rest_s(self) -> float:
        return max(0.0, self.wall_s - self.working_s - self.waiting_s)

    def __str__(self) -> str:
        parts = {name.removesuffix("_s"): getattr(self, name) for name in START_PARTS}
        shown = ", ".join(f"{name} {seconds:.1f}" for name, seconds in parts.items() if seconds >= 0.05)
        ends = {"step": f"first {self.phase} step", "barrier": f"barrier {self.phase!r}"}
        return f"{ends.get(self.until, 'compiling')} done after {self.wall_s:.1f} s" + f" ({shown})" * bool(shown)


START_PARTS = ("tracing_s", "lowering_s", "compiling_s", "timing_s", "waiting_s", "rest_s")


@dataclass(frozen=True)
class CompilerFigures:
    """One compiler's part of the figures of the same names."""

    name: str
    compiled: int = 0
    received: int = 0
    cached: int = 0
    restored: int = 0
    compile_s: float = 0.0

    @classmethod
    def in_counters(cls, counters: Mapping[str, Any]) -> tuple["CompilerFigures", ...]:
        """From those named `<compiler>/<figure>`."""
        names = sorted({counter.partition("/")[0] for counter in counters if "/" in counter})
        return tuple(cls(name, *(counters.get(f"{name}/{part}", 0) for part in COMPILER_PARTS)) for name in names)


COMPILER_PARTS = ("compiled", "received", "cached", "restored", "compile_s")


@dataclass(frozen=True)
class Figures:
    """The work of one rank and its worker processes, or the sum over ranks."""

    compiled: int = 0
    received: int = 0
    cached: int = 0
    launchers: int = 0
    tuned: int = 0
    damaged: int = 0
    fallbacks: int = 0
    compile_s: float = 0.0
    wait_s: float = 0.0
    late: tuple[LateCompile, ...] = ()
    restored: int = 0
    saved_s: float = 0.0
    lowered: int = 0
    graphs_received: int = 0
    not_shared: tuple[str, ...] = ()  # Each reason for which graphs were not shared.
    dropped: int = 0  # Autotune candidates that were not compiled to the end.
    starts: tuple[Start, ...] = ()
    waited_s: float = 0.0  # By the training thread. `wait_s` adds up all threads and workers.
    graph_hits: int = 0
    recompiles: int = 0
    eager: tuple[str, ...] = ()  # The functions that have hit Dynamo's recompile limit.
    archive_miss: str = ""  # Why the archive would lack this job's kernels, by what it held at the start.
    advice: tuple[str, ...] = ()
    not_archived: tuple[str, ...] = ()  # Each reason for which AOTAutograd's entries stayed on their node.
    verified: int = 0
    differences: int = 0
    tuned_on_every_rank: tuple[str, ...] = ()  # Each tuner that is not plain, and why.
    graphs_restored: int = 0
    graph_misses: tuple[str, ...] = ()  # Each graph that was lowered, and why no cache had it.
    # The training thread's wall seconds in the whole job. The last also has its compiling and timing.
    tracing_s: float = 0.0
    lowering_s: float = 0.0
    working_s: float = 0.0
    compilers: tuple[CompilerFigures, ...] = ()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Figures":
        late = tuple(LateCompile(**fields) for fields in values.get("late", ()))
        counts = {name: values[name] for name in COUNTS if name in values}
        texts: dict[str, Any] = {name: tuple(map(str, values.get(name, ()))) for name in _TEXTS}
        starts = tuple(Start(**fields) for fields in values.get("starts", ()))
        wall: dict[str, Any] = {name: float(values.get(name, 0.0)) for name in WALL_TIMES}
        compilers = tuple(CompilerFigures(**fields) for fields in values.get("compilers", ()))
        archive_miss = str(values.get("archive_miss", ""))
        return cls(**counts, **texts, **wall, late=late, starts=starts, archive_miss=archive_miss, compilers=compilers)


COUNTS = (
    *("compiled", "received", "cached", "restored", "launchers", "tuned", "damaged", "fallbacks"),
    *("compile_s", "wait_s", "saved_s", "lowered", "graphs_received", "dropped", "graph_hits", "recompiles"),
    *("verified", "differences", "graphs_restored"),
)
WALL_TIMES = ("tracing_s", "lowering_s", "working_s", "waited_s")
_NOTHING = "nothing was compiled, or loaded from a cache"
_TEXTS = ("not_shared", "not_archived", "tuned_on_every_rank", "eager", "advice", "graph_misses")


@dataclass(frozen=True)
class JobInfo:
    """Which job a report is of, and what it ran with. No setting shows a URL's credentials."""

    id: str  # The scheduler's, or else the host's name and the id of rank 0's process.
    script: str
    started_at: float  # In seconds since 1970.
    versions: Mapping[str, str]
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Report:
    """The figures of every rank that has posted some. Printing it gives a table."""

    ranks: Mapping[int, Figures]
    world_size: int = 1
    job: JobInfo | None = None  # Only on rank 0.

    @property
    def total(self) -> Figures:
        """Counts are summed. Each phase has the start of the rank that worked most, and wall times are the longest."""
        ranks = list(self.ranks.values())
        fields: dict[str, Any] = {name: sum(getattr(figures, name) for figures in ranks) for name in COUNTS}
        for name in ("late", *_TEXTS):
            fields[name] = tuple(dict.fromkeys(each for figures in ranks for each in getattr(figures, name)))
        fields |= {name: max((getattr(figures, name) for figures in ranks), default=0.0) for name in WALL_TIMES}
        starts: dict[str, Start] = {}
        for start in (start for figures in ranks for start in figures.starts):
            starts[start.phase] = max(starts.get(start.phase, start), start, key=lambda each: each.working_s)
        counters: Counter[str] = Counter()
        for compiler in (compiler for figures in ranks for compiler in figures.compilers):
            counters.update({f"{compiler.name}/{part}": getattr(compiler, part) for part in COMPILER_PARTS})
        return Figures(
            **fields,
            compilers=CompilerFigures.in_counters(counters),
            starts=tuple(starts.values()),
            archive_miss=next(filter(None, (figures.archive_miss for figures in ranks)), ""),
        )

    def metrics(self) -> dict[str, float]:
        """The totals, named for an experiment logger. `start_s` is the wall time of the job's first phase."""
        total = self.total
        values = {name: getattr(total, name) for name in (*COUNTS, "tracing_s", "lowering_s")}
        values |= {"late": len(total.late), "eager": len(total.eager)}
        values |= {"start_s": total.starts[0].wall_s} if total.starts else {}
        return {f"compile_once/{name}": float(value) for name, value in values.items()}

    def summary(self) -> str:
        """At most two lines. The first counts each kernel and graph once for each rank that built or used it."""
        total = self.total
        ranks = f"{len(self.ranks)} of " * (len(self.ranks) < self.world_size) + plural(self.world_size, "rank")
        has_worked = any(start.working_s for start in total.starts) or any(getattr(total, name) for name in COUNTS)
        counts = [_kernel_counts(total), _graph_counts(total)] if has_worked else [_NOTHING]
        events = {
            f"{plural(total.dropped, 'candidate')} dropped early": total.dropped,
            f"{total.damaged} damaged and rebuilt": total.damaged,
            f"{total.verified} verified, with no mismatch": total.verified and not total.differences,
            f"{total.verified} verified, with {plural(total.differences, 'difference')}": total.differences,
            plural(total.recompiles, "recompile"): total.recompiles,
            f"{len(total.late)} compiled late": total.late,
        }
        rest = [*map(str, total.starts[:1]), *(text for text, is_shown in events.items() if is_shown)]
        return f"{ranks}: {'; '.join(filter(None, counts))}\n{'; '.join(rest)}".rstrip()

    def __str__(self) -> str:
        tables = self.rank_rows(), self.compiler_rows(), self.start_rows()
        lines = [line for rows in tables if rows[1:] for line in table(rows, str.rjust)]
        return "\n".join(lines + self.notes())

    def rank_rows(self) -> list[tuple[str, ...]]:
        """The names of the counts, a row for each rank, and their sums."""
        rows: list[tuple[str, ...]] = [("rank", *COUNTS)]
        for label, figures in [*sorted(self.ranks.items()), ("all", self.total)]:
            rows.append((str(label), *_cells(figures, COUNTS)))
        return rows

    def compiler_rows(self) -> list[tuple[str, ...]]:
        """The names of the parts, and a row for each compiler, unless Triton is the only one."""
        compilers = self.total.compilers if _has_other_compilers(self.total) else ()
        return [("compiler", *COMPILER_PARTS), *((each.name, *_cells(each, COMPILER_PARTS)) for each in compilers)]

    def start_rows(self) -> list[tuple[str, ...]]:
        """The names of the parts, and a row for each phase."""
        columns = ("wall_s", *START_PARTS)
        rows = [(start.phase, *(f"{getattr(start, name):.1f}" for name in columns)) for start in self.total.starts]
        return [("start of", *columns), *rows]

    def notes(self) -> list[str]:
        total = self.total
        notes = [*findings_of(total), *total.graph_misses, *map(str, total.late)]
        notes += [f"Next, {hint}" for hint in total.advice]
        if self.job:
            versions = ", ".join(f"{name} {version}" for name, version in self.job.versions.items())
            notes.append(f"Job {self.job.id}: {versions}")
        return notes


def findings_of(total: Figures) -> list[str]:
    """What the library could not share, or Dynamo not compile."""
    notes = [f"graphs were not shared, as {reason}" for reason in total.not_shared]
    notes += [f"a later job traces graphs again, as {reason}" for reason in total.not_archived]
    notes += total.tuned_on_every_rank
    notes += [f"{name} hit Dynamo's recompile limit, and now runs eagerly" for name in total.eager]
    return notes + [f"the archive {total.archive_miss}"] * bool(total.archive_miss and total.compiled)


def _cells(figures: object, names: tuple[str, ...]) -> list[str]:
    return [format(getattr(figures, name), ".1f" if name.endswith("_s") else "d") for name in names]


def _has_other_compilers(total: Figures) -> bool:
    return any(each.name != "Triton" for each in total.compilers)


def _kernel_counts(total: Figures) -> str:
    by_compiler = ", ".join(f"{each.compiled} {each.name}" for each in total.compilers if each.compiled)
    by_compiler = f" ({by_compiler})" * bool(by_compiler and _has_other_compilers(total))
    counts = [f"{plural(total.compiled, 'kernel')} compiled{by_compiler}", f"{total.received} received"]
    counts += _found(total.cached, total.restored)
    return ", ".join([*counts, f"{total.tuned} tuned", plural(total.fallbacks, "fallback")])


def _graph_counts(total: Figures) -> str:
    if not (total.lowered or total.graph_hits):
        return ""
    cached = max(0, total.graph_hits - total.graphs_received - total.graphs_restored)
    counts = [f"{plural(total.lowered, 'graph')} lowered", f"{total.graphs_received} received"]
    return ", ".join(counts + _found(cached, total.graphs_restored))


def _found(cached: int, restored: int) -> list[str]:
    return [f"{count} {how}" for how, count in {"cached": cached, "restored": restored}.items() if count]
