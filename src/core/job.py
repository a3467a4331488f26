"""`activate()` and the `Job` that it returns."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from . import auto
from . import settings as settings_module
from .errors import CompileOnceError
from .report import Report
from .settings import Settings, function_takes, shown
from .utils.faults import Faults
from .utils.log import describe, log, printable

if TYPE_CHECKING:
    from .activation import Activation

MAX_NAME = 200

_T = TypeVar("_T")
_outermost: "Job | None" = None


@function_takes(Settings)
def activate(**keywords: Any) -> "Job":
    """Start compiling each kernel once per job, until the returned job is closed or the process ends.

    Call it before the model is built, and before or after `init_process_group`. The keywords are the fields of
    `Settings`. Activations nest: the outermost one owns the hooks and the settings. In a notebook, a cell's call
    replaces that of an earlier cell, unless that was used in a `with` block which is still running. It
    takes over from `COMPILE_ONCE_AUTO` and `compile-once run`.
    """
    global _outermost
    settings = settings_module.resolve(keywords)
    is_typed = _is_typed(sys._getframe(1))
    if _outermost and _outermost._activation and not _outermost.closed:
        is_repeated = is_typed and _outermost._is_replaceable
        if _outermost._activation.is_owner and is_repeated and settings == _outermost.settings:
            return _outermost
        if _outermost._activation.is_owner and not is_repeated:
            _warn_of_ignored(settings_module.validate(keywords), settings, _outermost.settings)
            return Job(_outermost.settings, _outermost._activation, owns=False)
        _outermost.close()  # An earlier cell's, or a copy that was inherited by a fork.
    auto.hand_over()
    settings_module.warn_of_unknown_variables()
    if settings.disable:
        return Job(settings, None, owns=False)
    from .activation import Activation

    _outermost = Job(settings, Activation(settings), owns=True)
    _outermost._is_replaceable = is_typed
    return _outermost


def _is_typed(caller: FrameType) -> bool:
    """Whether the call is at the top level of a notebook's cell or of Python's prompt."""
    is_interactive = "get_ipython" in caller.f_globals or (hasattr(sys, "ps1") and "__file__" not in caller.f_globals)
    return is_interactive and caller.f_code.co_name.startswith(("<module>", "<cell line"))


def _warn_of_ignored(keywords: dict[str, Any], asked: Settings, outer: Settings) -> None:
    for name in keywords:
        if getattr(asked, name) != getattr(outer, name):
            log.warning(
                "%s=%s is ignored, since an outer activation has %s=%s. Give it to the first activate() or callback.",
                *(name, shown(getattr(asked, name)), name, shown(getattr(outer, name))),
            )


class Job:
    """A handle on the active library. Get one from `activate()`; as a context manager, it closes on exit."""

    def __init__(self, settings: Settings, activation: "Activation | None", *, owns: bool) -> None:
        self.settings = settings
        self._activation = activation
        self._owns = owns
        self._is_replaceable = False
        self._last_report: Report | None = None

    def __enter__(self) -> "Job":
        self._is_replaceable = False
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

    @contextlib.contextmanager
    def barrier(self, name: str) -> Iterator[None]:
        """A scope for work that compiles, which the ranks leave together.

        Entering never blocks. Leaving waits up to `barrier_timeout_s` for ranks that entered and a few seconds for
        any that did not, then names the missing and goes on. Collective timeouts are stretched inside.
        """
        self._check_name(name, "barrier")
        if not (live := live_activation(self)):
            yield
            return
        from .distributed.barrier import Barrier

        with live.scope(name, until="barrier"), contextlib.ExitStack() as on_exit:
            client = live.membership.client()
            barrier = Barrier(client, name) if client else None
            if barrier:
                on_exit.callback(barrier.cast)  # A rank that a signal stops on its way out is not waited for.
            try:
                yield
            except BaseException as error:
                self._explain(error)
                with live.faults.guard("posting a failure", "peers wait for their deadline", report_loss=False):
                    if barrier:
                        barrier.abort(describe(error))
                raise
            live.note_unsupported()
            live.membership.post_figures(live.figures())
            with live.faults.guard("the barrier", "this rank goes on without waiting"), live.stats.span("waiting_s"):
                if barrier and live.membership.client() and (trouble := barrier.leave(self.settings.barrier_timeout_s)):
                    log.warning("barrier %r: %s; rank %d goes on", name, printable(trouble, 600), live.membership.rank)
        live.phases.enter(name, None)

    @contextlib.contextmanager
    def step(self, phase: str, number: int, *, first: bool = False) -> Iterator[None]:
        """Name the step that runs in the block, so that a late compile is reported with it. Never waits.

        The first step of each phase, and any with `first=True`, is expected to compile: collective timeouts are
        stretched for it.
        """
        self._check_name(phase, "phase")
        if not (live := live_activation(self)):
            yield
            return
        with live.scope(phase) if live.phases.enter(phase, number) or first else contextlib.nullcontext():
            try:
                yield
            except Exception as error:
                self._explain(error)
                raise
            live.note_unsupported()

    def warm_up(self, step: Callable[[], object], *modules: object, ranks: Collection[int] | None = None) -> bool:
        """Dry-run `step`, a forward and backward pass, so that all its kernels compile at once.

        `step` may be called twice, with no gradient sync. Afterwards the RNG streams are as they were, and so are
        the `modules`: their parameters, buffers, gradients and attributes. Pass the model as it is wrapped; tensors,
        generators and other objects that the step changes may be passed too. If only some ranks make the call,
        `ranks` lists them. Returns `False` on all of them, and logs why, if one cannot do this safely. An error in
        `step` is raised unchanged.
        """
        if self.settings.disable:
            return False
        import torch

        from .warmup.passes import WarmUp

        if not callable(step) or isinstance(step, torch.nn.Module) or not modules:
            raise CompileOnceError(
                f"warm_up() was given {type(step).__name__} and {len(modules)} modules, but expects a function with no "
                "arguments and then the modules that it runs: job.warm_up(lambda: model(x).sum().backward(), model)"
            )
        live = live_activation(self)
        return live is not None and live.warm_up(WarmUp(step, modules), ranks)

    def choose(
        self,
        *implementations: _T,
        probe: Callable[[_T], object],
        preserve: Sequence[object] = (),
        ranks: Collection[int] | None = None,
    ) -> _T:
        """The first of the `implementations` that works on every rank. Each rank calls this, at set-up.

        `probe(implementation)` runs a forward pass and returns its output, from which the backward pass is run. RNG
        streams and gradients are left as they were, and so are implementations that are modules, and the objects in
        `preserve`. If only some ranks make the call, `ranks` lists them. Raises if nothing works everywhere, or if a
        probe leaves the CUDA context unusable.
        """
        from .distributed import process_group
        from .distributed.vote import Voter
        from .fallback import choice

        choice.check_arguments(implementations, probe, preserve)
        callers = None if self.settings.disable else ranks
        choose = functools.partial(choice.choose, implementations, probe, preserve, callers)
        if live := live_activation(self):
            with live.scope():
                return choose(live.voter(), live.membership.ranks_on_these_cpus(), live.with_notes)
        return choose(Voter(Faults(strict=self.settings.strict), process_group.own_rank()))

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
                auto.resume()
            self._last_report = self._activation.report(fresh=False) if self._activation else Report({})

    def _check_name(self, name: object, what: str) -> None:
        is_valid = isinstance(name, str) and 0 < len(name) <= MAX_NAME
        if not is_valid and not self.settings.disable:
            expected = f"1 to {MAX_NAME} characters, as in 'train'"
            raise CompileOnceError(f"{name!r:.60} cannot name a {what}: expected {expected}")

    def _explain(self, error: BaseException | None) -> None:
        if live := live_activation(self):
            live.explain(error)


def live_activation(job: Job) -> "Activation | None":
    """The job's activation, or `None` if the job is disabled or closed, or is a copy in a forked child."""
    return job._activation if job._activation and job._activation.is_owner and not job.closed else None
