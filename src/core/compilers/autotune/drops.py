"""Decides which candidates are not compiled to the end, and tells the rank that times them.

A candidate's drop is a note in the store under its kernel's key. It is advice to tunings only: whoever needs that
kernel compiles it as usual.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from enum import Enum
from typing import Any

from ...entries import EntryKey
from ...utils.files import digest_of
from ..context import CompileContext
from ..pool.ttgir import Needs, register_limit
from .results import stable_repr

# A candidate is hopeless if it needs this many times the registers that it can have, or that the winner has.
MAX_REGISTER_PRESSURE = 1.5


class Reason(str, Enum):
    """Why a compile ended early."""

    TOO_LARGE = "too large"
    HOPELESS = "hopeless"
    DUPLICATE = "duplicate"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Drop:
    """A reason, with the bytes of shared memory, the register pressure, or the name of the equal kernel."""

    reason: Reason
    detail: Any = None


class Drops:
    """The rules for one tuning's candidates. With no `shared_bytes`, the GPU's limit, only a crash drops one."""

    def __init__(
        self,
        context: CompileContext,
        keys: Mapping[int, EntryKey],
        shared_bytes: int | None,
        max_pressure: float = MAX_REGISTER_PRESSURE,
    ) -> None:
        self._peers, self._keys, self._shared_bytes = context.peers, keys, shared_bytes
        self._max_pressure = max_pressure
        self._wanted: set[int] = set()

    def rule_for(self, index: int, config: Any = None) -> Callable[[Needs], bool] | None:
        """Tells whether to stop a compile. It records the drop first, so that the next rank to claim it sees that.

        With no `config`, the candidate is not compared with the others.
        """
        limit = self._shared_bytes
        if limit is None or index in self._wanted:
            return None

        def should_stop(needs: Needs) -> bool:
            if needs.shared_bytes > limit:
                drop = Drop(Reason.TOO_LARGE, needs.shared_bytes)
            elif needs.register_pressure > self._max_pressure:
                drop = Drop(Reason.HOPELESS, needs.register_pressure)
            elif config is None:
                return False
            else:
                # Only the stages before TTGIR read `num_stages`. Any other field may change the binary, or the grid.
                alike = digest_of(stable_repr((needs.digest, vars(config) | {"num_stages": None})).encode())
                drop = Drop(Reason.DUPLICATE, self._peers.set_note(f"ttgir-{alike}", self._keys[index].name))
            # An earlier note on this kernel stands, and if that does not hold here, it must be compiled.
            if self._holds(index, drop):
                self.record(index, drop)
                return bool(self.find([index]))
            return False

        return should_stop

    def record(self, index: int, drop: Drop) -> None:
        self._peers.set_note(self._name(index, drop.reason is Reason.CRASHED), json.dumps(astuple(drop)))

    def find(self, indices: Sequence[int]) -> dict[int, Drop]:
        """Those of the candidates that any rank has dropped, for a reason that holds for this tuning."""
        names = [(index, self._name(index, is_crash)) for index in indices for is_crash in (False, True)]
        notes = zip(names, self._peers.notes([name for _, name in names]), strict=True)
        drops = ((index, _parse(note)) for (index, _), note in notes if note)
        return {index: drop for index, drop in drops if self._holds(index, drop)}

    def take_back(self, indices: Sequence[int]) -> None:
        self._wanted.update(indices)

    def _holds(self, index: int, drop: Drop) -> bool:
        if drop.reason is Reason.CRASHED:
            return True
        if self._shared_bytes is None or index in self._wanted:
            return False
        if drop.reason is Reason.DUPLICATE:
            return any(key.name == drop.detail for key in self._keys.values() if key != self._keys[index])
        return drop.reason is Reason.HOPELESS or drop.detail > self._shared_bytes

    def _name(self, index: int, is_crash: bool) -> str:
        return f"{'crash' if is_crash else 'drop'}-{self._keys[index].name}"


def worth_another_look(dropped: Mapping[int, Drop], winner: Any) -> list[int]:
    """The dropped candidates that could win after all. `winner` is the best kernel so far, or `None` if none works."""
    hopeless = {index: drop.detail for index, drop in dropped.items() if drop.reason is Reason.HOPELESS}
    if winner is not None:
        # Spilling is no reason to lose against a kernel that spills too.
        pressure = 1 + (winner.n_spills or 0) / register_limit(winner.metadata.num_warps)
        return [index for index, own in hopeless.items() if own <= MAX_REGISTER_PRESSURE * pressure]
    if hopeless:
        return [index for index, own in hopeless.items() if own <= MAX_REGISTER_PRESSURE * min(hopeless.values())]
    # The rest fail too, but each with the error that stock gives. A crash in the rank is the last resort.
    return [index for index, drop in dropped.items() if drop.reason is not Reason.CRASHED] or list(dropped)


def _parse(note: str) -> Drop:
    reason, detail = json.loads(note)
    return Drop(Reason(reason), detail)
