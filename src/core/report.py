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

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Figures":
        late = tuple(LateCompile(**fields) for fields in values.get("late", ()))
        counts = {name: values[name] for name in COUNTS if name in values}
        return cls(**counts, late=late, not_shared=tuple(map(str, values.get("not_shared", ()))))


COUNTS = (
    *("compiled", "received", "cached", "restored", "launchers", "tuned", "damaged", "fallbacks"),
    *("compile_s", "wait_s", "saved_s", "lowered", "graphs_received", "dropped"),
)


@dataclass(frozen=True)
class Report:
    """The figures of every rank that has posted some. Printing it gives a table."""

    ranks: Mapping[int, Figures]
    world_size: int = 1

    @property
    def total(self) -> Figures:
        sums = {name: sum(getattr(figures, name) for figures in self.ranks.values()) for name in COUNTS}
        late = dict.fromkeys(event for figures in self.ranks.values() for event in figures.late)
        reasons = dict.fromkeys(reason for figures in self.ranks.values() for reason in figures.not_shared)
        return Figures(**sums, late=tuple(late), not_shared=tuple(reasons))

    def metrics(self) -> dict[str, float]:
        """The totals, named for an experiment logger."""
        total = self.total
        values = {name: getattr(total, name) for name in COUNTS} | {"late": len(total.late)}
        return {f"compile_once/{name}": float(value) for name, value in values.items()}

    def summary(self) -> str:
        total = self.total
        longest_wait_s = max((figures.wait_s for figures in self.ranks.values()), default=0.0)
        ranks = f"{len(self.ranks)} of " * (len(self.ranks) < self.world_size) + plural(self.world_size, "rank")
        return (
            f"{ranks}: {plural(total.compiled, 'kernel')} compiled in {total.compile_s:.1f} s, "
            f"{total.received} received, {total.cached} found in cache, {total.tuned} tuned, "
            f"{plural(total.fallbacks, 'fallback')}; no rank waited more than {longest_wait_s:.1f} s"
            + f"; {plural(total.dropped, 'candidate')} dropped early" * bool(total.dropped)
            + f"; {plural(total.lowered, 'graph')} lowered, {total.graphs_received} received"
            * bool(total.lowered or total.graphs_received)
            + "".join(f"; {line}" for line in self._not_shared())
            + f"; {total.restored} restored from the archive" * bool(total.restored)
            + f"; {total.damaged} damaged and rebuilt" * bool(total.damaged)
            + f"; {len(total.late)} compiled late" * bool(total.late)
        )

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("rank", *COUNTS)]
        for label, figures in [*sorted(self.ranks.items()), ("all", self.total)]:
            cells = (format(getattr(figures, name), ".1f" if name.endswith("_s") else "d") for name in COUNTS)
            rows.append((str(label), *cells))
        return "\n".join([*table(rows, str.rjust), *self._not_shared(), *map(str, self.total.late)])

    def _not_shared(self) -> list[str]:
        return [f"graphs were not shared, as {reason}" for reason in self.total.not_shared]
