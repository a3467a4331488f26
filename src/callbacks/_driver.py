"""Drives a job from a trainer's hooks, where a block starts in one hook and ends in another."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..core import settings
from ..core.exchange import groups
from ..core.job import Job, activate
from ..core.log import describe, log
from ..core.report import Report
from ..core.warmup.hazards import holds_collectives
from ..core.warmup.rehearsal import copy_of

MetricsSink = Callable[[dict[str, float]], object]


class Driver:
    """Activates when it is constructed or unpickled, since models and datasets are built before any hook."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.keywords = settings.validate(keywords)
        self._block = contextlib.ExitStack()
        self._logged: dict[str, float] | None = None
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (self.keywords,)

    def open(self) -> Job:
        """The job, activated again if an earlier run of the trainer has closed it."""
        if self.job.closed:
            self._reset()
        return self.job

    def begin(self, block: contextlib.AbstractContextManager[None]) -> None:
        self.end()
        self._block.enter_context(block)

    def end(self, error: BaseException | None = None) -> None:
        self._block.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def begin_step(self, phase: str, number: int) -> None:
        """A phase's first step since `start_loop` is a compile scope."""
        self._is_first = phase not in self._in_this_loop
        self._in_this_loop.add(phase)
        self.begin(self.open().step(phase, number, first=self._is_first))

    def end_step(self, sink: MetricsSink | None) -> None:
        self.end()
        if self._is_first:
            self._is_first = False
            self.log_figures(sink)

    def start_loop(self) -> None:
        self._in_this_loop &= {"train"}

    def wants_warm_up(self, phase: str) -> bool:
        """True once for each phase."""
        is_due = self.job.settings.warmup and not self.job.settings.disable and phase not in self._warmed
        self._warmed.add(phase)
        return is_due

    def warm_up(self, step: Callable[[Any], object], batch: object, model: nn.Module) -> None:
        """Rehearse `step`, which is given a copy of `batch`."""
        try:
            copy_of(batch)
        except Exception as error:
            self.skip_warm_up(f"the batch cannot be copied ({describe(error)})")
            return
        try:
            self.job.warm_up(lambda: step(copy_of(batch)), model)
        except Exception as error:
            # This rank's real step would meet the other ranks' rehearsal in their collectives.
            if groups.group_size() > 1 and holds_collectives(model):
                raise
            # If the fault is the step's own, the real step raises it, where the trainer expects it.
            log.warning("the warm-up pass failed (%s), and the real step runs without it", describe(error))
            log.debug("the warm-up pass failed", exc_info=True)

    def skip_warm_up(self, reason: str) -> None:
        self.job._skip_warm_up(reason)

    def log_figures(self, sink: MetricsSink | None) -> None:
        if sink and not self.job.settings.disable and (metrics := self.job.report().metrics()) != self._logged:
            self._logged = metrics
            sink(metrics)

    def close(self, error: BaseException | None = None) -> None:
        try:
            self.end(error)
        finally:
            self.job.__exit__(type(error) if error else None, error, None)

    def report(self) -> Report:
        return self.job.report()

    def _reset(self) -> None:
        self.job = activate(**self.keywords)
        self._in_this_loop: set[str] = set()
        self._warmed: set[str] = set()
        self._is_first = False
        self._logged = None
