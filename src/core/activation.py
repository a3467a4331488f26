"""Starts every part of the library in one process, and stops them again."""

import atexit
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from . import patch_targets
from .background import BackgroundTasks
from .cache.stock_cache import mention_once
from .compilers.context import CompileContext, reset_context_after_fork, set_context
from .compilers.inductor import async_compile, cpp_kernels, spans
from .compilers.inductor.blocks import RepeatedBlocks
from .compilers.inductor.codecache import CodeCacheHooks
from .compilers.inductor.graphs import cache as graphs
from .compilers.inductor.graphs.support import note_if_unsupported
from .compilers.inductor.recompiles import RecompileMonitor
from .compilers.install import CompilerHooks
from .distributed import launcher, process_group
from .distributed.vote import Voter
from .entries.kinds import Home
from .exchange.membership import Membership
from .exchange.session import Session, SessionInfo
from .guards import ast_parse, extensions, fork, jit_caches, streaming
from .patches import Patches
from .recorder.phases import SETUP, Phases
from .recorder.stats import Stats
from .report import CompilerFigures, Figures, Report
from .reporting.advice import advice_for
from .reporting.progress import Progress
from .reporting.publisher import Publisher
from .reporting.start_clock import StartClock
from .settings import Settings
from .unnamed_steps import UnnamedSteps
from .utils import threads
from .utils.faults import Faults
from .utils.log import log
from .utils.text import plural
from .worker_env import WorkerEnv

if TYPE_CHECKING:
    from .warmup.passes import WarmUp

_STOCK_CACHE_S = 0.5
_THREADS_END_S = 1.0  # One that is still there is blocked on a store or a disk that does not answer.
_COMPILER_GUARD = ("hooking into the compilers", "each rank compiles for itself")


class Activation:
    """The active library in one process. All of the process's nested `Job` handles share it."""

    def __init__(self, settings: Settings, *, automatic_since: float | None = None) -> None:
        """For a program with no call of ours, `automatic_since` is the time from which its start is measured."""
        self.settings, self._automatic_since = settings, automatic_since
        self._start()

    @property
    def is_owner(self) -> bool:
        """False in a forked child, which holds a copy of the parent's activation and must not use its threads."""
        return self.is_open and self._pid == os.getpid()

    @property
    def _with_triton(self) -> CompileContext | None:
        return self.context if self.context and self.context.has_triton else None

    def _start(self) -> None:
        self.faults = Faults(strict=self.settings.strict)
        self.phases = Phases()
        self.context: CompileContext | None = None
        self._patches = Patches()
        self._recompiles, self._blocks = RecompileMonitor(self.phases, self.faults), RepeatedBlocks(self.faults)
        self._steps: UnnamedSteps | None = None
        self._clock: StartClock | None = None
        self._cleanup = contextlib.ExitStack()  # Closes what has been started, last first.
        self._background: BackgroundTasks | None = None
        self._pid = os.getpid()
        self._has_announced = self._has_given_size = self._is_silent = False
        self._summarised_figures: Figures | None = None
        self.is_open = True
        try:
            self._build()
        except BaseException:
            self._tear_down()
            raise

    def _build(self) -> None:
        settings, patches, faults = self.settings, self._patches, self.faults
        fork.install(patches, in_child=_after_fork)
        ast_parse.install(patches)
        streaming.install(patches, faults)
        extensions.install(patches, faults)
        compilers = CompilerHooks(settings, patches, faults)
        worker_env = None if (is_worker := _is_worker_of_a_rank()) else self._install(compilers)
        self._worker_env = worker_env
        self.stats = stats = Stats(worker_env.journal if worker_env else None, began_at=self._automatic_since)
        self._cleanup.callback(stats.counts)  # Reads the workers' journal before its folder is removed.
        self.membership = Membership(settings, faults, worker_env, listener=self)
        self._publisher = Publisher(settings, self.membership, stats, faults, self.figures)
        if is_worker:  # Its rank logs the opening line and the summary.
            self._has_announced = self._has_given_size = self._is_silent = True
            return
        with faults.guard(*_COMPILER_GUARD):
            if worker_env:
                self.context = CompileContext(worker_env, self.membership, stats, faults, self.phases)
                self.context.make_run_dir_again = functools.partial(self._make_run_dir_again, compilers)
                graphs.cache_of(self.context)  # Peers may ask for graphs before this rank has compiled one.
                set_context(self.context)
        with faults.guard("looking after the caches", "they are neither pruned nor archived"):
            self._background = BackgroundTasks(settings, compilers.placements, self.context, self.membership, faults)
            self._cleanup.callback(self._background.close)
        self._cleanup.callback(self.membership.disconnect)
        with faults.guard("hooking into Inductor's files", "they are not checked"):
            # After the hooks for graphs, so that a file is checked before those read it.
            CodeCacheHooks(patches, faults, stats, compilers.read_only_folder("Inductor"))
            cpp_kernels.install(patches)
            spans.install(patches, stats)
            self._recompiles.install(patches, on_frame=self._publisher.note_news)
            self._blocks.install(patches)
        with faults.guard("watching for the process group", "its store is joined at the first barrier"):
            process_group.watch(patches, on_init=self._on_group_init, on_destroy=self._on_group_destroy)
            if self._automatic_since is not None:
                self.membership.timeouts.watch_new_groups(patches, faults)
        self._clock = StartClock(stats, self._on_tick)
        self._cleanup.callback(self._clock.close)
        if self._automatic_since is not None:
            self._steps = UnnamedSteps(self._clock, stats.timeline, self.phases, self._long_timeouts)
            self._cleanup.callback(self._steps.close)
        patch_targets.tell_of_unknown_versions(patches.on_import, lambda: self.membership.rank == 0)
        self.join()
        atexit.register(self._at_exit)

    def _install(self, compilers: CompilerHooks) -> WorkerEnv | None:
        """Place all caches and patch the compilers. Returns `None` if kernels cannot be shared."""
        moved = jit_caches.install(self.settings, self._patches, self.faults)
        if parent := WorkerEnv.inherited():
            parent.note_rank()
            parent.restore_user_variables()
        set_context(None)
        with self.faults.guard(*_COMPILER_GUARD):
            compilers.install(share_of_cpus=lambda: self.membership.share_of_cpus())
        self._placements, self._stock_dir = compilers.placements | moved, compilers.stock_dir
        return compilers.worker_env

    def _make_run_dir_again(self, compilers: CompilerHooks) -> bool:
        was_deleted = bool(compilers.run_dir and compilers.run_dir.make_again_if_deleted())
        if was_deleted:
            self.membership.write_session_for_workers()
        return was_deleted

    def join(self, *, has_met_peers: bool = False) -> None:
        self.membership.join(has_met_peers=has_met_peers)
        if self.membership.session and not self._steps:  # The program may yet take over, with other places.
            self.announce()

    def on_connect(self, session: Session) -> None:
        if self.context:
            session.serve_node(self.context.cache.newest_names, self.context.cache.encoded)
            for reader in self.context.all_archives:
                reader.tell_peers()

    def announce(self) -> None:
        """Log the opening line once. It is put off until the rank is known or the first work arrives."""
        is_first, self._has_announced = not self._has_announced, True
        # Importing a package can start Triton before a launcher has said how many ranks there will be.
        gives_size = self.membership.knows_size and not self._has_given_size
        self._has_given_size |= gives_size
        if not (is_first or gives_size) or self.membership.rank != 0:
            return
        size = f" on {plural(self.membership.world_size, 'rank')}" * gives_size
        if not is_first:
            log.info("the job runs%s", size)
            return
        places = "; ".join(
            f"{name}'s cache is {place.folder}" + (f", as {place.wanted} {place.reason}" if place.reason else "")
            for name, place in self._placements.items()
        )
        if self.context and self.context.archives:
            places += f"; the archive is {self.context.describe_archives()}"
        if self.context and self.context.base_archives:
            places += f"; base archives: {', '.join(reader.location.name for reader in self.context.base_archives)}"
        what = "with no usable Triton, " + (
            "sharing other compilers' kernels" if self.context else "guarding forks only"
        )
        what = "sharing Triton kernels" if self._with_triton else what
        log.info("%s%s; %s", what, size, places)
        if self.context:
            self._cleanup.callback(Progress(self.stats).close)
            if self._stock_dir:  # On a thread, since it may be on a network mount that does not answer.
                mention = functools.partial(mention_once, self._stock_dir, self.context.root)
                threads.run("stock-cache", mention).wait(_STOCK_CACHE_S)

    def figures(self) -> Figures:
        context, clock = self.context, self._clock
        archive = next(iter(context.layers(Home.KERNELS)), None) if context else None
        so_far = self.stats.timeline.read().since(self.stats.timeline.began, "", "work")
        figures = dataclasses.replace(
            Figures.from_dict(counts := self.stats.counts()),
            compilers=CompilerFigures.in_counters(counts),
            late=tuple(self.phases.late),
            not_shared=tuple(context.not_shared) if context else (),
            not_archived=tuple(context.not_archived) if context else (),
            tuned_on_every_rank=tuple(context.tuned_on_every_rank) if context else (),
            starts=clock.starts() if clock else (),
            graph_misses=tuple(context.graph_misses) if context else (),
            tracing_s=so_far.tracing_s,
            lowering_s=so_far.lowering_s,
            working_s=so_far.working_s,
            waited_s=so_far.waiting_s,
            archive_miss=archive.why_missed(context.gpu) if context and archive else "",
            **self._recompiles.figures(),
        )
        has_lowered = any(start.lowering_s for start in figures.starts)
        has_archive = bool(context and (Home.GRAPHS if has_lowered else Home.KERNELS) in context.archives)
        advice = advice_for(figures, self.settings, has_archive=has_archive, block=self._blocks.found)
        return dataclasses.replace(figures, advice=advice)

    def _on_tick(self, is_due: bool, has_settled: bool) -> None:
        if self.context:
            self.context.check_run_dir()  # The rank's own thread may be waiting for workers that need the folder.
        if self._steps:
            self._steps.update()
        if has_settled:
            self.announce()
            self.note_unsupported()
        self._publisher.on_tick(is_due, has_settled)

    def report(self, *, fresh: bool = True) -> Report:
        if self._pid != os.getpid():
            return Report({})
        return self._publisher.report(self.figures(), fresh=fresh)

    def news(self) -> int:
        return self._publisher.news()

    def note_unsupported(self) -> None:
        """Call this after steps and at the end."""
        with self.faults.guard("checking the version of torch", "what it lacks is not reported"):
            patch_targets.warn_of_newer_torch(is_shown=self.membership.rank == 0)
            if context := self._with_triton:
                note_if_unsupported(context)

    @contextlib.contextmanager
    def scope(self, phase: str = SETUP, until: str = "step") -> Iterator[None]:
        """A block in which kernels are expected to compile, with collective timeouts stretched. It waits for no one."""
        self.join()
        self.announce()
        with self._long_timeouts(), self.phases.expecting_compiles():
            try:
                with self._clock.first_step(phase, until) if self._clock else contextlib.nullcontext():
                    yield
            finally:
                self._after_scope()

    def on_optimizer_step(self, optimizer: object) -> None:
        if self._steps and self.is_owner:
            with self.faults.guard("counting the optimizer's steps", "the summary comes later", can_raise=False):
                if self._steps.on_step(optimizer):
                    self.announce()
                    self.note_unsupported()
                    self._after_scope()
                    self._publisher.summarise_soon()

    def _after_scope(self) -> None:
        self._publisher.post()
        if self._background:
            self._background.start_archiving()

    @contextlib.contextmanager
    def _long_timeouts(self) -> Iterator[None]:
        stack = contextlib.ExitStack()
        try:
            with self.faults.guard("stretching collective timeouts", "they stay as they are"):
                if fixed_s := stack.enter_context(self.membership.timeouts.stretched(self.settings.barrier_timeout_s)):
                    warn = functools.partial(self._warn_of_timeout, fixed_s, self.stats.counts())
                    stack.callback(threads.run("timeout-warning", warn, after_s=fixed_s / 2).cancel)
            yield
        finally:
            with self.faults.guard("restoring collective timeouts", "they may stay long"):
                stack.close()

    def _warn_of_timeout(self, fixed_s: float, before: dict[str, float]) -> None:
        now = self.stats.counts()
        if now.get("busy") or now.get("compiled") != before.get("compiled"):
            self.faults.warn_once(
                "fixed timeout",
                f"kernels have been compiling for {fixed_s / 2:g} s, and this version of torch cannot stretch the "
                f"{fixed_s:g} s timeout of a process group. If a collective times out, raise "
                "init_process_group(timeout=...), which is DDPStrategy(timeout=...) or Composer's dist_timeout.",
            )

    def voter(self) -> Voter:
        membership, limit_s = self.membership, self.settings.barrier_timeout_s
        return Voter(self.faults, membership.rank, membership.client(), limit_s, membership.wait_timeout_s())

    def warm_up(self, warm_up: "WarmUp", ranks: Collection[int] | None = None) -> bool:
        with self.scope():
            (voter := self.voter()).check_ranks(ranks)
            callers = range(self.membership.world_size) if ranks is None else set(ranks)
            return warm_up.run(voter, callers, self.membership.ranks_on_these_cpus(), self._deferred_tuning)

    def _deferred_tuning(self) -> contextlib.AbstractContextManager[Sequence[object]]:
        if not (context := self._with_triton):
            return contextlib.nullcontext(())
        from .compilers.autotune.hooks import deferred_tuning

        return deferred_tuning(context)

    def explain(self, error: BaseException | None) -> None:
        """Add a diagnosis to a kernel's error. The launch hooks cannot, as they go after its first launch."""
        if error and self._with_triton:
            from .compilers.error_notes.explain import explain

            explain(error)

    def with_notes(self, attempt: Callable[[], Exception | None]) -> Exception | None:
        """Run `attempt`, and add a diagnosis to the error that it returns. Logging that is left to the caller."""
        if not self._with_triton:
            return attempt()
        from .compilers.error_notes.explain import collecting

        with collecting():
            self.explain(error := attempt())
        return error

    def close(self, *, failed: bool = False) -> None:
        try:
            if self.is_owner:
                if self._clock:
                    self._clock.close()
                if self.context:
                    self.context.close()
                if not self._is_silent:
                    self.note_unsupported()
                    self._leave(wait_for_peers=not failed)
        finally:
            self._tear_down()

    def hand_over(self) -> None:
        """Close for the program's own activation, with no word if there is nothing to tell."""
        if self.is_owner and not self._has_announced and not self.figures().working_s:
            self._is_silent = True
        self.close(failed=True)

    def _at_exit(self) -> None:
        # A process that only started the ranks, as under ddp_spawn, logs no summary.
        has_started_ranks = not self._worker_env or self._worker_env.has_started_ranks()
        self._is_silent = has_started_ranks and not (self._has_announced or self.membership.session)
        self.close()

    def _leave(self, *, wait_for_peers: bool) -> None:
        own = self.figures()
        if self._background:
            self._background.start_archiving()  # Now, while the other ranks can still upload their entries.
        if own == self._summarised_figures and not self.membership.session:
            return
        self._summarised_figures = own
        self.announce()
        self._publisher.post()
        self.membership.leave(own, wait_for_peers=wait_for_peers)
        report = self._publisher.report(own) if self.membership.rank == 0 else None
        if self._background:
            self._background.finish_archiving()
        if report:
            self._publisher.publish(report)
        self.membership.disconnect()

    def _tear_down(self) -> None:
        if self.is_owner:
            self._cleanup.close()
            threads.wait_until_ended(_THREADS_END_S)
        if self.is_open:
            self.is_open = False
            atexit.unregister(self._at_exit)
            with self.faults.guard("undoing a patch", "it stays, inert"), contextlib.ExitStack() as last:
                last.callback(set_context, None)
                self._patches.undo()

    def _on_group_init(self) -> None:
        if self.is_owner:
            self.join(has_met_peers=True)
            if self._steps:
                self._steps.begin_again()
        else:  # A child that was forked to be a rank, as by Lightning's ddp_fork.
            if self._worker_env:
                self._worker_env.note_rank()
            self._tear_down()
            self._start()

    def _on_group_destroy(self) -> None:
        """Leave a store that rank 0 hosts, or the next `init_process_group` would find its old keys."""
        session = self.membership.session
        if self.is_owner and session and session.rank_info != launcher.agent_store():
            self._leave(wait_for_peers=True)


def _after_fork() -> None:
    reset_context_after_fork()
    async_compile.after_fork()


def _is_worker_of_a_rank() -> bool:
    """A spawned worker may run the script's `activate()` again, with its parent's `RANK` and `MASTER_PORT`."""
    parent = WorkerEnv.inherited()
    session_info = SessionInfo.of_parent(parent) if parent else None
    return session_info is not None and session_info.rank_info == launcher.agent_store()
