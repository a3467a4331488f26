"""A job's report as a file, with the timeline of each rank.

::

    {"format": 1, "world_size": 8, "ranks": {"0": {"figures": <Figures>, "events": [<Event>, ...]}, ...}}
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import CompileOnceError
from ..recorder.stats import Event
from ..report import COUNTS, START_PARTS, Figures, Report
from ..utils.files import write_users_file
from ..utils.log import describe

FORMAT = 1
_MAX_FIGURE = 1e12


@dataclass(frozen=True)
class SavedReport:
    """The content of a report file."""

    report: Report
    events: Mapping[int, Sequence[Event]]

    def write(self, path: Path) -> None:
        ranks = {
            rank: {"figures": asdict(figures), "events": [asdict(event) for event in self.events.get(rank, ())]}
            for rank, figures in self.report.ranks.items()
        }
        fields = {"format": FORMAT, "world_size": self.report.world_size, "ranks": ranks}
        write_users_file(path, json.dumps(fields).encode())

    def followed_by(self, later: "SavedReport") -> "SavedReport":
        ranks = sorted({*self.report.ranks, *later.report.ranks})
        both = {rank: [each.report.ranks.get(rank, Figures()) for each in (self, later)] for rank in ranks}
        figures = {rank: Report(dict(enumerate(pair))).total for rank, pair in both.items()}
        events = {rank: [*self.events.get(rank, ()), *later.events.get(rank, ())] for rank in ranks}
        return SavedReport(Report(figures, max(self.report.world_size, later.report.world_size)), events)

    @classmethod
    def read(cls, path: Path) -> "SavedReport":
        """Raises `MemoryError` for a file that does not fit, since a job may save one of any size."""
        try:
            with path.open("rb") as file:
                if b"{" not in file.peek():
                    raise ValueError("it is not a JSON object")
                fields = json.load(file)
            return cls._parse(fields)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise CompileOnceError(
                f"{str(path)!r} cannot be read as a report of format {FORMAT} ({describe(error)}). "
                "A job saves one if it has report_file set, as in COMPILE_ONCE_REPORT_FILE=report.json."
            ) from None

    @classmethod
    def _parse(cls, fields: Any) -> "SavedReport":
        if fields["format"] != FORMAT:
            raise ValueError(f"it has format {fields['format']!r:.20}")
        figures = {int(rank): Figures.from_dict(each["figures"]) for rank, each in fields["ranks"].items()}
        events = {int(rank): [Event(**event) for event in each.pop("events")] for rank, each in fields["ranks"].items()}
        numbers = [getattr(each, name) for each in figures.values() for name in COUNTS]
        for start in (start for each in figures.values() for start in each.starts):
            numbers += [start.wall_s, *(getattr(start, name) for name in START_PARTS)]
        for event in (event for of_rank in events.values() for event in of_rank):
            numbers += [event.seconds, event.cost_s, event.ended_at, event.peer or 0]
            if not all(
                isinstance(text, str)
                for text in (event.what, event.label, event.entry, event.why, event.lane, event.config)
            ):
                raise ValueError("a name is not text")
        if not all(abs(number) < _MAX_FIGURE for number in numbers):
            raise ValueError("a figure is out of range")
        str(report := Report(figures, int(fields["world_size"])))  # Refuses a count that is no whole number.
        return cls(report, events)
