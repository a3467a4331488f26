"""One call of Inductor's compiler for one graph: receive the graph from a peer, or lower it for all."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ....exchange.claims import Claims
from ....exchange.records import State
from ....shared_cache import JOB_ONLY, Build, EntryKey
from ....utils.log import log
from ...autotune import results
from ...context import CompileContext
from .. import bundles, compile_tasks
from ..pending_work import is_gpu_idle
from ..sources import identity_of
from ..watchdog import Watchdog
from . import backward, key
from .cache import GraphCache, entry_key, listed_name

Found = tuple[Any, dict[str, Any]]  # What Inductor's look-up returns: the graph or `None`, and facts for its logs.
_MAX_VARIANTS = 16


class _ThreadState(threading.local):
    """The innermost call of Inductor's compiler on this thread."""

    lowering: "Lowering | None" = None


_thread = _ThreadState()


def current() -> "Lowering | None":
    return _thread.lowering


def leave_to_every_rank(reason: str) -> None:
    """Call this before a collective in a lowering. The ranks that wait for the graph then lower it too."""
    if backward.is_early():
        raise backward.Done
    if lowering := current():
        lowering.note_not_shared(reason)
        lowering.end_claim(RuntimeError(reason))


def offer(context: CompileContext, graph_key: str, inputs: Sequence[Any]) -> None:
    """Tell the job that this node has a graph. Does not wait."""
    if claims := context.membership.claims():
        claims.offer(entry_key(graph_key, "", (claims.attempt, key.conditions(inputs), 0)).name)


@dataclasses.dataclass
class Lowering:
    """The state of that call. It holds the graph's claim from a miss until the graph is saved."""

    context: CompileContext
    graph: Any
    inputs: Sequence[Any]
    label: str
    graph_key: str | None = None  # Set if the graph may be shared.

    def __post_init__(self) -> None:
        self._cache = GraphCache.of(self.context)
        self._claim: tuple[Build, Watchdog] | None = None
        self._scope = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, _thread.lowering = _thread.lowering, self
        try:
            with self._scope:
                yield
        except BaseException as error:
            # An early lowering's error may come of its wrong guess, so the ranks that need the graph still share it.
            self.end_claim(None if backward.is_early() else error)
            raise
        finally:
            _thread.lowering = outer
            self.end_claim(RuntimeError("Inductor did not save the graph, or it is too large to send"))

    def begin_lowering(self) -> None:
        """No cache has the graph, so this rank generates its code."""
        self._scope.enter_context(compile_tasks.lowering(self.context, is_early=backward.is_early()))
        self._scope.enter_context(results.without_grace(self.context))

    def note_not_shared(self, reason: str) -> None:
        if reason not in self.context.not_shared:
            self.context.not_shared.append(reason)
            if self.context.membership.rank == 0:
                log.info("graphs are not shared, as %s", reason)

    def before_look_up(self) -> None:
        assert self.graph_key
        self._cache.node_cache.ignore_present(self.graph_key)

    def claim_early(self, claims: Claims) -> None:
        """Leaves the early lowering, unless no one has the graph or is lowering it."""
        assert self.graph_key
        is_listed = claims.is_listed(listed_name(self.graph_key))
        if is_listed or not is_gpu_idle() or not (build := self._cache.try_claim(self._entry_key(claims, 0))):
            raise backward.Done
        self._hold(build)

    def receive_or_claim(self, claims: Claims, look_up: Callable[[], Found]) -> Found | None:
        """For after a miss. Returns `None` if this rank is to lower the graph."""
        assert self.graph_key
        if claims.is_listed(listed_name(self.graph_key)):
            claims.wait_for_offer(self._entry_key(claims, 0).name)
        may_claim = is_gpu_idle()
        if may_claim:
            self._split_tuning(claims)
        for variant in range(_MAX_VARIANTS):  # The job's graph may have guards that this rank's shapes do not meet.
            name, has_waited = self._entry_key(claims, variant), False
            outcome: object = self._cache.try_claim(name) if may_claim else None
            if not outcome:
                (state,) = self._cache.states([name])
                if not may_claim and state in (State.OPEN, State.FAILED):
                    break
                has_waited = state is State.CLAIMED
                if has_waited and claims.count(name.name) == 1 and may_claim and backward.can_go_first():
                    raise backward.GoFirst
                with compile_tasks.helping(self.context), claims.without_grace():
                    outcome = self._cache.get_or_claim(name)
            if isinstance(outcome, Build):
                if may_claim or is_gpu_idle():
                    self._hold(outcome)
                else:
                    outcome.abandon()
                break
            self.before_look_up()
            with bundles.from_a_peer():
                found = look_up()
            if found[0] is not None:
                self.context.stats.add("graphs_received")
                return found
            if has_waited:  # To wait again could take longer than lowering does.
                break
        return None

    def publish(self) -> None:
        """Call this once Inductor has saved the graph."""
        if not self._claim:
            return
        build, watchdog = self._claim
        watchdog.stop()
        if entry := self._cache.node_cache.read(build.key.name):
            claims = self.context.membership.claims() if build.holds_claim else None
            # With a key for each device, no other rank may ever ask for it.
            if claims and (claims.count(build.key.name, 0) or backward.is_ahead_of_forward()):
                build.publish(entry.files)
            else:
                build.offer()

    def end_claim(self, error: BaseException | None) -> None:
        if claim := self._claim:
            self._claim = None
            claim[1].stop()
            claim[0].abandon(error)

    def _hold(self, build: Build) -> None:
        with build.abandoned_on_error():
            self._claim = build, Watchdog(self.context, build, gives_up=True)

    def _entry_key(self, claims: Claims, variant: int) -> EntryKey:
        assert self.graph_key
        return entry_key(self.graph_key, self.label, (claims.attempt, key.conditions(self.inputs), variant))

    def _split_tuning(self, claims: Claims) -> None:
        """Under `max_autotune`, ranks wait for each other's timings even if their keys differ by device.

        So the second rank to get here begins with the backward. The others lower theirs right after the forward, when
        they would wait for that rank in a collective.
        """
        config = sys.modules["torch._inductor.config"]
        if (config.max_autotune or config.max_autotune_gemm) and backward.can_go_first():
            shapes = [(each.shape, each.dtype) for each in self.inputs if hasattr(each, "shape")]
            name = f"{JOB_ONLY}forward-{identity_of(f'{claims.attempt}{self.graph.graph}{shapes}')}"
            if claims.count(name) == 2:
                raise backward.GoFirst
            backward.lower_after_forward_if(lambda: self._has_split(claims, name))

    def _has_split(self, claims: Claims, name: str) -> bool:
        with self.context.faults.guard("lowering a backward graph early", "it is lowered when it is needed"):
            return claims.count(name, 0) >= 2
        return False
