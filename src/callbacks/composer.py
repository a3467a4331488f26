"""The Composer algorithm, and the same as a callback for llm-foundry's eval command, which takes no algorithms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

try:
    from composer.core import Algorithm, Callback, Event, get_precision_context
    from composer.models import ComposerModel
    from composer.utils import dist, ensure_tuple
except ModuleNotFoundError as error:
    if error.name != "composer":
        raise
    raise ImportError("The Composer algorithm needs Composer, which is not installed: pip install mosaicml") from None

from ..core.job import MAX_NAME
from ..core.patches import Patches
from ..core.recorder.phases import SETUP
from ..core.settings import shown
from ._driver import Adapter, Sink, is_built_in

_STEP_STARTS = {Event.BATCH_START, Event.EVAL_BATCH_START, Event.PREDICT_BATCH_START}
_STEP_ENDS = {Event.BATCH_END, Event.EVAL_BATCH_END, Event.PREDICT_BATCH_END}
_FORWARDS = {Event.BEFORE_FORWARD, Event.EVAL_BEFORE_FORWARD, Event.PREDICT_BEFORE_FORWARD}
_LOOP_STARTS = {Event.EVAL_START, Event.PREDICT_START}
_RUN_ENDS = {Event.FIT_END, Event.EVAL_STANDALONE_END, Event.PREDICT_END}
_EVENTS = {Event.INIT, Event.AFTER_LOAD} | _STEP_STARTS | _STEP_ENDS | _FORWARDS | _LOOP_STARTS | _RUN_ENDS


class _ComposerAdapter(Adapter):
    """The handling of events that the algorithm and the callback share."""

    def __repr__(self) -> str:
        """Composer stores this in checkpoints, which travel further than an archive's credentials should."""
        arguments = ", ".join(f"{name}={shown(value)}" for name, value in self._driver.keywords.items())
        return f"{type(self).__name__}({arguments})"

    def _handle(self, event: Any, state: Any, logger: Any) -> None:
        driver = self._driver
        if event == Event.INIT:  # Weights are initialised between this event and the next, which all ranks reach.
            driver.close_if_interrupted()
            driver.begin(driver.open().barrier(SETUP))
        elif event == Event.AFTER_LOAD:
            driver.end()
        elif event in _LOOP_STARTS:
            driver.start_loop()
        elif event in _STEP_STARTS:
            driver.begin_step(*_step_of(event, state))
        elif event in _FORWARDS and driver.wants_warm_up(_step_of(event, state)[0]):
            self._warm_up(event, state, logger)
        elif event in _STEP_ENDS:
            if driver.end_step():
                driver.log_figures(_sinks(state, logger))
        elif event in _RUN_ENDS:
            driver.log_figures(_sinks(state, logger))

    def _warm_up(self, event: Any, state: Any, logger: Any) -> None:
        model = next(module for module in state.model.modules() if isinstance(module, ComposerModel))
        with Patches() as muted:
            muted.set(logger, "destinations", ())
            self._driver.warm_up(functools.partial(_dry_run, event, state, model), state.batch, state.model)


class CompileOnce(_ComposerAdapter, Algorithm):  # type: ignore[misc]
    """Compiles each kernel once per job. The keywords are the fields of `compile_once.Settings`.

    Construct it before the model: the constructor already places the caches and guards the workers. It changes
    no result, so a checkpoint resumes with or without it.
    """

    def match(self, event: Any, state: Any) -> bool:
        return event in _EVENTS

    def apply(self, event: Any, state: Any, logger: Any) -> None:
        if event == Event.INIT:
            state.callbacks.append(CompileOnceCloser(self._driver.close))
        self._handle(event, state, logger)


class CompileOnceCallback(_ComposerAdapter, Callback):  # type: ignore[misc]
    """`CompileOnce` for where only callbacks are taken. The keywords are the fields of `compile_once.Settings`."""

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        self._handle(event, state, logger)

    def close(self, state: Any, logger: Any) -> None:
        self._driver.close()


class CompileOnceCloser(Callback):  # type: ignore[misc]
    """A callback that closes the job, since Composer does not tell algorithms that the trainer is closing."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._close: Callable[[], None] | None = close

    def close(self, state: Any, logger: Any) -> None:
        # A second call can come much later, when the algorithm may be serving another trainer.
        close, self._close = self._close, None
        if close:
            close()


def _step_of(event: Any, state: Any) -> tuple[str, int]:
    if event.is_eval:
        return f"eval {state.dataloader_label}"[:MAX_NAME], int(state.eval_timestamp.batch)
    if event.is_predict:
        return "predict", int(state.predict_timestamp.batch)
    return "train", int(state.timestamp.batch)


def _dry_run(event: Any, state: Any, model: Any, batch: Any) -> None:
    """Repeat the trainer's pass over the current microbatch, without its events and metrics."""
    with get_precision_context(state.precision, state.precision_config):
        outputs = model.eval_forward(batch) if event.is_eval else state.model(batch)
        if event != Event.BEFORE_FORWARD:
            return
        loss = model.loss(outputs, batch)
    if isinstance(loss, Mapping) and "total" in loss:
        loss = loss["total"]
    total: Any = sum(part.mean() for part in ensure_tuple(loss))
    total.backward()


def _sinks(state: Any, logger: Any) -> list[Sink]:
    step = int(state.timestamp.batch)
    return [
        Sink(type(destination).__name__, functools.partial(destination.log_metrics, step=step))
        for destination in logger.destinations
        if dist.get_global_rank() == 0 and is_built_in(destination, "composer")
    ]
