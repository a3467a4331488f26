"""The few figures by which jobs are compared."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..recorder.stats import BUILDS, Event
from ..report import Report

MAX_FIGURE = 1e12
_MAX_NAMES = 100


@dataclass(frozen=True)
class JobTotals:
    """Seconds are summed over the ranks, each of which is taken to hold one GPU."""

    ranks: int
    start_s: float
    lost_s: float
    saved_s: float
    kernels_built: int
    kernels_found: int
    graphs_built: int
    graphs_found: int
    builds: Mapping[str, tuple[int, float]]  # For the names that took longest: how often, and the seconds.

    @classmethod
    def of(cls, report: Report, events: Iterable[Event]) -> "JobTotals":
        total, ranks = report.total, list(report.ranks.values())
        working = [max(each.working_s, sum(start.working_s for start in each.starts)) for each in ranks]
        # Ranks train in step, so all lose what the slowest loses. A wait that no rank's work explains is not ours.
        slowest_s = max((seconds + each.waited_s for seconds, each in zip(working, ranks, strict=True)), default=0.0)
        builds: dict[str, tuple[int, float]] = {}
        for event in events:
            if event.what in BUILDS:
                count, seconds = builds.get(event.label, (0, 0.0))
                builds[event.label] = count + 1, seconds + event.seconds
        return cls(
            ranks=report.world_size,
            start_s=total.starts[0].wall_s if total.starts else 0.0,
            lost_s=min(slowest_s, sum(working)) * report.world_size,
            saved_s=sum(max(0.0, each.saved_s - each.waited_s) for each in ranks),
            kernels_built=total.compiled,
            kernels_found=total.received + total.cached + total.restored,
            graphs_built=total.lowered,
            graphs_found=total.graph_hits,
            builds=dict(sorted(builds.items(), key=lambda item: -item[1][1])[:_MAX_NAMES]),
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "JobTotals":
        builds = {name: (int(count), float(seconds)) for name, (count, seconds) in values["builds"].items()}
        numbers = {field.name: values[field.name] for field in fields(cls) if field.name != "builds"}
        if not all(abs(number) < MAX_FIGURE for number in [*numbers.values(), *map(sum, builds.values())]):
            raise ValueError("a figure is out of range")
        return cls(**numbers, builds=builds)
