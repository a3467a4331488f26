"""What all trainers' callbacks share. They enter `job.step()` or `job.barrier()` in one hook, and exit in another."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..core import settings
from ..core.job import Job, activate, live_activation
from ..core.report import Report
from ..core.utils.log import describe
from ..core.utils.signals import raise_if_from_signal
from ..core.warmup.dry_run import copy_batch
from ..core.warmup.passes import WarmUp, warn_of_skip

MetricsSink = Callable[[dict[str, float]], object]


class Driver:
    """Turns a trainer's hooks into calls on a job.

    It activates when it is constructed or unpickled, since models and datasets are built before any hook runs.
    """

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.keywords = settings.validate(keywords)
        self._block = contextlib.ExitStack()
        self._logged: dict[str, float] | None = None
        self._activate()

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (self.keywords,)

    def open(self) -> Job:
        """The job, activated again if an earlier run of the trainer has closed it."""
        if self.job.closed:
            self._activate()
        return self.job

    def begin(self, block: contextlib.AbstractContextManager[None]) -> None:
        self.end()
        self._block.enter_context(block)

    def end(self, error: BaseException | None = None) -> None:
        self._block.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def begin_step(self, phase: str, number: int) -> None:
        """The first step of a phase since `start_loop` is expected to compile."""
        self._phase = phase
        self._is_first = phase not in self._started_phases
        self._started_phases.add(phase)
        self.begin(self.open().step(phase, number, first=self._is_first))

    def end_step(self, sink: MetricsSink | None) -> None:
        self.end()
        if self._is_first:
            self._is_first = False
            self.log_figures(sink)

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

    def log_figures(self, sink: MetricsSink | None) -> None:
        if sink and not self.job.settings.disable and (metrics := self.job.report().metrics()) != self._logged:
            self._logged = metrics
            sink(metrics)

    def close(self, error: BaseException | None = None) -> None:
        try:
            self.end(error)
        finally:
            self.job.__exit__(type(error) if error else None, error, None)

    def _activate(self) -> None:
        self.job = activate(**self.keywords)
        self._started_phases: set[str] = set()
        self._warmed_phases: set[str] = set()
        self._phase = ""
        self._is_first = False
        self._logged = None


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
