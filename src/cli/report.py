"""`compile-once report`: what a job's saved report says, or a folder of them."""

import argparse
import contextlib
import os
import resource
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ..core.errors import CompileOnceError
from ..core.recorder.stats import BUILDS
from ..core.report import Report
from ..core.reporting.report_file import SavedReport
from ..core.utils import resources
from ..core.utils.text import plural
from . import _common, _jobs, _trace
from ._page import Table, as_html, as_lines


def register(commands: _common.Commands) -> None:
    summary = "show where a job's start went and why it missed the cache, or the figures across a folder of jobs"
    details = "A job saves its report if it has report_file set, as in COMPILE_ONCE_REPORT_FILE=report.json."
    parser = _common.command(commands, "report", _report, summary, details)
    parser.add_argument("file", type=Path, metavar="FILE_OR_FOLDER", help="a saved report, or a folder of them")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="rows in each ranking (default: 10)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the same as a web page")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write one job's timeline, for Perfetto")


def _report(arguments: argparse.Namespace) -> int:
    if arguments.top < 1:
        raise CompileOnceError(f"--top {arguments.top} cannot be used: expected 1 or more")
    with _within_free_memory() as free_bytes, contextlib.suppress(MemoryError):
        return _show_jobs(arguments) if os.path.isdir(arguments.file) else _show(arguments)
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


def _show_jobs(arguments: argparse.Namespace) -> int:
    if arguments.trace:
        raise CompileOnceError(f"--trace shows one job, but {str(arguments.file)!r} is a folder: name a file in it")
    found = _jobs.findings(arguments.file, arguments.top)
    headline, tables = _jobs.headline(found), _jobs.tables(found)
    if arguments.html:
        _write("--html", arguments.html, as_html("Compiling across jobs", headline, tables), arguments.file)
    _common.emit(arguments, found, [*headline, *as_lines(tables)])
    return _common.OK


def _show(arguments: argparse.Namespace) -> int:
    saved = SavedReport.read(arguments.file)
    findings = _findings(saved, arguments.top)
    headline, tables, details = _headline(saved), _tables(findings), str(saved.report).splitlines()
    if arguments.trace:
        _write("--trace", arguments.trace, _trace.as_json(saved), arguments.file)
    if arguments.html:
        page = as_html("Compiling in one job", headline, [*_report_tables(saved.report), *tables])
        _write("--html", arguments.html, page, arguments.file)
    _common.emit(arguments, findings, [*headline, "", *details, *as_lines(tables)])
    return _common.OK


def _findings(saved: SavedReport, top: int) -> dict[str, Any]:
    events = [(rank, event) for rank, of_rank in saved.events.items() for event in of_rank]
    builds = sorted((pair for pair in events if pair[1].what in BUILDS), key=lambda pair: -pair[1].seconds)
    waits: dict[str, dict[int, float]] = {}
    for rank, event in events:
        if event.what == "waited":
            by_rank = waits.setdefault(event.entry, {})
            by_rank[rank] = by_rank.get(rank, 0.0) + event.seconds
    misses = Counter(
        (event.label, event.why) for _, event in builds if event.what in ("compiled", "lowered") and event.why
    )
    total = saved.report.total
    return {
        "job": saved.report.job and asdict(saved.report.job),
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


def _headline(saved: SavedReport) -> list[str]:
    lines = saved.report.summary().splitlines()
    if saved_s := max((figures.saved_s for figures in saved.report.ranks.values()), default=0.0):
        lines.append(f"On the rank that gained most, {saved_s:.1f} s of building was saved.")
    return lines


def _tables(findings: dict[str, Any]) -> list[Table]:
    slowest = [
        (f"{row['seconds']:.2f}", row["rank"], _waiters(row["waited_s"]), _name(row)) for row in findings["slowest"]
    ]
    misses = [(row["count"], row["name"], row["why"]) for row in findings["misses"]]
    settings = findings["job"]["settings"] if findings["job"] else {}
    return [
        Table("Slowest builds", ("seconds", "by rank", "waited for by", "slowest"), slowest),
        Table("Misses", ("misses", "of", "because"), misses),
        Table("Settings", ("setting", "in force"), list(settings.items())),
    ]


def _report_tables(report: Report) -> list[Table]:
    titled = {"Starts": report.start_rows(), "Compilers": report.compiler_rows(), "Ranks": report.rank_rows()}
    notes = Table("Notes", (), [(line,) for line in report.notes()])
    return [*(Table(title, columns, rows) for title, (columns, *rows) in titled.items()), notes]


def _name(row: dict[str, Any]) -> str:
    return f"{row['name']} ({row['config']})" if row["config"] else str(row["name"])


def _waiters(waited_s: dict[int, float]) -> str:
    if not waited_s:
        return "no one"
    longest = max(waited_s, key=waited_s.__getitem__)
    return f"{plural(len(waited_s), 'rank')}; rank {longest} for {waited_s[longest]:.2f} s"


def _write(option: str, path: Path, parts: Iterable[str], source: Path) -> None:
    if path.exists() and path.samefile(source):
        raise CompileOnceError(f"{option} {str(path)!r} is the report itself: choose another name")
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
    except OSError as error:
        raise CompileOnceError(f"{option} {str(path)!r} cannot be written ({error.strerror}): choose another") from None
