"""A job's timeline in Chrome's trace format."""

import json
from collections.abc import Iterator
from typing import Any

from ..core.reporting.report_file import SavedReport

_VERBS = {"tuned": "ran", "launchers": "linked", "waited": "waited for", "cached": "found"}


def as_json(saved: SavedReport) -> Iterator[str]:
    """Event by event, so that any report that could be read can be traced."""
    yield '{"displayTimeUnit": "ms", "traceEvents": ['
    yield from (", " * bool(index) + json.dumps(event) for index, event in enumerate(_events(saved)))
    yield "]}"


def _events(saved: SavedReport) -> Iterator[dict[str, Any]]:
    """A rank is a process, and each of its threads and workers is a thread."""
    first = min((event.ended_at - event.seconds for each in saved.events.values() for event in each), default=0.0)
    lanes: dict[tuple[int, str], int] = {}
    for rank, events in sorted(saved.events.items()):
        process = {"pid": rank + 1}  # Perfetto takes 0 for the kernel's idle task.
        yield process | {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
        for event in events:
            if (rank, event.lane) not in lanes:
                lanes[rank, event.lane] = tid = saved.report.world_size + 1 + len(lanes)
                yield process | {"tid": tid, "ph": "M", "name": "thread_name", "args": {"name": event.lane}}
            start = round((event.ended_at - event.seconds - first) * 1e6)
            span = {"ph": "X", "dur": int(event.seconds * 1e6)} if event.seconds else {"ph": "i", "s": "t"}
            notes = {
                "entry": event.entry,
                "why": event.why or None,
                "config": event.config or None,
                "from rank": event.peer,
            }
            yield (process | span) | {
                "tid": lanes[rank, event.lane],
                "name": f"{_VERBS.get(event.what, event.what)} {event.label}",
                "cat": event.what,
                "ts": start,
                "args": {name: value for name, value in notes.items() if value is not None},
            }
