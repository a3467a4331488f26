"""What the compilers ask for."""

from dataclasses import dataclass
from enum import Enum

JOB_ONLY = "agreed-"  # An entry whose name begins so is kept in no cache and no archive.


class Kind(Enum):
    """The value is the figure that counts a build. Intact kernels and launchers are never replaced; winners are."""

    KERNEL = "compiled"
    LAUNCHER = "launchers"
    WINNER = "tuned"


@dataclass(frozen=True)
class Item:
    name: str
    label: str
    kind: Kind
