"""The callback for Hugging Face's `Trainer`, and for the trainers that derive from it.

Its hooks are given neither the trainer nor a batch, and none comes before an eval step or after an error. So the
callback finds the trainer that calls it, and wraps four of that object's public methods.
"""

import copy
import functools
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ImportError("This callback needs transformers, which is not installed: pip install transformers") from None

from ..core.job import MAX_NAME
from ..core.patches import Patches
from ..core.reporting.phases import SETUP
from ._driver import Adapter, MetricsSink

_DISPLAYS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")


class CompileOnce(Adapter, TrainerCallback):  # type: ignore[misc]
    """Compiles each Triton kernel once per job. The keywords are the fields of `compile_once.Settings`.

    Construct it before the model: the constructor already places the caches and guards the workers.
    """

    _trainer: Any = None  # While it trains.
    _loop = ("eval", 0)  # The phase of the running eval or predict loop, and the number of its next step.

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._attach()

    on_prediction_step = on_init_end  # For a callback that was added to an existing trainer.

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer = self._attach()
        self._driver.end()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._driver.begin_step("train", state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **__: Any) -> None:
        self._driver.end_step(sink := _sink(self._trainer))
        if control.should_training_stop:  # The loggers will have closed by `on_train_end`.
            self._driver.log_figures(sink)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._trainer = None
        self._driver.close()

    def _attach(self) -> Any:
        """Returns the trainer that has called the hook."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        trainer = next((owner for owner in owners if isinstance(owner, Trainer)), None)
        if trainer and self not in (attached := vars(trainer).setdefault("_compile_once_callbacks", [])):
            attached.append(self)
            hooks = {"train": self._train, "evaluation_loop": self._evaluation_loop}
            hooks |= {"training_step": self._training_step, "prediction_step": self._prediction_step}
            for name, hook in hooks.items():
                setattr(trainer, name, functools.partial(hook, trainer, getattr(trainer, name)))
        return trainer

    def _train(self, trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        self._driver.begin(self._driver.open().step(SETUP, 0, first=True))
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._trainer = None
            self._driver.close(error)
            raise

    def _evaluation_loop(self, trainer: Any, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return loop(*args, **kwargs)
        self._driver.open()
        self._driver.start_loop()
        self._loop = str(kwargs.get("metric_key_prefix", "eval"))[:MAX_NAME], 0
        try:
            output = loop(*args, **kwargs)
        except BaseException as error:
            (self._driver.end if self._trainer else self._driver.close)(error)
            raise
        if not self._trainer:
            self._driver.close()
        return output

    def _training_step(self, trainer: Any, step: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._trainer:
            self._warm_up("train", trainer, functools.partial(step, model), model, (args, kwargs))
        return step(model, *args, **kwargs)

    def _prediction_step(self, trainer: Any, step: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.job.closed or self not in trainer.callback_handler.callbacks:
            return step(model, *args, **kwargs)
        phase, number = self._loop
        self._loop = phase, number + 1
        self._driver.begin_step(phase, number)
        self._warm_up(phase, trainer, functools.partial(step, model), model, (args, kwargs))
        output = step(model, *args, **kwargs)
        self._driver.end_step(_sink(trainer))
        return output

    def _warm_up(self, phase: str, trainer: Any, step: Callable[..., Any], model: Any, arguments: Any) -> None:
        if not self._driver.wants_warm_up(phase):
            return
        if reason := _why_no_warm_up(trainer):
            self._driver.skip_warm_up(reason)
            return
        # A subclass keeps its running metrics in private attributes. The saved state covers what is inside them.
        private = {name: value for name, value in vars(trainer).items() if name.startswith("_")}

        def dry_run(batch: Any) -> None:
            try:
                with Patches() as muted:
                    muted.set(trainer, "log", lambda *_, **__: None)
                    step(*batch[0], **batch[1])
            finally:
                vars(trainer).update(private)

        self._driver.warm_up(dry_run, arguments, model, SimpleNamespace(**private))


def _why_no_warm_up(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled or "lomo" in str(trainer.args.optim).lower():
        return "with DeepSpeed or LOMO, the backward pass also steps the optimizer"
    if type(trainer)._prepare_inputs is not Trainer._prepare_inputs:
        return f"{type(trainer).__name__} makes its own inputs in each step, as by generating them"
    return None


def _sink(trainer: Any) -> MetricsSink | None:
    """Writes to the loggers directly. `Trainer.log` would add to the history, and cancel the step's own log."""

    def log_metrics(metrics: dict[str, float]) -> None:
        loggers = copy.copy(trainer.callback_handler)
        loggers.callbacks = [each for each in loggers.callbacks if type(each).__name__ not in _DISPLAYS]
        loggers.on_log(trainer.args, trainer.state, copy.copy(trainer.control), metrics)

    return log_metrics if trainer and trainer.is_world_process_zero() else None
