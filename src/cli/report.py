"""`compile-once report`: what a job's saved report says, and its timeline."""

import argparse
import contextlib
import json
import resource
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ..core.errors import CompileOnceError
from ..core.reporting.report_file import SavedReport
from ..core.utils import resources
from ..core.utils.text import plural, table
from . import _common

_BUILDS = ("compiled", "launchers", "tuned", "lowered")
_VERBS = {"tuned": "ran", "launchers": "linked", "waited": "waited for", "cached": "found"}


def register(commands: _common.Commands) -> None:
    summary = "show a job's slowest kernels, who compiled and who waited, and why kernels missed the cache"
    details = "A job saves its report if it has report_file set, as in COMPILE_ONCE_REPORT_FILE=report.json."
    parser = _common.command(commands, "report", _report, summary, details)
    parser.add_argument("file", type=Path, help="the saved report")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="rows in each list (default: 10)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write a timeline that Perfetto opens")


def _report(arguments: argparse.Namespace) -> int:
    if arguments.top < 1:
        raise CompileOnceError(f"--top {arguments.top} cannot be used: expected 1 or more")
    with _within_free_memory() as free_bytes, contextlib.suppress(MemoryError):
        return _show(arguments)
    raise CompileOnceError(
        f"{str(arguments.file)!r} is too large to open in the {free_bytes / 1e6:.0f} MB of memory that is left. "
        "A job's report needs about five times its size: open it on a machine, or under a limit, with that much free."
    )


@contextlib.contextmanager
def _within_free_memory() -> Iterator[int]:
    """Turn running out of memory into a `MemoryError`, where a container would kill us. Yields the bytes left."""
    used, before = psutil.Process().memory_info().vms, resource.getrlimit(resource.RLIMIT_AS)
    limit = min([used + resources.free_memory(), *(each for each in before if each != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield max(0, limit - used)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _show(arguments: argparse.Namespace) -> int:
    saved = SavedReport.read(arguments.file)
    findings = _findings(saved, arguments.top)
    if arguments.trace:
        _write_trace(saved, arguments.trace, arguments.file)
    _common.emit(arguments, findings, _lines(saved, findings))
    return _common.OK


def _findings(saved: SavedReport, top: int) -> dict[str, Any]:
    events = [(rank, event) for rank, of_rank in saved.events.items() for event in of_rank]
    builds = sorted((pair for pair in events if pair[1].what in _BUILDS), key=lambda pair: -pair[1].seconds)
    waits: dict[str, dict[int, float]] = {}
    for rank, event in events:
        if event.what == "waited":
            by_rank = waits.setdefault(event.entry, {})
            by_rank[rank] = by_rank.get(rank, 0.0) + event.seconds
    misses = Counter((event.label, event.why) for _, event in builds if event.what == "compiled" and event.why)
    total = saved.report.total
    return {
        "world_size": saved.report.world_size,
        "total": asdict(total),
        "ranks": {rank: asdict(figures) for rank, figures in saved.report.ranks.items()},
        "slowest": [
            {"name": event.label, "config": event.config, "seconds": event.seconds, "rank": rank}
            | {"waited_s": waits.get(event.entry, {})}
            for rank, event in builds[:top]
        ],
        "misses": [{"name": name, "count": count, "why": why} for (name, why), count in misses.most_common(top)],
    }


def _lines(saved: SavedReport, findings: dict[str, Any]) -> Iterator[str]:
    yield saved.report.summary()
    if saved_s := max((figures.saved_s for figures in saved.report.ranks.values()), default=0.0):
        yield f"On the rank that gained most, {saved_s:.1f} s of building was saved."
    yield from ("", *str(saved.report).splitlines())
    if slowest := findings["slowest"]:
        rows = [(f"{row['seconds']:.2f}", row["rank"], _waiters(row["waited_s"]), _name(row)) for row in slowest]
        yield from ("", *table([("seconds", "by rank", "waited for by", "slowest"), *rows]))
    if misses := findings["misses"]:
        causes = [(row["count"], row["name"], row["why"]) for row in misses]
        yield from ("", *table([("misses", "of", "because"), *causes]))


def _name(row: dict[str, Any]) -> str:
    return f"{row['name']} ({row['config']})" if row["config"] else str(row["name"])


def _waiters(waited_s: dict[int, float]) -> str:
    if not waited_s:
        return "no one"
    longest = max(waited_s, key=waited_s.__getitem__)
    return f"{plural(len(waited_s), 'rank')}; rank {longest} for {waited_s[longest]:.2f} s"


def _write_trace(saved: SavedReport, path: Path, source: Path) -> None:
    if path.exists() and path.samefile(source):
        raise CompileOnceError(f"--trace {str(path)!r} is the report itself: choose another name, such as trace.json")
    try:
        with path.open("w") as file:  # Event by event, so that any report that could be read can be traced.
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            file.writelines(", " * bool(index) + json.dumps(event) for index, event in enumerate(_trace(saved)))
            file.write("]}")
    except OSError as error:
        raise CompileOnceError(f"--trace {str(path)!r} cannot be written ({error.strerror}): choose another") from None


def _trace(saved: SavedReport) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format. A rank is a process, and each of its threads and workers is a thread."""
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
