"""One warm-up on one rank: save the state, agree with the other ranks, and make the two passes."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import CompileOnceError
from ..exchange.vote import Voter
from ..log import describe, log
from ..signals import raise_if_from_signal
from .agreement import Agreement
from .hazards import holds_collectives, why_unsafe
from .rehearsal import Rehearsal

Scouting = Callable[[], contextlib.AbstractContextManager[Sequence[object]]]

_RESTORING = ("putting the state back after a warm-up pass", "results may differ from those of a run without it")


@dataclass(frozen=True)
class WarmUp:
    step: Callable[[], object]
    objects: Sequence[object]
    phase: str | None = None  # Set by a callback, whose trainer does not expect an error from a rehearsal.
    obstacle: str | None = None  # The caller's own reason why this rank cannot rehearse.

    def run(self, voter: Voter, ranks: Collection[int], ranks_on_host: int, scouting: Scouting) -> bool:
        """Gives whether the step was rehearsed."""
        models = [each for each in self.objects if isinstance(each, nn.Module)]
        agreement = Agreement(voter, self.phase, ranks, holds_collectives=any(map(holds_collectives, models)))
        with contextlib.closing(agreement):
            if not (rehearsal := self._prepare(voter, agreement, models, ranks_on_host)):
                return False
            try:
                return self._make_passes(voter, rehearsal, scouting, has_peers=len(ranks) > 1)
            except Exception as error:
                raise_if_from_signal(error)
                if self.phase is None or not agreement.may_give_up():
                    raise
                # If the fault is the step's own, the real step raises it, where the trainer expects it.
                log.warning("the warm-up pass failed (%s), and the real step runs without it", describe(error))
                log.debug("the warm-up pass failed", exc_info=True)
                return False

    def _prepare(
        self, voter: Voter, agreement: Agreement, models: Sequence[nn.Module], ranks_on_host: int
    ) -> Rehearsal | None:
        """All that one rank may lack the memory for is done before the vote, and serves both passes."""
        rehearsal, reason = None, self.obstacle
        with voter.faults.shield("saving the state for the warm-up", "the real step compiles what it needs"):
            try:
                if not (reason := reason or why_unsafe(models, backward=torch.is_grad_enabled())):
                    rehearsal = Rehearsal(self.objects, ranks_on_host)
            except BaseException as error:  # The others are told even if this rank goes no further.
                agreement.refuse(reason := f"the state cannot be saved ({describe(error)})")
                raise
        if not reason:
            reason = agreement.consent()
        elif not agreement.refuse(reason) and not agreement.may_give_up():
            raise CompileOnceError(
                f"Rank {voter.rank} cannot rehearse, as {reason}. The other ranks began without it and have not "
                "finished, so its real step could meet their collectives. Remove the cause, or turn the warm-up off."
            )
        if reason:
            voter.faults.warn_once(("warm-up", reason), f"the warm-up is skipped: {reason}")
            return None
        return rehearsal

    def _make_passes(self, voter: Voter, rehearsal: Rehearsal, scouting: Scouting, *, has_peers: bool) -> bool:
        """Peers expect this rank in both passes, whatever it has to tune and whatever of ours fails in the first."""
        with voter.faults.shield(*_RESTORING):
            with scouting() as provisional:
                rehearsal.run(self.step)
            if not (provisional or has_peers):
                return True
        with voter.faults.shield(*_RESTORING):
            rehearsal.run(self.step)
            return True
        return False
