"""One warm-up on one rank: save the state, agree with the other ranks, and make the two passes."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..distributed.vote import Voter
from ..errors import CompileOnceError
from ..utils.faults import Faults
from ..utils.log import describe, log
from ..utils.signals import raise_if_from_signal
from .dry_run import dry_run
from .hazards import holds_collectives, why_unsafe
from .snapshot import SavedState
from .vote import WarmUpVote

DeferredTuning = Callable[[], contextlib.AbstractContextManager[Sequence[object]]]

_RESTORING = ("putting the state back after a warm-up pass", "results may differ from those of a run without it")


@dataclass(frozen=True)
class WarmUp:
    """A step to run and discard, and the objects whose state it may change."""

    step: Callable[[], object]
    objects: Sequence[object]
    phase: str | None = None  # Set by a callback, whose trainer does not expect an error from a warm-up.
    skip_reason: str | None = None  # The caller's own reason why this rank cannot warm up.

    def run(self, voter: Voter, ranks: Collection[int], ranks_on_host: int, deferred_tuning: DeferredTuning) -> bool:
        """Returns `False` if the warm-up was skipped or failed."""
        models = [each for each in self.objects if isinstance(each, nn.Module)]
        vote = WarmUpVote(voter, self.phase, ranks, holds_collectives=any(map(holds_collectives, models)))
        with contextlib.closing(vote):
            if not (state := self._save(voter, vote, models, ranks_on_host)):
                return False
            try:
                return self._run_passes(voter, state, deferred_tuning, has_peers=len(ranks) > 1)
            except Exception as error:
                raise_if_from_signal(error)
                if self.phase is None or not vote.may_give_up():
                    raise
                # If the fault is the step's own, the real step raises it, where the trainer expects it.
                log.warning("the warm-up pass failed (%s), and the real step runs without it", describe(error))
                log.debug("the warm-up pass failed", exc_info=True)
                return False

    def _save(self, voter: Voter, vote: WarmUpVote, models: list[nn.Module], ranks_on_host: int) -> SavedState | None:
        """Saves the state before the vote, since one rank may lack the memory for that. Both passes use this copy."""
        state, reason, has_failed = None, self.skip_reason, False
        with voter.faults.guard("saving the state for the warm-up", "the real step compiles what it needs"):
            try:
                if not (reason := reason or why_unsafe(models, backward=torch.is_grad_enabled())):
                    state = SavedState(self.objects, ranks_on_host)
            except BaseException as error:  # The others are told even if this rank goes no further.
                has_failed = True
                vote.refuse(reason := f"the state cannot be saved ({describe(error)})")
                raise
        if not reason:
            reason = vote.wait_for_consent()
        elif not vote.refuse(reason) and not vote.may_give_up():
            raise CompileOnceError(
                f"Rank {voter.rank} cannot rehearse, as {reason}. The other ranks began without it and have not "
                "finished, so its real step could meet their collectives. Remove the cause, or turn the warm-up off."
            )
        if reason and not has_failed:  # After a failure the guard has warned.
            warn_of_skip(voter.faults, reason)
        return None if reason else state

    def _run_passes(self, voter: Voter, state: SavedState, deferred_tuning: DeferredTuning, *, has_peers: bool) -> bool:
        """The first pass queues autotune candidates and the second tunes. With peers both run, to stay in step."""
        with voter.faults.guard(*_RESTORING):
            with deferred_tuning() as provisional:
                dry_run(self.step, state)
            if not (provisional or has_peers):
                return True
        with voter.faults.guard(*_RESTORING):
            dry_run(self.step, state)
            return True
        return False


def warn_of_skip(faults: Faults, reason: str) -> None:
    faults.warn_once(("warm-up", reason), f"the warm-up is skipped: {reason}")
