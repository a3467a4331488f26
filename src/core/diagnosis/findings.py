"""The results of checking a machine."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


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


@dataclass(frozen=True)
class Checkup:
    """All that one rank found. `facts` are what should be equal on every node."""

    rank: int
    host: str
    facts: dict[str, str]
    findings: list[Finding]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Checkup":
        findings = [Finding(**each | {"level": Level(each["level"])}) for each in fields["findings"]]
        return cls(fields["rank"], fields["host"], fields["facts"], findings)

    @property
    def is_fit(self) -> bool:
        return all(finding.level is not Level.PROBLEM for finding in self.findings)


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
