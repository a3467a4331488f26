"""The result of one check of a machine."""

from dataclasses import dataclass
from enum import Enum


class Level(str, Enum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"  # It would stop a job.


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str
    cure: str = ""


def ok(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.WARNING, topic, text, cure)


def problem(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.PROBLEM, topic, text, cure)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
