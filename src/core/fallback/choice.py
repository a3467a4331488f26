"""Finds the first of several implementations that works on every rank."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from torch import nn

from ..diagnosis import notes
from ..distributed import process_group
from ..distributed.barrier import ABSENT_TIMEOUT_S
from ..distributed.vote import Vote, Voter, VoteResult, next_vote_key
from ..errors import CompileOnceError
from ..utils.log import describe, log, printable
from ..utils.text import format_ranks
from .probe import has_lost_context, run_probe, save_state

_T = TypeVar("_T")
_Attempt = Callable[[], Exception | None]  # Runs one probe, and returns its error.


def check_arguments(implementations: Sequence[object], probe: object, preserve: object) -> None:
    if not implementations or not callable(probe):
        raise CompileOnceError(
            f"choose() was given {len(implementations)} implementations and probe={probe!r:.60}, but expects at "
            "least one, and a function that runs one: job.choose(fast, safe, probe=lambda f: f(q, k, v))"
        )
    if not isinstance(preserve, list | tuple):
        raise CompileOnceError(f"preserve={preserve!r:.60} cannot be used: expected a list, as in preserve=[model]")


def choose(
    implementations: Sequence[_T],
    probe: Callable[[_T], object],
    preserve: Sequence[object],
    ranks: Collection[int] | None,
    voter: Voter,
    ranks_on_host: int = 1,
    with_notes: Callable[[_Attempt], Exception | None] = lambda attempt: attempt(),
) -> _T:
    """`with_notes` runs one attempt, and adds a note to the error that the attempt returns."""
    voter.check_ranks(ranks)
    owners = (getattr(each, "__self__", each) for each in implementations)
    kept = [*(each for each in owners if isinstance(each, nn.Module)), *preserve]
    choice = _Choice(voter, implementations, ranks)
    state = choice.prepare(lambda: save_state(kept, ranks_on_host))
    chosen: _T = choice.pick(lambda each: with_notes(lambda: run_probe(functools.partial(probe, each), state)))
    return chosen


class _Choice:
    """One rank's part in one call of `choose()`: a vote before the first probe, and one after each."""

    def __init__(self, voter: Voter, implementations: Sequence[Any], ranks: Collection[int] | None) -> None:
        self._voter, self._implementations = voter, implementations
        self._names = [name_of(each) for each in implementations]
        self._ranks = sorted(range(voter.client.world_size if voter.client else 0) if ranks is None else set(ranks))
        self._absent_timeout_s = voter.absent_timeout_s
        self._is_first_rank = voter.rank == min(self._ranks, default=0)
        self._is_agreed = False
        self._failures: list[str] = []
        self._key = None
        with self._guard():
            self._key = next_vote_key(voter.client, self._names, self._ranks) if voter.client else None

    def prepare(self, save: Callable[[], _T]) -> _T:
        """Save the state, and wait until all have. A probe may run collectives, so all ranks start it or none does."""
        voter, vote, result = self._voter, None, VoteResult()
        with self._guard():
            if voter.client and self._key:
                vote = Vote(voter.client, f"{self._key}/ready", self._ranks)
        with self._aborting(vote):
            state = save()
        with self._guard():
            if vote:
                vote.cast()
                result = vote.wait(f"try {self._names[0]}", voter.timeout_s, self._absent_timeout_s)
        _raise_if_fatal(result, "before the first probe")
        if result.missing:
            self._absent_timeout_s = min(self._absent_timeout_s, ABSENT_TIMEOUT_S)
        return state

    def pick(self, try_out: Callable[[Any], Exception | None]) -> Any:
        key, error = self._key, None
        for index, (name, implementation) in enumerate(zip(self._names, self._implementations, strict=True)):
            result, error = self._vote(name, key and f"{key}/{index}", functools.partial(try_out, implementation))
            _raise_if_fatal(result, f"while trying {name}")
            if result.against:
                self._log_failure(name, result, error)
            elif error:
                lines = ["Ranks must not run different code. Raise wait_timeout_s, so that they wait for this one."]
                _raise(error, f"The other ranks chose {name} before rank {self._voter.rank} had tried it.", lines)
            else:
                self._announce(name)
                return implementation
        title = "No implementation given to choose() works on every rank:"
        if error:
            _raise(error, title, self._failures)
        raise CompileOnceError("\n  ".join([title, *self._failures]))

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self._voter.faults.guard("agreeing on an implementation", "this rank decides alone")

    def _vote(self, name: str, key: str | None, attempt: _Attempt) -> tuple[VoteResult, Exception | None]:
        voter, vote = self._voter, None
        with self._guard():
            if voter.client and key:
                vote = Vote(voter.client, key, self._ranks)
                if (decided := vote.result()) and decided.against:
                    self._is_agreed = True
                    return decided, None
        with self._aborting(vote):
            if (error := attempt()) and has_lost_context(error):
                lines = ["Nothing can run on this GPU until the process restarts, so there is no falling back."]
                _raise(error, f"Trying {name} left the CUDA context of rank {voter.rank} unusable.", lines)
        self._is_agreed = False
        with self._guard():
            if vote:
                vote.cast(describe(error) if error else None)
                result = vote.wait(f"try {name}", voter.timeout_s, self._absent_timeout_s)
                self._is_agreed = True
                if result.missing:
                    self._go_on_without(name, result.missing)
                return result, error
        return VoteResult(format_ranks([voter.rank]), voter.rank, describe(error)) if error else VoteResult(), error

    @contextlib.contextmanager
    def _aborting(self, vote: Vote | None) -> Iterator[None]:
        try:
            yield
        except BaseException as fatal:
            with self._voter.faults.guard("posting a failure", "peers wait for their deadline", report_loss=False):
                if vote:
                    vote.abort(describe(fatal))
            raise

    def _go_on_without(self, name: str, missing: str) -> None:
        self._absent_timeout_s = min(self._absent_timeout_s, ABSENT_TIMEOUT_S)
        log.warning(
            "choose(): %s did not try %s in time, and will be held to what the others decide; rank %d goes on. "
            "If only some ranks call choose(), pass ranks=.",
            *(printable(missing), name, self._voter.rank),
        )

    def _log_failure(self, name: str, result: VoteResult, error: Exception | None) -> None:
        self._failures.append(failure := printable(f"{name} failed on {result.against} with {result.reason}", 800))
        if result.first == self._voter.rank and error:
            log.warning("%s", "\n".join([f"choose(): {failure}", *notes.ours(error)]))
        elif self._is_first_rank:
            log.warning("choose(): %s", failure)

    def _announce(self, name: str) -> None:
        if self._failures and not self._is_agreed and process_group.has_peers():
            log.warning("choose(): rank %d uses %s, with no store to tell the other ranks", self._voter.rank, name)
        elif self._is_first_rank and self._failures:
            log.warning("choose(): falling back to %s", name)
        elif self._is_first_rank:
            log.info("choose(): using %s", name)


def name_of(implementation: Any) -> str:
    """The same in every process, which `repr` is not."""
    while isinstance(implementation, functools.partial):
        implementation = implementation.func
    if isinstance(implementation, str):
        return printable(implementation, 80)
    name = getattr(implementation, "__qualname__", None) or type(implementation).__name__
    return printable(str(name).rpartition("<locals>.")[2], 80)


def _raise_if_fatal(result: VoteResult, when: str) -> None:
    if result.is_fatal:
        raise CompileOnceError(
            f"choose() cannot go on: {when}, {result.against} failed for good with "
            f"{printable(result.reason, 600)}. That rank's own traceback has more."
        )


def _raise(error: Exception, title: str, lines: Sequence[str]) -> NoReturn:
    notes.add(error, notes.block(title, lines))
    notes.show(error)
    raise error
