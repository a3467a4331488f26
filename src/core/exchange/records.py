"""The one value that the store holds for each entry. Every change to it is a `compare_set`.

::

    OPEN ──claim──▶ CLAIMED ──publish──▶ DONE        DONE holds across attempts;
      │               ▲  └───fail─────▶ FAILED       any other state of an earlier attempt counts as OPEN.
      └──offer──▶ OFFERED (a request claims it on behalf of the warm node)

Only the budget ends DONE, by turning it into OFFERED or deleting it.
"""

import json
from dataclasses import astuple, dataclass
from enum import Enum

UPLOADING = -1  # As the `number` of a claim: the entry is being fetched or uploaded, not built.


class State(str, Enum):
    """The states in the diagram above."""

    OPEN = "open"
    OFFERED = "offered"
    CLAIMED = "claimed"
    FAILED = "failed"
    DONE = "done"


@dataclass(frozen=True)
class Record:
    """An entry's value in the store. It is stored as a JSON list, so the order of the fields must not change."""

    state: State = State.OPEN
    rank: int = -1
    attempt: int = -1
    token: str = ""  # CLAIMED: the lease. OFFERED, and CLAIMED by request: the upload server. DONE: the payload's hash.
    number: int = 0  # CLAIMED: a count of progress, or UPLOADING. DONE: the payload's size.
    note: str = ""  # FAILED: the error. A lease: its process. Otherwise a nonce, by which a writer knows its change.

    def __str__(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def parse(cls, text: str, attempt: int) -> "Record":
        """What a value means to a rank of `attempt`. Anything unreadable is OPEN."""
        try:
            state, rank, made_in, token, number, note = json.loads(text)
            record = cls(State(state), int(rank), int(made_in), str(token), int(number), str(note))
        except (ValueError, TypeError, OverflowError):
            return cls()
        return record if record.state is State.DONE or record.attempt >= attempt else cls()
