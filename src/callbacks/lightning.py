"""The Lightning callback. It works with both `lightning` and `pytorch_lightning`."""

import functools
import importlib
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ..core.patches import Patches
from ._driver import Adapter, Sink, is_built_in

_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])]
if not _PACKAGES:
    raise ImportError("The Lightning callback needs Lightning, which is not installed: pip install lightning")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Each package accepts only subclasses of its own class.
    _Callback = type("_Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})

_WARM_UP_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}


class CompileOnce(Adapter, _Callback):
    """Compiles each kernel once per job. The keywords are the fields of `compile_once.Settings`.

    Construct it before the model: the constructor already places the caches and guards the workers.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._driver.begin_set_up()  # It lasts through `configure_model` and the wrapping, until a loop starts.

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._driver.end()
        self._driver.close()
        self._driver.log_figures(_sinks(trainer))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._driver.close(exception)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._begin_step(trainer, "train", trainer.fit_loop.total_batch_idx, "training_step")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step(trainer, f"validation loader {dataloader_idx}", batch_idx, "validation_step")

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step(trainer, f"test loader {dataloader_idx}", batch_idx, "test_step")

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step(trainer, f"predict loader {dataloader_idx}", batch_idx, "predict_step")

    def _end_step(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._driver.restore_methods()
        if self._driver.end_step():
            self._driver.log_figures(_sinks(trainer))

    def _start_loop(self, *_: Any, **__: Any) -> None:
        self._driver.end()
        self._driver.start_loop()

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_step
    on_train_start = on_validation_start = on_test_start = on_predict_start = _start_loop

    def _begin_step(self, trainer: Any, phase: str, number: int, method: str) -> None:
        self._driver.begin_step(phase, number)
        if not self._driver.wants_warm_up(phase):
            return
        if reason := _why_no_warm_up(trainer, method):
            self._driver.skip_warm_up(reason)
        else:
            # When the strategy is called, every other hook has run, so the arguments are exactly the real step's.
            self._wrap_next_call(trainer.strategy, method, functools.partial(self._warm_up_then_step, trainer))

    def _warm_up_then_step(self, trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def dry_run(arguments: Any) -> None:
            output = step(*arguments[0], **arguments[1])
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if trainer.training and isinstance(loss, torch.Tensor) and loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]

        with Patches() as muted:
            package = next(name for name in _PACKAGES if isinstance(trainer, importlib.import_module(name).Trainer))
            dummy = importlib.import_module(f"{package}.loggers.logger").DummyLogger
            muted.set(trainer, "_loggers", [dummy() for _ in trainer.loggers])
            if trainer._results is not None:
                muted.set(trainer._results, "log", torch.compiler.disable(lambda *_, **__: None))  # type: ignore[no-untyped-call]
            self._driver.warm_up(dry_run, (args, kwargs), trainer.strategy.model)
        return step(*args, **kwargs)

    def _wrap_next_call(self, strategy: Any, method: str, hook: Callable[..., Any]) -> None:
        """Route the next call of a strategy's method, and only that one, through `hook(method, ...)`."""

        def once(original: Callable[..., Any], called: Any, /, *args: Any, **kwargs: Any) -> Any:
            if called is not strategy:
                return original(called, *args, **kwargs)
            self._driver.restore_methods()
            return hook(functools.partial(original, strategy), *args, **kwargs)

        self._driver.restore_methods()
        # A method that was set on the strategy itself would go with its copies, and could not be pickled.
        self._driver.patches.around(type(strategy), method, once)


def _why_no_warm_up(trainer: Any, method: str) -> str | None:
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if "DeepSpeedStrategy" in kinds or kinds.isdisjoint(_WARM_UP_STRATEGIES):
        return f"the state of {type(trainer.strategy).__name__} cannot be put back"
    if trainer.training and not trainer.lightning_module.automatic_optimization:
        return "with manual optimization, training_step also steps the optimizer"
    code = getattr(getattr(trainer.lightning_module, method), "__code__", None)
    if code and "dataloader_iter" in code.co_varnames[: code.co_argcount]:
        return f"{method} takes its batches from dataloader_iter, which would lose one"
    return None


def _sinks(trainer: Any) -> list[Sink]:
    """Writes to the loggers directly. `LightningModule.log` raises in most hooks, and would fill `callback_metrics`."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    return [
        Sink(type(logger).__name__, functools.partial(_write, logger, step))
        for logger in trainer.loggers
        if trainer.is_global_zero and is_built_in(logger, "lightning", "lightning_fabric", "pytorch_lightning")
    ]


def _write(logger: Any, step: int, metrics: dict[str, float]) -> None:
    if any(kind.__name__ == "WandbLogger" for kind in type(logger).__mro__):
        # A row of our own would advance the run's step, and W&B drops what the program then logs at an earlier one.
        logger.experiment.log(metrics, commit=False)
    else:
        logger.log_metrics(metrics, step=step)
