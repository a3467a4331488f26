"""Finds the first of several implementations that works on every rank. One vote begins it, and one follows each."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from ..errors import CompileOnceError
from ..exchange import groups
from ..exchange.barrier import ABSENT_S
from ..exchange.vote import Result, Vote, Voter, name_ranks, next_key
from ..log import describe, log, printable
from . import notes, probing

_ALONE = "this rank decides alone"
_T = TypeVar("_T")


class Choice:
    def __init__(self, voter: Voter, implementations: Sequence[Any], ranks: Collection[int] | None) -> None:
        self._voter, self._implementations = voter, implementations
        self._names = [name_of(each) for each in implementations]
        self._ranks = sorted(range(voter.link.seat.world_size if voter.link else 0) if ranks is None else set(ranks))
        self._absent_s = voter.absent_s
        self._is_agreed = False
        self._losses: list[str] = []
        self._key = self._open()

    def prepare(self, save_state: Callable[[], _T]) -> _T:
        """A probe may hold collectives, so no rank begins one while another may yet fail to save its state."""
        voter, vote, result = self._voter, None, Result()
        with voter.faults.shield("agreeing on an implementation", _ALONE):
            if voter.link and self._key:
                vote = Vote(voter.link, f"{self._key}/ready", self._ranks)
        with self._aborting(vote):
            state = save_state()
        with voter.faults.shield("agreeing on an implementation", _ALONE):
            if vote:
                vote.cast(None)
                result = vote.wait(self._names[0], entered_s=voter.entered_s, absent_s=self._absent_s)
        _raise_if_fatal(result, "before the first probe")
        if result.missing:
            self._absent_s = min(self._absent_s, ABSENT_S)
        return state

    def make(self, try_out: Callable[[Any], Exception | None]) -> Any:
        key, error = self._key, None
        for index, (name, implementation) in enumerate(zip(self._names, self._implementations, strict=True)):
            result, error = self._vote(name, key and f"{key}/{index}", functools.partial(try_out, implementation))
            _raise_if_fatal(result, f"while trying {name}")
            if result.against:
                self._note_loss(name, result, error)
            elif error:
                lines = ["Ranks must not run different code. Raise wait_timeout_s, so that they wait for this one."]
                _raise(error, f"The other ranks chose {name} before rank {self._voter.rank} had tried it.", lines)
            else:
                self._announce(name)
                return implementation
        title = "No implementation given to choose() works on every rank:"
        if error:
            _raise(error, title, self._losses)
        raise CompileOnceError("\n  ".join([title, *self._losses]))

    def _open(self) -> str | None:
        with self._voter.faults.shield("agreeing on an implementation", _ALONE):
            if self._voter.link:
                return next_key(self._voter.link, self._names, self._ranks)
        return None

    def _vote(
        self, name: str, key: str | None, try_out: Callable[[], Exception | None]
    ) -> tuple[Result, Exception | None]:
        voter, vote = self._voter, None
        with voter.faults.shield("agreeing on an implementation", _ALONE):
            if voter.link and key:
                vote = Vote(voter.link, key, self._ranks)
                if (standing := vote.standing()) and standing.against:
                    self._is_agreed = True
                    return standing, None
        with self._aborting(vote):
            if (error := try_out()) and probing.has_lost_context(error):
                lines = ["Nothing can run on this GPU until the process restarts, so there is no falling back."]
                _raise(error, f"Trying {name} left the CUDA context of rank {voter.rank} unusable.", lines)
        self._is_agreed = False
        with voter.faults.shield("agreeing on an implementation", _ALONE):
            if vote:
                vote.cast(describe(error) if error else None)
                result = vote.wait(name, entered_s=voter.entered_s, absent_s=self._absent_s)
                self._is_agreed = True
                if result.missing:
                    self._go_on_without(name, result.missing)
                return result, error
        return Result(name_ranks([voter.rank]), voter.rank, describe(error)) if error else Result(), error

    @contextlib.contextmanager
    def _aborting(self, vote: Vote | None) -> Iterator[None]:
        try:
            yield
        except BaseException as fatal:
            with self._voter.faults.shield("posting a failure", "peers wait for their deadline", report_loss=False):
                if vote:
                    vote.abort(describe(fatal))
            raise

    def _go_on_without(self, name: str, missing: str) -> None:
        self._absent_s = min(self._absent_s, ABSENT_S)
        log.warning(
            "choose(): %s did not try %s in time, and will be held to what the others decide; rank %d goes on. "
            "If only some ranks call choose(), pass ranks=.",
            *(printable(missing), name, self._voter.rank),
        )

    def _note_loss(self, name: str, result: Result, error: Exception | None) -> None:
        self._losses.append(loss := printable(f"{name} failed on {result.against} with {result.reason}", 800))
        if result.first == self._voter.rank and error:
            log.warning("%s", "\n".join([f"choose(): {loss}", *notes.ours(error)]))
        elif self._speaks():
            log.warning("choose(): %s", loss)

    def _announce(self, name: str) -> None:
        if self._losses and not self._is_agreed and _has_peers():
            log.warning("choose(): rank %d uses %s, with no store to tell the other ranks", self._voter.rank, name)
        elif self._speaks() and self._losses:
            log.warning("choose(): falling back to %s", name)
        elif self._speaks():
            log.info("choose(): using %s", name)

    def _speaks(self) -> bool:
        return self._voter.rank == min(self._ranks, default=0)


def name_of(implementation: Any) -> str:
    """The same in every process, which `repr` is not."""
    while isinstance(implementation, functools.partial):
        implementation = implementation.func
    if isinstance(implementation, str):
        return printable(implementation, 80)
    name = getattr(implementation, "__qualname__", None) or type(implementation).__name__
    return printable(str(name).rpartition("<locals>.")[2], 80)


def _raise_if_fatal(result: Result, when: str) -> None:
    if result.is_fatal:
        raise CompileOnceError(
            f"choose() cannot go on: {when}, {result.against} failed for good with "
            f"{printable(result.reason, 600)}. That rank's own traceback has more."
        )


def _raise(error: Exception, title: str, lines: Sequence[str]) -> NoReturn:
    notes.add(error, notes.block(title, lines))
    notes.show(error)
    raise error


def _has_peers() -> bool:
    sizes = {os.environ.get(name, "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")}
    return groups.group_size() > 1 or sizes != {"1"}
