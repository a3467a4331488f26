"""A model that is sensitive to everything a warm-up could disturb, for Lightning."""

import csv
import gc
import hashlib
import random
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from . import kernels


class Net(nn.Module):
    """Launches a plain kernel, which differs between training and eval, and a tuned one."""

    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(0.3), nn.ReLU(), nn.Linear(300, 300)]
        self.layers = nn.Sequential(*hidden, nn.Linear(300, 2))
        self.tuner = kernels.tuned(kernels.configs((64, 128, 256)))

    def forward(self, x):
        kernels.launch(int(self.training))
        kernels.launch_tuned(self.tuner)
        x += random.random() + np.random.rand()  # In place, so a warm-up on the real batch would show.
        return self.layers(x)


KERNELS = 2 + 3
DEFAULTS = {"COMPILE_ONCE_STRICT": "0", "HF_HUB_OFFLINE": "1"}


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(8) + index / self.size + np.random.rand(), index % 2, index


def loader(size=48, **options):
    return DataLoader(Noisy(size), batch_size=4, **options)


class Collecting(Dataset):
    """Any worker that allocates enough runs the collector. This one is sure to."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return index


def workers_survive(timeout_s=60):
    try:
        return [int(batch) for batch in DataLoader(Collecting(), num_workers=2, timeout=timeout_s)] == [0, 1]
    except RuntimeError:
        return False


def digest(*tensors):
    return hashlib.sha256(b"".join(each.detach().cpu().clone().numpy().tobytes() for each in tensors)).hexdigest()


def random_streams():
    return digest(torch.get_rng_state()), hash(random.getstate()[1]), int(np.random.get_state()[1].sum())


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.order = []

    def training_step(self, batch, batch_idx):
        x, y, indices = batch
        self.order += indices.tolist()
        loss = nn.functional.cross_entropy(logits := self.net(x), y)
        self.accuracy(logits, y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
        if self.logger:
            self.logger.log_metrics({"direct": loss.item()})
        return {"loss": loss}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.order += batch[2].tolist()
        self.log("eval_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass


def figures_in(logger):
    """The library's rows in the file of a `CSVLogger`."""
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        return [row for row in csv.DictReader(file) if row.get("compile_once/compiled")]


def timeout_s():
    """That of the process group's store, which every version of torch lets the library stretch."""
    store = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store.timeout.total_seconds()


def replaced_methods(*objects):
    """The names under which an object, or one of its classes, has a function of the library's."""

    def is_ours(value):
        function = getattr(value, "func", value)
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("compile_once")

    owners = [owner for each in objects for owner in (each, *type(each).__mro__)]
    return [name for owner in owners for name, value in vars(owner).items() if callable(value) and is_ours(value)]


def trainer(rank, *callbacks, make=Trainer, **options):
    if rank.world > 1:
        rank.export_variables()
    defaults = {"accelerator": "cpu", "devices": rank.world, "strategy": "ddp" if rank.world > 1 else "auto"}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return make(callbacks=list(callbacks), **defaults | quiet | {"max_epochs": 1, "log_every_n_steps": 1} | options)


def fsdp_on_cpu(**options):
    """FSDP itself runs on a CPU. Lightning refuses that in one check, and passes a device index that a CPU lacks."""
    import lightning.pytorch.trainer.connectors.accelerator_connector as connector
    from lightning.pytorch.strategies import FSDPStrategy
    from torch.distributed.fsdp import FullyShardedDataParallel

    connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    wrap = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *args, **given: wrap(*args, **given | {"device_id": torch.device("cpu")})
    return FSDPStrategy(process_group_backend="gloo", **options)
