"""The figures across all the reports in a folder."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import CompileOnceError
from ..core.reporting.job_totals import JobTotals
from ..core.reporting.report_file import read_totals
from ..core.utils.log import describe
from ..core.utils.text import plural
from ._page import Table

_COUNTS = ("kernels_built", "kernels_found", "graphs_built", "graphs_found")


def findings(folder: Path, top: int) -> dict[str, Any]:
    jobs: list[dict[str, Any]] = []
    skipped: list[dict[str, str]] = []
    built: dict[str, dict[str, Any]] = {}
    for path in _reports_in(folder, skipped):
        file = os.path.relpath(path, folder)
        try:
            job, totals = read_totals(path)
        except (CompileOnceError, MemoryError) as error:
            skipped.append({"file": file, "why": describe(error.__context__ or error)})
            continue
        about = {"id": job.id, "script": job.script, "started_at": job.started_at} if job else {"id": path.stem}
        jobs.append({"file": file, "script": "", "started_at": 0} | about | _figures(totals))
        for name, (count, seconds) in totals.builds.items():
            row = built.setdefault(name, {"name": name, "jobs": 0, "builds": 0, "seconds": 0.0})
            row.update(jobs=row["jobs"] + 1, builds=row["builds"] + count, seconds=row["seconds"] + seconds)
    if not jobs and not skipped:
        raise CompileOnceError(
            f"{str(folder)!r} has no report. Each job saves one there if it has COMPILE_ONCE_REPORT_FILE={folder}/"
        )
    total = {name: sum(job[name] for job in jobs) for name in ("lost_gpu_hours", "saved_gpu_hours", *_COUNTS)}
    return {
        "total": {"jobs": len(jobs)} | total | _hit_rates(total),
        "jobs": sorted(jobs, key=lambda job: (_natural(job["id"]), job["started_at"])),
        "built_most_often": sorted(built.values(), key=lambda row: (-row["jobs"], -row["builds"], -row["seconds"]))[
            :top
        ],
        "skipped": sorted(skipped, key=lambda row: row["file"]),
    }


def headline(found: dict[str, Any]) -> list[str]:
    total = found["total"]
    return [
        f"{plural(total['jobs'], 'job')}: {_hours(total['lost_gpu_hours'])} GPU-hours lost to compiling, and "
        f"{_hours(total['saved_gpu_hours'])} saved",
        f"Hit rates: {_percent(total['kernel_hit_rate'])} for kernels, {_percent(total['graph_hit_rate'])} for graphs",
    ]


def tables(found: dict[str, Any]) -> list[Table]:
    columns = ("job", "started, UTC", "script", "ranks", "start, s", "GPU-hours lost", "saved", "kernels built")
    built = [(row["jobs"], row["builds"], f"{row['seconds']:.1f}", row["name"]) for row in found["built_most_often"]]
    return [
        Table("Built most often", ("in jobs", "builds", "seconds", "built most often"), built),
        Table("Skipped", ("skipped", "because"), [(row["file"], row["why"]) for row in found["skipped"]]),
        Table("Jobs", (*columns, "kernel hits", "graph hits"), list(map(_row_of, found["jobs"]))),
    ]


def _reports_in(folder: Path, skipped: list[dict[str, str]]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped.append({"file": os.path.relpath(error.filename, folder), "why": describe(error)})

    for parent, _, names in os.walk(folder, onerror=note):
        for path in (Path(parent, name) for name in names if name.endswith(".json") and not name.startswith(".")):
            if os.path.isfile(path):
                yield path
            else:  # Opening a pipe would block.
                note(OSError(0, "it is not a regular file", str(path)))


def _figures(totals: JobTotals) -> dict[str, Any]:
    counts = {name: getattr(totals, name) for name in _COUNTS}
    hours = {"lost_gpu_hours": totals.lost_s / 3600, "saved_gpu_hours": totals.saved_s / 3600}
    return {"ranks": totals.ranks, "start_s": totals.start_s} | hours | counts | _hit_rates(counts)


def _hit_rates(counts: dict[str, Any]) -> dict[str, float | None]:
    rates = {}
    for kind in ("kernel", "graph"):
        found, built = counts[f"{kind}s_found"], counts[f"{kind}s_built"]
        rates[f"{kind}_hit_rate"] = found / (found + built) if found + built else None
    return rates


def _row_of(job: dict[str, Any]) -> tuple[object, ...]:
    started = time.strftime("%Y-%m-%d %H:%M", time.gmtime(job["started_at"])) if job["started_at"] else "-"
    return (
        *(job["id"], started, job["script"] or "-", job["ranks"], f"{job['start_s']:.1f}"),
        *(_hours(job["lost_gpu_hours"]), _hours(job["saved_gpu_hours"]), job["kernels_built"]),
        *(_percent(job["kernel_hit_rate"]), _percent(job["graph_hit_rate"])),
    )


def _natural(job_id: str) -> str:
    """So that job 99 comes before job 100."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), job_id)


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.4f}"


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
