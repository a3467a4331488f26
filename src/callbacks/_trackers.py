"""Writes figures to the trackers that Hugging Face's `Trainer` reports to, each through its own interface.

Calling an integration's `on_log` instead would run it on one rank alone, and some gather from all. A tracker is written
to only if it has a run open, so none is imported or started here.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from ._driver import Sink

_Metrics = dict[str, float]


def tracker_sinks(args: Any, step: int) -> list[Sink]:
    """`args` is the trainer's `TrainingArguments`."""
    sinks = [
        Sink(name, functools.partial(write, sys.modules[name], step))
        for name, write in _BY_MODULE.items()
        if sys.modules.get(name)
    ]
    sinks += [
        Sink(name, functools.partial(write, args, step))
        for name, write in _BY_INTEGRATION.items()
        if name in (args.report_to or ())
    ]
    return sinks


def _wandb(wandb: Any, step: int, metrics: _Metrics) -> None:
    if getattr(wandb, "run", None):  # Without the package, a folder of runs named `wandb` imports as an empty one.
        # A row of our own would advance the run's step, and W&B drops what the program then logs at an earlier one.
        wandb.log(metrics, commit=False)


def _mlflow(mlflow: Any, step: int, metrics: _Metrics) -> None:
    if mlflow.active_run():
        mlflow.log_metrics(metrics, step=step, synchronous=False)


def _comet(comet: Any, step: int, metrics: _Metrics) -> None:
    if experiment := comet.get_running_experiment():
        experiment.log_metrics(metrics, step=step)


def _clearml(clearml: Any, step: int, metrics: _Metrics) -> None:
    if task := clearml.Task.current_task():
        for name, value in metrics.items():
            title, series = name.split("/")
            task.get_logger().report_scalar(title=title, series=series, value=value, iteration=step)


def _swanlab(swanlab: Any, step: int, metrics: _Metrics) -> None:
    has_run = getattr(swanlab, "has_run", swanlab.get_run)  # Where both exist, `get_run` raises if there is none.
    if has_run():
        swanlab.log(metrics, step=step)


def _trackio(trackio: Any, step: int, metrics: _Metrics) -> None:
    if trackio.context_vars.current_run.get():
        # The trainer lets Trackio number its rows, and Trackio goes on from the highest step that it was given.
        trackio.log({**metrics, "train/global_step": step}, step=0)


def _tensorboard(args: Any, step: int, metrics: _Metrics) -> None:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        from tensorboardX import SummaryWriter  # type: ignore[import-not-found, no-redef]

    chosen = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    runs = os.path.expanduser(chosen) if chosen else os.path.join(args.output_dir, "runs")
    # TensorBoard stops following the trainer's event file once a newer one is in the same folder.
    writer: Any = SummaryWriter(os.path.join(runs, "compile_once"))
    try:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
    finally:
        writer.close()


def _azure_ml(args: Any, step: int, metrics: _Metrics) -> None:
    run = sys.modules["azureml.core.run"].Run.get_context()
    for name, value in metrics.items():
        run.log(name, value)


_Write = Callable[[Any, int, _Metrics], None]
_BY_MODULE: dict[str, _Write] = {
    "wandb": _wandb,
    "mlflow": _mlflow,
    "comet_ml": _comet,
    "clearml": _clearml,
    "swanlab": _swanlab,
    "trackio": _trackio,
}
_BY_INTEGRATION: dict[str, _Write] = {
    "tensorboard": _tensorboard,
    "azure_ml": _azure_ml,
}  # These have no open run to ask for.
