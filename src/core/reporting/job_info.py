"""Names the job, for its report and for that report's file."""

import functools
import os
import re
import socket
import sys
import time
from pathlib import Path

from ..diagnosis import software
from ..distributed import launcher
from ..report import JobInfo
from ..settings import Settings
from ..utils.log import printable


def of_this_job(settings: Settings, started: float) -> JobInfo:
    """It has the script's name but not its arguments, which may hold secrets."""
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return JobInfo(printable(_job_id(), 200), printable(script), started, _versions(), settings.in_force())


def report_path(report_file: str) -> Path:
    """In a folder each process has a file, since a job that is requeued or has several steps keeps its id."""
    if not report_file.endswith("/"):
        return Path(report_file)
    started = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started_at()))
    parts = [launcher.job_id() or "job", started, socket.gethostname(), str(os.getpid())]
    return Path(report_file, "-".join(re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:80] for part in parts) + ".json")


def _job_id() -> str:
    return launcher.job_id() or f"{socket.gethostname()}-{os.getpid()}"


def started_at() -> float:
    """When this process first activated."""
    return _first_asked_at(os.getpid())


@functools.cache
def _first_asked_at(pid: int) -> float:
    return time.time()


@functools.cache
def _versions() -> dict[str, str]:
    return {"compile-once": software.own_version()} | software.versions()
