"""One rank of a benchmarked job."""

import json
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

import compile_log
import compile_once
import meters
from compile_once.callbacks.lightning import CompileOnce
from workloads import WORKLOADS


@dataclass(frozen=True)
class Mode:
    title: str
    settings: dict[str, Any] | None = None  # None: without the library.
    folder_per_rank: bool = False
    archived: bool = False  # A warm run keeps only the archive, as on new nodes.


MODES = {
    "stock": Mode("stock, shared folder"),
    "per-rank": Mode("stock, folder per rank", folder_per_rank=True),
    "rank0-first": Mode("stock, rank 0 first and broadcast", folder_per_rank=True),
    "once": Mode("compile-once", {}),
    "warmup": Mode("compile-once, warmup=True", {"warmup": True}),
    "background": Mode("compile-once, background_tuning=True", {"background_tuning": True}),
    "full-timing": Mode("compile-once, quick_tuning=False", {"quick_tuning": False}),
    "archive": Mode("compile-once with an archive", {}, archived=True),
}


def main(workload: str, mode: str, rank: int, variables: dict[str, str], result: Path, profile: bool) -> None:
    os.setsid()
    os.environ.update(variables)
    tempfile.tempdir = None
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    compile_log.install(rank)
    meter, settings = meters.FirstStep(), MODES[mode].settings
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, batch = WORKLOADS[workload].build()
    if WORKLOADS[workload].under_lightning:
        loss = _under_lightning(model, batch, meter, settings)
    else:
        loss = _in_raw_loop(model, batch, meter, settings, rank_0_first=mode == "rank0-first")
    if mode == "background":
        meter.step_until_tuned(lambda: _step(model, batch))
    figures: dict[str, Any] = meter.figures | {"loss": loss, "winners": meters.winners(), "program": meters.program()}
    dist.barrier()
    if profile and rank == 0 and batch.is_cuda:
        figures["step_ms"] = meters.gpu_ms(lambda: _step(model, batch))
    result.write_text(json.dumps(figures))
    dist.barrier()
    os._exit(0)  # Inductor's workers take seconds to shut down, and the parent ends them anyway.


def _step(model: nn.Module, batch: Tensor) -> Tensor:
    model.zero_grad()
    batch.grad = None
    (loss := model(batch)).backward()
    return loss.detach()


def _in_raw_loop(
    model: nn.Module, batch: Tensor, meter: meters.FirstStep, settings: dict[str, Any] | None, rank_0_first: bool
) -> float:
    meter.start()
    if rank_0_first:
        loss = _step(model, batch) if dist.get_rank() == 0 else None
        artifacts = [torch.compiler.save_cache_artifacts()]
        dist.broadcast_object_list(artifacts)
        if loss is None:
            if artifacts[0]:
                torch.compiler.load_cache_artifacts(artifacts[0][0])
            loss = _step(model, batch)
    elif settings is None:
        loss = _step(model, batch)
    else:
        job = compile_once.activate(strict=True, **settings)
        with job.barrier("train"):
            if job.settings.warmup:
                job.warm_up(lambda: _step(model, batch), model)
            loss = _step(model, batch)
    meter.stop()
    if settings is not None:
        logging.getLogger("compile_once").debug("%s", (report := job.report()).summary())
        if reasons := report.total.not_shared + report.total.not_archived:
            raise RuntimeError(f"the model's graphs are not plain, as {reasons[0]}")
        if job.settings.archive:
            job.close()
    return loss.item()


def _under_lightning(
    model: nn.Module, batch: Tensor, meter: meters.FirstStep, settings: dict[str, Any] | None
) -> float:
    losses = []

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, x: Tensor) -> Tensor:
            return self.model(x)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    class Stopwatch(Callback):
        def on_train_start(self, *_: Any) -> None:
            meter.start()

        def on_train_batch_end(self, trainer: Trainer, module: Module, outputs: Any, *_: Any) -> None:
            meter.stop()
            losses.append(outputs["loss"].item())

    meter.resume()  # Activating counts as part of the start-up.
    if settings and settings.get("background_tuning"):
        compile_once.activate(strict=True, **settings)  # The callback alone would end the tuning with the first step.
    ours = [] if settings is None else [CompileOnce(strict=True, **settings)]
    meter.pause()
    Trainer(
        accelerator="cuda" if batch.is_cuda else "cpu",
        devices=dist.get_world_size(),
        strategy=DDPStrategy(process_group_backend="gloo"),
        callbacks=[*ours, Stopwatch()],
        max_steps=1,
        barebones=True,
    ).fit(Module(), iter([batch]))
    model.to(batch.device)
    return losses[0]
