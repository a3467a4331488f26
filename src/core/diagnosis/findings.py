"""The results of checking a machine."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class Level(str, Enum):
    """How serious a finding is."""

    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"  # It would stop a job.


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    level: Level
    topic: str
    text: str
    cure: str = ""


@dataclass(frozen=True)
class NodeReport:
    """All that one rank found on its node. `facts` are what should be equal on every node."""

    rank: int
    host: str
    facts: dict[str, str]
    findings: list[Finding]
    details: dict[str, dict[str, str]]  # By heading: what else a bug report needs.

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "NodeReport":
        findings = [Finding(**each | {"level": Level(each["level"])}) for each in fields["findings"]]
        return cls(fields["rank"], fields["host"], fields["facts"], findings, fields["details"])

    @property
    def is_ok(self) -> bool:
        return all(finding.level is not Level.PROBLEM for finding in self.findings)


def ok(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.WARNING, topic, text, cure)


def problem(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.PROBLEM, topic, text, cure)
