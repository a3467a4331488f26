"""What all trainers' callbacks share. They enter `job.step()` or `job.barrier()` in one hook, and exit in another."""

import atexit
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..core import settings
from ..core.errors import CompileOnceError
from ..core.job import Job, activate, live_activation
from ..core.patches import Patches
from ..core.recorder.phases import SETUP
from ..core.report import Report
from ..core.utils.faults import Faults
from ..core.utils.log import describe
from ..core.utils.signals import raise_if_from_signal
from ..core.warmup.dry_run import copy_batch
from ..core.warmup.passes import WarmUp, warn_of_skip


class Sink(NamedTuple):
    """A logger or tracker, and the function that writes figures to it."""

    name: str
    write: Callable[[dict[str, float]], object]


class Driver:
    """Turns a trainer's hooks into calls on a job.

    It activates when it is constructed or unpickled, since models and datasets are built before any hook runs.
    """

    def __init__(self, keywords: Mapping[str, Any], is_open: bool = True) -> None:
        self.keywords = settings.validate(keywords)
        self.patches = Patches()  # The methods that a warm-up has replaced.
        self._block: contextlib.ExitStack | None = None
        self._logged: dict[str, float] | None = None
        self._news = 0
        if is_open:
            self._start(activate(**self.keywords))
        else:
            self._start(Job(settings.resolve(self.keywords), None, owns=False))
            self.job.close()
        self._sink_faults = Faults(strict=self.job.settings.strict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying a trainer that has finished must not open a job, which nothing would close."""
        return Driver, (self.keywords, not self.job.closed)

    def open(self) -> Job:
        """The job, activated again if an earlier run of the trainer has closed it."""
        if self.job.closed:
            self._start(activate(**self.keywords))
        return self.job

    def begin(self, block: contextlib.AbstractContextManager[None]) -> None:
        self.end()
        stack = contextlib.ExitStack()
        stack.enter_context(block)
        self._block = stack

    def end(self, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        if block:
            block.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def begin_set_up(self) -> None:
        self.begin(self.open().step(SETUP, 0, first=True))

    def begin_step(self, phase: str, number: int) -> None:
        """The first step of a phase since `start_loop` is expected to compile."""
        job = self.open()
        self._phase = phase
        self._is_first = phase not in self._started_phases
        self._started_phases.add(phase)
        self.begin(job.step(phase, number, first=self._is_first))

    def end_step(self) -> bool:
        """Returns whether the figures are worth logging: after a first step, or once a rank has traced again."""
        self.end()
        was_first, self._is_first = self._is_first, False
        live = live_activation(self.job)
        self._has_only_news = bool(live and not was_first and live.news() != self._news)
        return was_first or self._has_only_news

    def start_loop(self) -> None:
        self._started_phases &= {"train"}

    def wants_warm_up(self, phase: str) -> bool:
        """True once for each phase."""
        is_wanted = self.job.settings.warmup and not self.job.settings.disable and phase not in self._warmed_phases
        self._warmed_phases.add(phase)
        return is_wanted

    def warm_up(self, step: Callable[[Any], object], batch: object, model: nn.Module, *others: object) -> None:
        """Warm up with `step`. Each of the two passes gets a copy of `batch`, made now, while all ranks can skip."""
        copies, skip_reason = [], None
        try:
            copies = [copy_batch(batch), copy_batch(batch)]
        except Exception as error:
            raise_if_from_signal(error)
            skip_reason = f"the batch cannot be copied ({describe(error)})"
        if live := live_activation(self.job):
            live.warm_up(WarmUp(lambda: step(copies.pop()), [model, *others], self._phase, skip_reason))

    def skip_warm_up(self, reason: str) -> None:
        """Warn that there is no warm-up. The reason must hold on every rank, since the others are not told."""
        if live := live_activation(self.job):
            warn_of_skip(live.faults, reason)

    def log_figures(self, sinks: Sequence[Sink]) -> None:
        """Write the totals, unless they are the same as last time."""
        live, has_only_news, self._has_only_news = live_activation(self.job), self._has_only_news, False
        self._news = live.news() if live else 0
        if not sinks or self.job.settings.disable:
            return
        # In mid-run the other ranks' figures have been read in the background, and no step waits for the store.
        metrics = (live.report(fresh=False) if live and has_only_news else self.job.report()).metrics()
        if metrics == self._logged:
            return
        self._logged = metrics
        for sink in sinks:
            with self._sink_faults.guard(f"writing the figures to {sink.name}", "the job goes on"):
                sink.write(dict(metrics))

    def restore_methods(self) -> None:
        self.patches.undo()
        self.patches = Patches()

    def close(self, error: BaseException | None = None) -> None:
        """A block that is still open was left by an error. Its peers may be in a collective, so none is waited for."""
        atexit.unregister(self._at_exit)
        self.restore_methods()
        if self._block and not error:
            error = CompileOnceError("an error that ended the trainer's run")
        try:
            self.end(error)
        finally:
            self.job.__exit__(type(error) if error else None, error, None)

    def close_if_interrupted(self) -> None:
        if self._block:
            self.close()

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # Set if an exception is ending the process.
        if live_activation(self.job) and (self._block or error):
            self.close(error)

    def _start(self, job: Job) -> None:
        self.job = job
        self._started_phases: set[str] = set()
        self._warmed_phases: set[str] = set()
        self._phase = ""
        self._is_first = self._has_only_news = False
        self._logged, self._news = None, 0
        if live_activation(job):
            atexit.register(self._at_exit)  # After the job's own, so that this one runs first.


class Adapter:
    """The constructor and the public methods that every trainer's `CompileOnce` has."""

    @settings.method_takes(settings.Settings)
    def __init__(self, **keywords: Any) -> None:
        self._driver = Driver(keywords)

    @property
    def job(self) -> Job:
        """The current job, or the last one after the trainer has closed it."""
        return self._driver.job

    def report(self) -> Report:
        return self.job.report()


def is_built_in(logger: Any, *packages: str) -> bool:
    """Whether a logger's `log_metrics` is the trainer's own.

    Trainers call it on every rank. So any other may be a collective, count its calls, or expect certain keys.
    """
    method = logger.log_metrics
    return getattr(method, "__self__", None) is logger and str(method.__module__).split(".")[0] in packages
