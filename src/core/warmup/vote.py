"""Keeps the ranks of a warm-up in step. A step may run collectives, so all of them run it or none does."""

import contextlib
import math
import time
from collections.abc import Collection

from ..distributed.barrier import ABSENT_TIMEOUT_S
from ..distributed.vote import Vote, Voter, VoteResult, next_vote_key
from ..utils.log import printable

_GAVE_UP = 1 << 32  # One counter holds the ranks in a warm-up and those that gave up, so one request reads both.


class WarmUpVote:
    """One rank's part in the vote on a warm-up. Creating it tells the others that this rank is saving its state.

    Where the model is known to hold collectives, a warm-up needs every rank's consent. Otherwise a rank that does not
    come, perhaps because it has no batch, is left out.
    """

    def __init__(self, voter: Voter, phase: str | None, ranks: Collection[int], *, holds_collectives: bool) -> None:
        self._voter = voter
        self._needs_all = holds_collectives and len(ranks) > 1
        self._vote: Vote | None = None
        self._counter = ""
        self._is_counted = False
        with self._guard():
            if voter.client and len(ranks) > 1:
                key = next_vote_key(voter.client, "warm-up", phase, sorted(ranks), holds_collectives)
                self._vote, self._counter = Vote(voter.client, key, ranks), f"{key}/rehearsing"

    def wait_for_consent(self) -> str | None:
        """Wait for the others to be ready too. Returns the reason to skip the warm-up, if there is one."""
        with self._guard():
            if self._vote:
                self._is_counted = True
                if self._add_to_counter(1) >= _GAVE_UP:
                    return "another rank has already gone on without it"
                self._vote.cast(None)
                absent_timeout_s = min(self._voter.absent_timeout_s, math.inf if self._needs_all else ABSENT_TIMEOUT_S)
                result = self._vote.wait("the warm-up", self._voter.timeout_s, absent_timeout_s)
                return self._why_skipped(result)
        return "the model holds collectives, and the ranks have no store to agree through" if self._needs_all else None

    def refuse(self, reason: str) -> bool:
        """Have every rank skip the warm-up. Returns `False` if the others have begun it already."""
        with self._guard():
            if self._vote:
                return self._why_skipped(self._vote.abort(reason)) is not None
        return True

    def may_give_up(self) -> bool:
        """Whether this rank can leave a warm-up that others have begun. It can if they finish theirs without it."""
        if self._needs_all:
            return False
        self.close()
        with self._guard():
            if (client := self._voter.client) and self._vote:
                self._add_to_counter(_GAVE_UP)
                deadline = time.monotonic() + self._voter.timeout_s
                for now in client.polls():
                    if not (running := self._add_to_counter(0) % _GAVE_UP) or now > deadline:
                        return not running
        return True

    def close(self) -> None:
        with self._guard():
            if self._is_counted:
                self._is_counted = False
                self._add_to_counter(-1)

    def _why_skipped(self, result: VoteResult) -> str | None:
        if result.against:
            return printable(f"on {result.against}, {result.reason}", 600)
        if result.missing and self._needs_all:
            return (
                f"the model holds collectives, and {printable(result.missing)} did not come in time. "
                "If only some ranks call warm_up(), pass ranks=."
            )
        return None

    def _add_to_counter(self, amount: int) -> int:
        assert self._voter.client
        return self._voter.client.add(self._counter, amount)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self._voter.faults.guard("agreeing on the warm-up", "this rank decides alone", report_loss=False)
