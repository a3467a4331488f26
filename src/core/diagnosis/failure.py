"""What is known of a kernel that failed, without any of Triton's or Inductor's types."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from .findings import Finding


class Stage(Enum):
    """The step at which a kernel failed. The value completes "... failed to"."""

    COMPILE = "compile"
    BUILD = "build its launcher"
    START = "start its GPU driver"
    LOAD = "load"
    LAUNCH = "launch"


@dataclass(frozen=True)
class Resources:
    """What a kernel needs, or what a GPU has. `None` means unknown."""

    shared_bytes: int | None = None
    threads: int | None = None
    arch: str | None = None


@dataclass(frozen=True)
class Failure:
    """The facts from which `causes.cause_of` works out why a kernel failed."""

    stage: Stage
    message: str
    kernel: str | None = None
    config: str = ""
    grid: tuple[int, ...] = ()
    needs: Resources = Resources()
    gpu: str | None = None
    has: Resources = Resources()
    ptxas: str | None = None
    broken_tools: Sequence[Finding] = ()
