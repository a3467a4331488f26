"""A job's report as a file, with the timeline of each rank. It is one JSON object, on two lines.

::

    {"format": 2, "world_size": 8, "job": <JobInfo>, "totals": <JobTotals>, "ranks_bytes": <the second line's>,
    "ranks": {"0": {"figures": <Figures>, "events": [<Event>, ...]}, ...}}

A listing of many jobs reads only the first line. Format 1 has only "format", "world_size" and "ranks".
"""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import CompileOnceError
from ..recorder.stats import Event
from ..report import COMPILER_PARTS, COUNTS, START_PARTS, WALL_TIMES, Figures, JobInfo, Report
from ..utils.files import write_users_file
from ..utils.log import describe
from ..utils.signals import suppress
from .job_totals import MAX_FIGURE, JobTotals

FORMAT = 2
_YEAR_9000 = 2.2e11
_MAX_FIRST_LINE = 1 << 20
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class SavedReport:
    """The content of a report file."""

    report: Report
    events: Mapping[int, Sequence[Event]]

    @property
    def totals(self) -> JobTotals:
        return JobTotals.of(self.report, itertools.chain(*self.events.values()))

    def write(self, path: Path) -> None:
        report = self.report
        ranks = {
            rank: {"figures": asdict(figures), "events": [asdict(event) for event in self.events.get(rank, ())]}
            for rank, figures in report.ranks.items()
        }
        second = json.dumps({"ranks": ranks}).removeprefix("{").encode()
        head = {"format": FORMAT, "world_size": report.world_size, "job": report.job and asdict(report.job)}
        first = json.dumps(head | {"totals": asdict(self.totals), "ranks_bytes": len(second)}).removesuffix("}")
        write_users_file(path, f"{first},\n".encode() + second)

    def followed_by(self, later: "SavedReport") -> "SavedReport":
        ranks = sorted({*self.report.ranks, *later.report.ranks})
        figures = {rank: _summed([each.report.ranks.get(rank, Figures()) for each in (self, later)]) for rank in ranks}
        events = {rank: [*self.events.get(rank, ()), *later.events.get(rank, ())] for rank in ranks}
        world_size = max(self.report.world_size, later.report.world_size)
        return SavedReport(Report(figures, world_size, later.report.job), events)

    @classmethod
    def read(cls, path: Path) -> "SavedReport":
        """Raises `MemoryError` for a file that does not fit, since a job may save one of any size."""
        try:
            with path.open("rb") as file:
                if b"{" not in file.peek():
                    raise ValueError("it is not a JSON object")
                fields = json.load(file)
            return cls._parse(fields)
        except (OSError, *_MALFORMED) as error:
            raise CompileOnceError(
                f"{str(path)!r} cannot be read as a report of format 1 or {FORMAT} ({describe(error)}). "
                "A job saves one if it has report_file set, as in COMPILE_ONCE_REPORT_FILE=report.json."
            ) from None

    @classmethod
    def _parse(cls, fields: Any) -> "SavedReport":
        if fields["format"] not in (1, FORMAT):
            raise ValueError(f"it has format {fields['format']!r:.20}")
        figures = {int(rank): Figures.from_dict(each["figures"]) for rank, each in fields["ranks"].items()}
        events = {int(rank): [Event(**event) for event in each.pop("events")] for rank, each in fields["ranks"].items()}
        numbers = [getattr(each, name) for each in figures.values() for name in (*COUNTS, *WALL_TIMES)]
        for compiler in (compiler for each in figures.values() for compiler in each.compilers):
            numbers += [getattr(compiler, name) for name in COMPILER_PARTS]
        for start in (start for each in figures.values() for start in each.starts):
            numbers += [start.wall_s, *(getattr(start, name) for name in START_PARTS)]
        for event in (event for of_rank in events.values() for event in of_rank):
            numbers += [event.seconds, event.cost_s, event.ended_at, event.peer or 0]
            if not all(
                isinstance(text, str)
                for text in (event.what, event.label, event.entry, event.why, event.lane, event.config)
            ):
                raise ValueError("a name is not text")
        if not all(abs(number) < MAX_FIGURE for number in [*numbers, fields["world_size"]]):
            raise ValueError("a figure is out of range")
        report = Report(figures, int(fields["world_size"]), _job_in(fields))
        str(report)  # Refuses a count that is no whole number.
        return cls(report, events)


def read_totals(path: Path) -> tuple[JobInfo | None, JobTotals]:
    """From the first line, if the file is as it was written. Otherwise it is read whole, or refused."""
    with suppress(OSError, *_MALFORMED), path.open("rb") as file:
        line = file.readline(_MAX_FIRST_LINE)
        if line.endswith(b",\n"):
            head = json.loads(line[:-2] + b"}")
            if head["format"] == FORMAT and len(line) + head["ranks_bytes"] == os.fstat(file.fileno()).st_size:
                return _job_in(head), JobTotals.from_dict(head["totals"])
    saved = SavedReport.read(path)
    return saved.report.job, saved.totals


def _job_in(fields: Any) -> JobInfo | None:
    if not (job := fields.get("job")):
        return None
    if not 0 <= job["started_at"] < _YEAR_9000:
        raise ValueError("its date is out of range")
    versions = {name: str(version) for name, version in job["versions"].items()}
    return JobInfo(str(job["id"]), str(job["script"]), job["started_at"], versions, dict(job["settings"].items()))


def _summed(in_turn: list[Figures]) -> Figures:
    """One rank's figures from activations that followed each other, whose wall times therefore add up too."""
    wall: dict[str, Any] = {name: sum(getattr(each, name) for each in in_turn) for name in WALL_TIMES}
    return replace(Report(dict(enumerate(in_turn))).total, **wall)
