"""What a job did, by rank."""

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

    def __str__(self) -> str:
        when = f"after barrier {self.phase!r}" if self.step is None else f"at {self.phase} step {self.step}"
        return f"{self.name} compiled {when}: {self.cause}"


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

    @property
    def working_s(self) -> float:
        return self.tracing_s + self.lowering_s + self.compiling_s + self.timing_s

    @property
    def rest_s(self) -> float:
        return max(0.0, self.wall_s - self.working_s - self.waiting_s)

    def __str__(self) -> str:
        parts = {name.removesuffix("_s"): getattr(self, name) for name in START_PARTS}
        shown = ", ".join(f"{name} {seconds:.1f}" for name, seconds in parts.items() if seconds >= 0.05)
        return f"{self.phase} took {self.wall_s:.1f} s" + f" ({shown})" * bool(shown)


START_PARTS = ("tracing_s", "lowering_s", "compiling_s", "timing_s", "waiting_s", "rest_s")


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

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Figures":
        late = tuple(LateCompile(**fields) for fields in values.get("late", ()))
        counts = {name: values[name] for name in COUNTS if name in values}
        texts: dict[str, Any] = {name: tuple(map(str, values.get(name, ()))) for name in _TEXTS}
        starts = tuple(Start(**fields) for fields in values.get("starts", ()))
        waited_s, archive_miss = float(values.get("waited_s", 0.0)), str(values.get("archive_miss", ""))
        return cls(**counts, **texts, late=late, starts=starts, waited_s=waited_s, archive_miss=archive_miss)


COUNTS = (
    *("compiled", "received", "cached", "restored", "launchers", "tuned", "damaged", "fallbacks"),
    *("compile_s", "wait_s", "saved_s", "lowered", "graphs_received", "dropped", "graph_hits", "recompiles"),
    *("verified", "differences"),
)
_TEXTS = ("not_shared", "not_archived", "tuned_on_every_rank", "eager", "advice")


@dataclass(frozen=True)
class Report:
    """The figures of every rank that has posted some. Printing it gives a table."""

    ranks: Mapping[int, Figures]
    world_size: int = 1

    @property
    def total(self) -> Figures:
        """Counts are summed. Each phase has the start of the rank that worked most, and `waited_s` is the longest."""
        ranks = list(self.ranks.values())
        fields: dict[str, Any] = {name: sum(getattr(figures, name) for figures in ranks) for name in COUNTS}
        for name in ("late", *_TEXTS):
            fields[name] = tuple(dict.fromkeys(each for figures in ranks for each in getattr(figures, name)))
        starts: dict[str, Start] = {}
        for start in (start for figures in ranks for start in figures.starts):
            starts[start.phase] = max(starts.get(start.phase, start), start, key=lambda each: each.working_s)
        return Figures(
            **fields,
            starts=tuple(starts.values()),
            waited_s=max((figures.waited_s for figures in ranks), default=0.0),
            archive_miss=next(filter(None, (figures.archive_miss for figures in ranks)), ""),
        )

    def metrics(self) -> dict[str, float]:
        """The totals, named for an experiment logger. `start_s` is the wall time of the job's first phase."""
        total = self.total
        values = {name: getattr(total, name) for name in COUNTS} | {"late": len(total.late)}
        values |= {"start_s": total.starts[0].wall_s} if total.starts else {}
        return {f"compile_once/{name}": float(value) for name, value in values.items()}

    def summary(self) -> str:
        total = self.total
        ranks = f"{len(self.ranks)} of " * (len(self.ranks) < self.world_size) + plural(self.world_size, "rank")
        counts = (
            f"{plural(total.compiled, 'kernel')} compiled, {total.received} received, {total.cached} found in cache, "
            f"{total.tuned} tuned, {plural(total.fallbacks, 'fallback')}"
        )
        has_worked = any(start.working_s for start in total.starts) or any(getattr(total, name) for name in COUNTS)
        clauses = {
            counts if has_worked else "nothing was compiled, or loaded from a cache": True,
            f"{plural(total.dropped, 'candidate')} dropped early": total.dropped,
            f"{plural(total.lowered, 'graph')} lowered, {total.graphs_received} received": total.lowered
            or total.graphs_received,
            f"{plural(total.graph_hits, 'graph')} loaded without lowering": total.graph_hits,
            plural(total.recompiles, "recompile"): total.recompiles,
            f"{total.restored} restored from the archive": total.restored,
            f"{total.damaged} damaged and rebuilt": total.damaged,
            f"{total.verified} verified, with no mismatch": total.verified and not total.differences,
            f"{total.verified} verified, with {plural(total.differences, 'difference')}": total.differences,
            f"{len(total.late)} compiled late": total.late,
            **dict.fromkeys(map(str, total.starts[:1]), True),
            f"no rank waited more than {total.waited_s:.1f} s": total.waited_s >= 0.05,
            **dict.fromkeys(self._notes(), True),
            **{f"next, {hint}": True for hint in total.advice[:1]},
        }
        return f"{ranks}: " + "; ".join(text for text, is_shown in clauses.items() if is_shown)

    def __str__(self) -> str:
        total = self.total
        rows: list[tuple[str, ...]] = [("rank", *COUNTS)]
        for label, figures in [*sorted(self.ranks.items()), ("all", total)]:
            cells = (format(getattr(figures, name), ".1f" if name.endswith("_s") else "d") for name in COUNTS)
            rows.append((str(label), *cells))
        columns = ("wall_s", *START_PARTS)
        starts = [(start.phase, *(f"{getattr(start, name):.1f}" for name in columns)) for start in total.starts]
        lines = [*table(rows, str.rjust), *(table([("start of", *columns), *starts], str.rjust) if starts else ())]
        return "\n".join([*lines, *self._notes(), *map(str, total.late), *(f"Next, {hint}" for hint in total.advice)])

    def _notes(self) -> list[str]:
        total = self.total
        notes = [f"graphs were not shared, as {reason}" for reason in total.not_shared]
        notes += [f"a later job traces graphs again, as {reason}" for reason in total.not_archived]
        notes += total.tuned_on_every_rank
        notes += [f"{name} hit Dynamo's recompile limit, and now runs eagerly" for name in total.eager]
        return notes + [f"the archive {total.archive_miss}"] * bool(total.archive_miss and total.compiled)
