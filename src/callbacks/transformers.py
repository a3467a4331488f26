"""The callback for Hugging Face's `Trainer`, and for the trainers that derive from it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ImportError("This callback needs transformers, which is not installed: pip install transformers") from None

from ._driver import Adapter
from ._forward_watcher import ForwardWatcher, running_loaders
from ._trackers import tracker_sinks

_DATASETS = ("train_dataset", "eval_dataset")


class CompileOnce(Adapter, TrainerCallback):  # type: ignore[misc]
    """Compiles each kernel once per job. The keywords are the fields of `compile_once.Settings`.

    Construct it before the model: the constructor already places the caches and guards the workers.
    """

    # Callbacks that may get no further hook: after an error, or from a trainer that is built and never run.
    _running: ClassVar["CompileOnce | None"] = None
    _setting_up: ClassVar["CompileOnce | None"] = None

    _is_training = False
    _is_in_train_step = False
    _was_in_train_step = False  # When the last evaluation began.
    _train_step = 0
    _eval_step: int | None = None  # The number of the running step of an eval or predict loop.
    _eval_loaders = 0  # How many loaders are running during that loop.
    _watcher: ForwardWatcher | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in the original's run."""
        return {name: value for name, value in vars(self).items() if name not in vars(CompileOnce)}

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._end_earlier_run()
        self._driver.begin_set_up()  # No hook comes between this one and the wrapping of the model.
        CompileOnce._setting_up = self
        self._replace_steps()
        self._watch(model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._end_earlier_run()
        self._driver.open()
        self._replace_steps()
        self._is_training, self._was_in_train_step, CompileOnce._running = True, False, self
        self._expect_eval(model, is_due=args.eval_on_start)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._stop_watching()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._stop_watching()
        self._train_step = state.global_step
        self._begin_train_step()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._is_in_train_step = False
        self._watch(model)  # A callback that comes before this one may evaluate in its `on_step_end`.

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._is_in_train_step = False
        if self._driver.end_step():
            self._log_figures(args, state)
        self._expect_eval(model, is_due=control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._is_in_train_step, self._eval_step = False, None
        self._driver.end_step()
        if control.should_training_stop:  # The trackers will have closed by `on_train_end`.
            self._log_figures(args, state)
        self._expect_eval(model, is_due=control.should_evaluate)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._driver.end()
        self._close()
        self._watch(model)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._is_in_train_step:  # Most likely that step has raised, and the program has gone on to evaluate.
            self._close()
            self._was_in_train_step = True
        elif self._eval_step is not None and running_loaders() > self._eval_loaders:  # The last loop has raised.
            self._close()
        self._begin_eval()
        self._eval_step = (self._eval_step or 0) + 1
        self._driver.begin_step("eval", self._eval_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._eval_step = None
        self._driver.end_step()
        if not self._is_training:
            self._close()
        self._log_figures(args, state)
        self._watch(model)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        CompileOnce.on_evaluate(self, args, state, control, **kwargs)  # A subclass's is not for predictions.

    def _before_forward(self, has_new_loader: bool) -> None:
        if has_new_loader:
            self._begin_eval()
        elif self._was_in_train_step and torch.is_grad_enabled():  # No error: a callback evaluated in mid-step.
            self._begin_train_step()

    def _begin_train_step(self) -> None:
        self._is_training = self._is_in_train_step = True
        self._was_in_train_step, self._eval_step, CompileOnce._running = False, None, self
        self._driver.begin_step("train", self._train_step)

    def _expect_eval(self, model: Any, *, is_due: bool) -> None:
        """Even if none is due, a later callback may ask for one, or call `evaluate()` itself."""
        if is_due:
            self._begin_eval(has_loader=False)
        self._watch(model)

    def _begin_eval(self, *, has_loader: bool = True) -> None:
        if self._eval_step is None:
            self._end_set_up()
            self._eval_step, CompileOnce._running = 0, self
            self._eval_loaders = running_loaders() + (not has_loader)
            self._driver.start_loop()
            self._driver.begin_step("eval", 0)

    def _watch(self, model: Any) -> None:
        if model is not None and not self.job.settings.disable:
            self._watcher = self._watcher or ForwardWatcher(self._before_forward)
            self._watcher.watch(model)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.stop()

    def _log_figures(self, args: Any, state: Any) -> None:
        if state.is_world_process_zero:
            self._driver.log_figures(tracker_sinks(args, state.global_step))

    def _close(self) -> None:
        self._is_training = self._is_in_train_step = False
        self._eval_step = CompileOnce._running = None
        self._driver.close()

    def _end_earlier_run(self) -> None:
        self._end_set_up()
        if CompileOnce._running:
            CompileOnce._running._close()

    def _end_set_up(self) -> None:
        callback, CompileOnce._setting_up = CompileOnce._setting_up, None
        if callback:
            callback._driver.end()

    def _replace_steps(self) -> None:
        """The warm-up needs a batch. A method that was set on the trainer itself would go with its copies."""
        self._driver.restore_methods()
        if self.job.settings.warmup and not self.job.settings.disable:
            for name, phase in (("training_step", "train"), ("prediction_step", "eval")):
                for owner in _classes_that_define(name):
                    self._driver.patches.around(owner, name, functools.partial(self._warm_up_then_step, phase))

    def _warm_up_then_step(
        self, phase: str, step: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_ours = isinstance(trainer, Trainer) and self in trainer.callback_handler.callbacks
        is_expected = self._is_in_train_step == (phase == "train") and bool(args)  # The trainer passes the model first.
        if is_ours and is_expected and self._driver.wants_warm_up(phase):
            if phase == "eval":
                self._stop_watching()
                self._begin_eval()
            self._warm_up(trainer, functools.partial(step, trainer, args[0]), args[0], (args[1:], kwargs))
        return step(trainer, *args, **kwargs)

    def _warm_up(self, trainer: Any, step: Callable[..., Any], model: Any, arguments: Any) -> None:
        if reason := _why_no_warm_up(trainer):
            self._driver.skip_warm_up(reason)
            return

        def dry_run(batch: Any) -> None:
            with _attributes_restored(trainer):
                trainer.log = lambda *_, **__: None
                step(*batch[0], **batch[1])

        # A subclass keeps running metrics in attributes. The saved state covers what is inside them.
        attributes = {name: value for name, value in vars(trainer).items() if not name.endswith(_DATASETS)}
        self._driver.warm_up(dry_run, arguments, model, SimpleNamespace(**attributes))


def _classes_that_define(name: str) -> set[type]:
    """For `Trainer` and each subclass, the class from which it takes the method."""
    owners, kinds = set(), [Trainer]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        owners.add(next(base for base in kind.__mro__ if name in vars(base)))
    return {owner for owner in owners if inspect.isfunction(vars(owner)[name])}


@contextlib.contextmanager
def _attributes_restored(trainer: Any) -> Iterator[None]:
    before = dict(vars(trainer))
    try:
        yield
    finally:
        for name in vars(trainer).keys() - before.keys():
            del vars(trainer)[name]
        vars(trainer).update(before)


def _why_no_warm_up(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled or "lomo" in str(trainer.args.optim).lower():
        return "with DeepSpeed or LOMO, the backward pass also steps the optimizer"
    if type(trainer)._prepare_inputs is not Trainer._prepare_inputs:
        return f"{type(trainer).__name__} makes its own inputs in each step, as by generating them"
    return None
