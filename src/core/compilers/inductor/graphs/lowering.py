"""The way of one graph, which is one call of Inductor's compiler. The hooks in `hooks.py` call these in order.

1. `set_key` names the graph, if it is plain.
2. `find` looks on the node, in the archive and among the peers. If no one has the graph, this rank claims it.
3. `begin_lowering` lets the other ranks compile its kernels while Inductor generates them.
4. `record` and `publish` hand the saved graph to the ranks that wait.
5. `running`, which is around all of these, ends the claim if nothing else has.
"""

import contextlib
import dataclasses
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ....cache.graph_record import GraphRecord
from ....entries import Build, Entry, EntryKey, State
from ....recorder.stats import Event
from ....utils.log import log, printable
from ... import verify
from ...context import CompileContext
from ...watchdog import Watchdog
from .. import compile_tasks
from ..pending_work import is_gpu_idle
from . import backward, best_configs, cache, comparison, demand, donated_buffers, folder, miss_reasons, naming
from .cache import Found
from .folder import GraphFile
from .moving.key import MakeKey, key_of_entry
from .name import GraphName
from .plain import NotPlain, rank_use

_MAX_MISSES = 20

LookUp = Callable[[], Found]


class _ThreadState(threading.local):
    """The innermost call of Inductor's compiler on this thread."""

    lowering: "Lowering | None" = None


_thread = _ThreadState()


def current() -> "Lowering | None":
    return _thread.lowering


def leave_to_every_rank(reason: str) -> None:
    """Call this when a lowering turns out not to be plain. The ranks that wait for the graph then lower it too."""
    if backward.is_early():
        raise backward.Done
    if lowering := current():
        lowering.name = lowering.entry = None
        lowering.note_not_shared(reason)
        lowering.end_claim(RuntimeError(reason))


@dataclasses.dataclass
class Lowering:
    """The state of that call. It holds the graph's claim from a miss until the graph is saved."""

    context: CompileContext
    graph: Any
    inputs: Sequence[Any]
    options: Mapping[str, Any]
    key: str | None = None  # torch's, if the look-up is ours to make.
    name: GraphName | None = None  # Set while the graph is plain.
    entry: str | None = None  # Under which the graph that was loaded, or is being lowered, is passed on.

    key_lines: Sequence[str] = ()  # torch's account of its key. With none, `why_uncached` says why.
    why_uncached: str = "Inductor's graph cache is off"

    def __post_init__(self) -> None:
        direction = "backward" if self.options.get("is_backward") else "forward"
        self.label = printable(f"the {direction} graph of {miss_reasons.function_of(self.graph)}")
        self._build: Build | None = None
        self._make_key: MakeKey | None = None
        self._entry_key: str | None = None
        self._why_missed = self._why_not_shared = ""
        self._cache, self._peers = cache.cache_of(self.context), self.context.peers
        self._claim: tuple[Build, Watchdog] | None = None
        self._scope = contextlib.ExitStack()
        self._began_at = time.monotonic()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, _thread.lowering = _thread.lowering, self
        with self._scope:
            try:
                yield
                self._count_if_unclaimed()
            except BaseException as error:
                # An early lowering's error may come of a wrong guess, so the ranks that need the graph still share it.
                self.end_claim(None if backward.is_early() else error)
                raise
            finally:
                _thread.lowering = outer
                self.end_claim(RuntimeError("Inductor did not save the graph, or it is too large to send"))

    def set_key(self, key: str, make_key: MakeKey) -> None:
        try:
            if self.context.settings.share_graphs:
                self.name = naming.of_graph(key, self.graph, self.options)
        except NotPlain as reason:
            self.note_not_shared(str(reason))
        self.key, self._make_key = key, make_key

    def find(self, look_up: LookUp) -> Found:
        """The graph, or a miss after which this rank lowers it."""
        assert self.key
        if self.context.settings.verify:
            if self.name:
                self._entry_key = key_of_entry(self.name, self._make_key)  # Lowering changes the graph.
            return None, {}
        if found := self._load(cache.files_for(self.context, self.key, self.name), look_up):
            return found
        if found := self._load(self._old_files(), look_up):
            return found
        remote = self._look_up_remote(look_up)
        if remote[0] is not None or not self.name:
            return remote
        has_peers = self._peers.are_connected()
        with self._unless_immovable():
            # The archive comes first. A rank that saw the graph claimed for that would lower the backward meanwhile.
            if (cache.can_be_restored(self.context) or not has_peers) and (found := self._restore(look_up)):
                return found
            if has_peers and (found := self._receive_or_claim(look_up)):
                return found
        return remote

    def claim_early(self, look_up: LookUp) -> Found:
        """A miss. Leaves the early lowering instead if anyone has the graph, or is lowering it."""
        if not (self.key and self.name and self._peers.are_connected()):
            raise backward.Done
        if any(cache.files_for(self.context, self.key, self.name)):
            raise backward.Done
        key = self._variant(0)
        build = self._cache.try_claim(key, self._scope) if is_gpu_idle() else None
        if not build:
            raise backward.Done
        wanted, leave = demand.Demand(self._peers, key.name), backward.leaver()
        self._hold(build, on_tick=lambda: leave() if wanted.has_ended() else None)
        remote = self._look_up_remote(look_up)
        if remote[0] is not None:
            raise backward.Done
        return remote

    def begin_lowering(self) -> None:
        """No cache has the graph, so this rank generates its code."""
        self._began_at = time.monotonic()
        self._note_miss()
        self._scope.enter_context(compile_tasks.lowering(self.context, is_early=backward.is_early()))
        self._scope.enter_context(self.context.peers.without_grace())
        if self.name:
            self._scope.enter_context(rank_use.watching(lambda use: leave_to_every_rank(f"lowering one {use}")))

    def compare_or_claim(self, lowered: Any) -> bool:
        """For `verify`, after lowering. Returns `False` if there is no other graph, so that this one is the job's."""
        assert self.name
        with self._unless_immovable():
            for key in self._variants():
                outcome = self._cache.get_or_claim(key, self._scope)
                if isinstance(outcome, Build):
                    self._hold(outcome, on_tick=lambda: None)
                    return False
                file = self._file_of(key, outcome)
                received = pickle.loads(file.data)
                if comparison.guards_hold(received, self.inputs):
                    same_sizes = bool(file.record and file.record.sizes == str(self.name.sizes))
                    own, theirs = (comparison.of_graph(each, same_sizes=same_sizes) for each in (lowered, received))
                    verify.compare(self.context, key, own, theirs)
                    return True
        return False

    def record(self) -> GraphRecord | None:
        """For the graph that Inductor is about to save."""
        if self._claim:
            build, watchdog = self._claim
            watchdog.stop()
            if not build.holds_claim:  # It or a peer was blocked or failed, as in a collective that we did not see.
                self.entry = None
        if not self.name:
            return None
        cost_s = time.monotonic() - self._began_at
        return GraphRecord(str(self.name), self.entry, str(self.name.sizes), cost_s=cost_s, gpu=self.name.gpu)

    def publish(self, lowered: Any) -> None:
        """Call this once Inductor has saved the graph."""
        assert self.key
        if self.entry:
            cache.store_as_entry(self.key, self.entry)
        if self.entry and cache.is_archived(self.context):
            best_configs.expect(self.context, self.entry, self.key, lowered)
        if not self._claim:
            if self.entry:
                cache.keep_for_later_jobs(self.context, cache.entry_key(self.entry, self.label))
            return
        build = self._claim[0]
        saved = self._cache.on_node(build.key) if self.entry else None
        is_awaited = self._peers.count(build.key.name, 0) > 0 or backward.is_early()
        if saved and (is_awaited or cache.is_archived(self.context)):
            build.publish(saved.files)
        elif saved or not self.entry:  # It may be that no other rank ever asks for it.
            build.offer()

    def end_claim(self, error: BaseException | None) -> None:
        if claim := self._claim:
            self._claim = None
            claim[1].stop()
            claim[0].abandon(error)

    def note_not_shared(self, reason: str) -> None:
        context, self._why_not_shared = self.context, reason
        could_share = context.settings.share_graphs and (cache.can_be_restored(context) or self._peers.are_connected())
        if could_share and reason not in context.not_shared:
            context.not_shared.append(reason)
            if context.rank == 0:
                log.info("graphs are not shared, as %s", reason)

    def _note_miss(self) -> None:
        context, why = self.context, self.why_uncached
        if context.settings.verify:
            why = "verify is on"
        elif self.key_lines:
            why = miss_reasons.why_missed(context.root, self.label, self.key_lines, str(self.name))
            if why == miss_reasons.NEVER_SEEN and self._why_not_shared:
                why = f"this node had never lowered it, and it is not shared, as {self._why_not_shared}"
        self._why_missed = why
        if self._build:
            self._build.why = why
        line = printable(f"{self.label} was lowered, as {why}", 600)
        log.debug("%s", line)
        if line not in context.graph_misses and len(context.graph_misses) < _MAX_MISSES:
            context.graph_misses.append(line)

    def _count_if_unclaimed(self) -> None:
        if self._why_missed and not (self._build and self._build.is_counted):
            seconds = time.monotonic() - self._began_at
            self.context.stats.add("lowered")
            self.context.stats.record(Event("lowered", self.label, self.entry or "", seconds, why=self._why_missed))

    def _load(self, files: Iterable[GraphFile], look_up: LookUp) -> Found | None:
        assert self.key
        loaded = cache.load_graph(self.context, self.key, files, look_up, self.label)
        if loaded is None:
            return None
        self.entry = loaded[1].entry
        return loaded[0]

    def _old_files(self) -> Iterable[GraphFile]:
        if not (self.key and self.name and self.name.may_use_old):
            return ()
        old_key = donated_buffers.key_in_version_1(self.key) if self.options.get("is_backward") else self.key
        return cache.old_files(self.context, self.key, str(self.name), old_key)

    def _load_entry(self, key: EntryKey, entry: Entry, look_up: LookUp) -> Found | None:
        assert self.key
        folder.keep_copy(self.key, file := self._file_of(key, entry))
        return self._load([file], look_up)

    def _file_of(self, key: EntryKey, entry: Entry) -> GraphFile:
        assert self.key and self.name
        return cache.on_this_device(GraphFile.of_entry(key.name, entry.files), self.key, str(self.name), self.name.gpu)

    @contextlib.contextmanager
    def _unless_immovable(self) -> Iterator[None]:
        """If the job's graph cannot be moved to this rank's device, the block ends, and the rank keeps to its own."""
        try:
            yield
        except NotPlain as reason:
            leave_to_every_rank(str(reason))

    def _look_up_remote(self, look_up: LookUp) -> Found:
        """With nothing on the node to find, Inductor asks the user's remote cache, if there is one."""
        assert self.key
        with folder.showing_only(self.key, None, self.context.run_dir):
            return look_up()

    def _restore(self, look_up: LookUp) -> Found | None:
        """Takes a graph that is ready, and never waits for a lowering."""
        for key in self._variants():
            entry = self._cache.get(key)
            if entry is None:
                return None
            if found := self._load_entry(key, entry, look_up):
                return found
        return None

    def _receive_or_claim(self, look_up: LookUp) -> Found | None:
        """Returns `None` if this rank is to lower the graph."""
        may_claim = is_gpu_idle()  # Otherwise the GPU may be waiting for a peer, which would then wait for our claim.
        variants = self._variants()
        for key in variants:
            build = self._cache.try_claim(key, self._scope) if may_claim else None
            state = State.OPEN if build else self._cache.states([key])[0]
            outcome = build or self._wait_for(key, state, may_claim)
            if isinstance(outcome, Build):
                self._hold(outcome, on_tick=demand.work_reporter(self.context))
            if not isinstance(outcome, Entry):
                return None
            if found := self._load_entry(key, outcome, look_up):
                return found
            if state is State.CLAIMED:  # Its guards did not hold. To wait again could take longer than lowering does.
                next(variants, None)  # What this rank lowers is the next variant.
                return None
        return None

    def _wait_for(self, key: EntryKey, state: State, may_claim: bool) -> Entry | Build | None:
        """`None` if no one delivers the graph, and this rank must not hold its claim."""
        is_first_waiter = state is State.CLAIMED and self._peers.is_among_first(key.name, 1)
        if is_first_waiter and may_claim and backward.can_go_first():
            raise backward.GoFirst
        if not may_claim and state in (State.OPEN, State.FAILED):
            return self._cache.get(key)
        with compile_tasks.helping(self.context), self._peers.without_grace():
            outcome = self._cache.get_or_claim(key, self._scope)
        if isinstance(outcome, Build) and not (may_claim or is_gpu_idle()):
            outcome.abandon()
            return None
        return outcome

    def _hold(self, build: Build, on_tick: Callable[[], None]) -> None:
        self._build = build
        self._claim = build, Watchdog(self.context, build, gives_up=True, on_tick=on_tick)

    def _variants(self) -> Iterator[EntryKey]:
        """The job's graph may have guards that this rank's shapes do not meet. Past the last, it stays on the node."""
        yield from map(self._variant, range(cache.MAX_VARIANTS))
        self.entry = None

    def _variant(self, number: int) -> EntryKey:
        assert self.name
        self._entry_key = self._entry_key or key_of_entry(self.name, self._make_key)
        self.entry = self.name.entry(self._entry_key, number)
        return cache.entry_key(self.entry, self.label)
