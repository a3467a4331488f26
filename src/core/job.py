"""`activate()` and the `Job` that it returns."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from . import settings as settings_module
from .errors import CompileOnceError
from .faults import Faults
from .log import describe, log, printable
from .report import Report
from .settings import Settings, function_takes

if TYPE_CHECKING:
    from .activation import Activation
    from .warmup.passes import WarmUp

MAX_NAME = 200

_T = TypeVar("_T")
_outermost: "Job | None" = None


@function_takes(Settings)
def activate(**keywords: Any) -> "Job":
    """Start compiling each Triton kernel once per job, until the returned job is closed or the process ends.

    Call it before the model is built, and before or after `init_process_group`. The keywords are the fields of
    `Settings`. Activations nest: the outermost one owns the hooks and the settings.
    """
    global _outermost
    settings = settings_module.resolve(keywords)
    if _outermost and _outermost._activation and not _outermost.closed:
        if _outermost._activation.is_owner:
            _warn_of_ignored(settings_module.validate(keywords), settings, _outermost.settings)
            return Job(_outermost.settings, _outermost._activation, owns=False)
        _outermost.close()  # A copy, inherited by a fork.
    settings_module.warn_of_unknown_variables()
    if settings.disable:
        return Job(settings, None, owns=False)
    from .activation import Activation

    _outermost = Job(settings, Activation(settings), owns=True)
    return _outermost


def _warn_of_ignored(keywords: dict[str, Any], asked: Settings, in_force: Settings) -> None:
    for name in keywords:
        if getattr(asked, name) != getattr(in_force, name):
            log.warning(
                "%s=%r is ignored, since an outer activation has %s=%r. Give it to the first activate() or callback.",
                *(name, getattr(asked, name), name, getattr(in_force, name)),
            )


class Job:
    """A handle on the active library. Get one from `activate()`; as a context manager, it closes on exit."""

    def __init__(self, settings: Settings, activation: "Activation | None", *, owns: bool) -> None:
        self.settings = settings
        self._activation = activation
        self._owns = owns
        self._last_report: Report | None = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._explain(error)
        finally:
            self._close(failed=error is not None)

    @property
    def closed(self) -> bool:
        """True once this handle, or the outermost one, has been closed."""
        return self._last_report is not None or bool(self._activation and not self._activation.is_open)

    @property
    def _live(self) -> "Activation | None":
        return self._activation if self._activation and self._activation.is_owner and not self.closed else None

    @contextlib.contextmanager
    def barrier(self, name: str) -> Iterator[None]:
        """A scope for work that compiles, which the ranks leave together.

        Entering never blocks. Leaving waits up to `barrier_timeout_s` for ranks that entered and a few seconds for
        any that did not, then names the missing and goes on. Collective timeouts are stretched inside.
        """
        _check_name(name, "barrier")
        if not (live := self._live):
            yield
            return
        from .exchange.barrier import Visit

        with live.scope(), contextlib.ExitStack() as on_exit:
            link = live.membership.link()
            visit = on_exit.enter_context(contextlib.closing(Visit(link, name))) if link else None
            try:
                yield
            except BaseException as error:
                self._explain(error)
                with live.faults.shield("posting a failure", "peers wait for their deadline", report_loss=False):
                    if visit:
                        visit.fail(describe(error))
                raise
            live.check_graphs()
            live.membership.post(live.figures())
            with live.faults.shield("the barrier", "this rank goes on without waiting"):
                if visit and live.membership.link() and (trouble := visit.leave(self.settings.barrier_timeout_s)):
                    log.warning("barrier %r: %s; rank %d goes on", name, printable(trouble, 600), live.membership.rank)
        live.phases.enter(name, None)

    @contextlib.contextmanager
    def step(self, phase: str, number: int, *, first: bool = False) -> Iterator[None]:
        """Name the step that runs in the block, so that a late compile is reported with it. Never waits.

        The first step of each phase, and any with `first=True`, is expected to compile: collective timeouts are
        stretched for it.
        """
        _check_name(phase, "phase")
        if not (live := self._live):
            yield
            return
        with live.scope() if live.phases.enter(phase, number) or first else contextlib.nullcontext():
            try:
                yield
            except Exception as error:
                self._explain(error)
                raise
            live.check_graphs()

    def warm_up(self, step: Callable[[], object], *modules: object, ranks: Collection[int] | None = None) -> bool:
        """Rehearse `step`, a forward and backward pass, so that all its kernels compile at once.

        `step` may be called twice, with no gradient sync. Afterwards the RNG streams are as they were, and so are
        the `modules`: their parameters, buffers, gradients and attributes. Pass the model as it is wrapped; tensors,
        generators and other objects that the step changes may be passed too. If only some ranks make the call,
        `ranks` lists them. Gives `False` on all of them, and logs why, if one cannot do this safely. An error in `step`
        is raised unchanged.
        """
        import torch

        from .warmup.passes import WarmUp

        if not callable(step) or isinstance(step, torch.nn.Module) or not modules:
            raise CompileOnceError(
                f"warm_up() was given {type(step).__name__} and {len(modules)} modules, but expects a function with no "
                "arguments and then the modules that it runs: job.warm_up(lambda: model(x).sum().backward(), model)"
            )
        return self._warm_up(WarmUp(step, modules), ranks)

    def choose(
        self,
        *implementations: _T,
        probe: Callable[[_T], object],
        preserve: Sequence[object] = (),
        ranks: Collection[int] | None = None,
    ) -> _T:
        """The first of the `implementations` that works on every rank. Each rank calls this, at set-up.

        `probe(implementation)` runs a forward pass and gives its output, from which the backward pass is run. RNG
        streams and gradients are left as they were, and so are implementations that are modules, and the objects in
        `preserve`. If only some ranks make the call, `ranks` lists them. Raises if nothing works everywhere, or if a
        probe leaves the CUDA context unusable.
        """
        import torch

        from .diagnosis import choice, probing
        from .exchange import groups
        from .exchange.vote import Voter

        if not implementations or not callable(probe):
            raise CompileOnceError(
                f"choose() was given {len(implementations)} implementations and probe={probe!r:.60}, but expects at "
                "least one, and a function that runs one: job.choose(fast, safe, probe=lambda f: f(q, k, v))"
            )
        if not isinstance(preserve, list | tuple):
            raise CompileOnceError(f"preserve={preserve!r:.60} cannot be used: expected a list, as in preserve=[model]")
        owners = (getattr(each, "__self__", each) for each in implementations)
        kept = [*(each for each in owners if isinstance(each, torch.nn.Module)), *preserve]
        live = self._live
        with live.scope() if live else contextlib.nullcontext():
            if live:
                voter = live.voter()
            else:
                rank = groups.group_rank()
                voter = Voter(Faults(strict=self.settings.strict), groups.guess_rank() if rank is None else rank)
            _check_ranks(ranks, voter.rank, voter.link.seat.world_size if voter.link else None)
            ranks_on_host = live.membership.ranks_on_these_cpus() if live else 1
            election = choice.Choice(voter, implementations, ranks)
            rehearsal = election.prepare(functools.partial(probing.prepare, kept, ranks_on_host))

            def try_out(implementation: _T) -> Exception | None:
                with self._quietly():
                    error = probing.try_out(functools.partial(probe, implementation), rehearsal)
                    self._explain(error)
                return error

            chosen: _T = election.make(try_out)
            return chosen

    def report(self) -> Report:
        """The figures of all ranks so far. Not a collective: other ranks post theirs as they leave a scope."""
        if self._last_report is not None:
            return self._last_report
        return self._activation.report() if self._activation else Report({})

    def close(self) -> None:
        """End this activation. Closing the outermost one undoes every patch, or makes it inert."""
        self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        if self._last_report is None:
            if self._owns and self._activation:
                self._activation.close(failed=failed)
            self._last_report = self._activation.report(fresh=False) if self._activation else Report({})

    def _explain(self, error: BaseException | None) -> None:
        """No hook is left on a kernel that has launched once, so the error of a later launch gets its note here."""
        if error and (live := self._live) and live.shop:
            from .compilers.explain import explain

            explain(error)

    def _quietly(self) -> contextlib.AbstractContextManager[object]:
        """For errors whose notes the caller will log."""
        if not ((live := self._live) and live.shop):
            return contextlib.nullcontext()
        from .compilers.explain import collecting

        return collecting()

    def _warm_up(self, warm_up: "WarmUp", ranks: Collection[int] | None = None) -> bool:
        if not (live := self._live):
            return False
        with live.scope():
            voter, members = live.voter(), live.membership
            _check_ranks(ranks, voter.rank, voter.link.seat.world_size if voter.link else None)
            callers = range(members.world_size) if ranks is None else set(ranks)
            return warm_up.run(voter, callers, members.ranks_on_these_cpus(), live.scouting)

    def _skip_warm_up(self, reason: str) -> None:
        """Only for a reason that every rank has, since the others are not told."""
        if live := self._live:
            live.faults.warn_once(("warm-up", reason), f"the warm-up is skipped: {reason}")


def _check_ranks(ranks: object, own: int, world_size: int | None) -> None:
    if ranks is None:
        return
    numbers = list(ranks) if isinstance(ranks, Collection) else []
    if own not in numbers or not all(type(n) is int and 0 <= n < (world_size or math.inf) for n in numbers):
        raise CompileOnceError(
            f"ranks={ranks!r:.60} cannot be used: expected the global ranks that make this call, with this one, {own}, "
            "among them, as in dist.get_process_group_ranks(group). Leave it out if every rank does."
        )


def _check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise CompileOnceError(f"{name!r:.60} cannot name a {what}: expected 1 to {MAX_NAME} characters, as in 'train'")
