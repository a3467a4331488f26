"""The one value that the store holds for each entry. Every change to it is a `compare_set`.

::

    OPEN ──claim──▶ CLAIMED ──publish──▶ DONE        DONE holds across attempts;
      │               ▲  └───fail─────▶ FAILED       any other state of an earlier attempt counts as OPEN.
      └──offer──▶ OFFERED (a request claims it on behalf of the warm node)

Only the budget ends DONE, by turning it into OFFERED or deleting it.
"""

import dataclasses
import json
from enum import Enum


class State(str, Enum):
    """The states in the diagram above."""

    OPEN = "open"
    OFFERED = "offered"
    CLAIMED = "claimed"
    FAILED = "failed"
    DONE = "done"


@dataclasses.dataclass(frozen=True)
class Record:
    """An entry's value in the store: a JSON object of the fields that are not at their default."""

    state: State = State.OPEN
    rank: int = -1
    attempt: int = -1
    server: str = ""  # The upload server of the node that offers it.
    nonce: str = ""  # By this a writer knows its own change from an equal one.
    process: str = ""  # That holds the claim.
    progress: int = 0  # How often the claim has been renewed.
    is_copying: bool = False  # The claim is for an upload or a read of the archive, and not for a build.
    error: str = ""
    sha256: str = ""  # Of the payload's head.
    size: int = 0

    def __str__(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value != _DEFAULTS[name]})

    @classmethod
    def parse(cls, text: str, attempt: int) -> "Record":
        """What a value means to a rank of `attempt`. Anything unreadable is OPEN."""
        try:
            record = cls(**{name: type(_DEFAULTS[name])(value) for name, value in json.loads(text).items()})
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            return cls()
        return record if record.state is State.DONE or record.attempt >= attempt else cls()


_DEFAULTS = vars(Record())
