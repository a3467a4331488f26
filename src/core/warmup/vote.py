"""Keeps the ranks of a warm-up in step. A step may run collectives, so all of them run it or none does."""

import contextlib
import math
from collections.abc import Collection

from ..distributed.barrier import ABSENT_TIMEOUT_S
from ..distributed.vote import Vote, Voter, VoteResult, next_vote_key
from ..utils.log import printable

_GAVE_UP = "another rank has already gone on without it"


class WarmUpVote:
    """Two votes: on whether to begin, and on whether all that began have finished. Creating it enters the first.

    Where the model is known to hold collectives, a warm-up needs every rank's consent. Otherwise a rank that does not
    come, perhaps because it has no batch, is left out.
    """

    def __init__(self, voter: Voter, phase: str | None, ranks: Collection[int], *, holds_collectives: bool) -> None:
        self._voter, self._ranks = voter, ranks
        self._needs_all = holds_collectives and len(ranks) > 1
        self._begin: Vote | None = None
        self._end: Vote | None = None
        with self._guard():
            if voter.client and len(ranks) > 1:
                self._key = next_vote_key(voter.client, "warm-up", phase, sorted(ranks), holds_collectives)
                self._begin = Vote(voter.client, f"{self._key}/begin", ranks)

    def wait_for_consent(self) -> str | None:
        """Wait for the others to be ready too. Returns the reason to skip the warm-up, if there is one."""
        with self._guard():
            if self._begin:
                if self._vote_on_end().has_objection():
                    return _GAVE_UP
                self._begin.cast()
                absent_timeout_s = min(self._voter.absent_timeout_s, math.inf if self._needs_all else ABSENT_TIMEOUT_S)
                return self._why_skipped(self._begin.wait("try the warm-up", self._voter.timeout_s, absent_timeout_s))
        return "the model holds collectives, and the ranks have no store to agree through" if self._needs_all else None

    def refuse(self, reason: str) -> bool:
        """Have every rank skip the warm-up. Returns `False` if the others have begun it already."""
        with self._guard():
            if self._begin:
                return self._why_skipped(self._begin.abort(reason)) is not None
        return True

    def may_give_up(self) -> bool:
        """Whether this rank can leave a warm-up that others have begun. It can if they finish theirs without it."""
        if self._needs_all:
            return False
        with self._guard():
            if self._begin:
                self._vote_on_end().cast(_GAVE_UP)
                return not self._vote_on_end().wait("end the warm-up", self._voter.timeout_s, 0.0).unfinished
        return True

    def close(self) -> None:
        if self._end:
            self._end.cast()

    def _vote_on_end(self) -> Vote:
        assert self._voter.client
        self._end = self._end or Vote(self._voter.client, f"{self._key}/end", self._ranks)
        return self._end

    def _why_skipped(self, result: VoteResult) -> str | None:
        if result.against:
            return printable(f"on {result.against}, {result.reason}", 600)
        if result.missing and self._needs_all:
            return (
                f"the model holds collectives, and {printable(result.missing)} did not come in time. "
                "If only some ranks call warm_up(), pass ranks=."
            )
        return None

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self._voter.faults.guard("agreeing on the warm-up", "this rank decides alone", report_loss=False)
