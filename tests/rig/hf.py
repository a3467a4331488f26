"""A tiny model for Hugging Face's `Trainer`. As a script, it trains without and with the library, and compares."""

import os
import sys
import tempfile

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from . import training


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = training.Net()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class Recorder(TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs, **_):
        self.rows.append(dict(logs))


class Counting(Trainer):
    """Keeps running figures in attributes, as TRL's trainers do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._samples, self._losses = 0, {"train": []}

    def compute_loss(self, model, inputs, *args, **kwargs):
        self._samples += len(inputs["x"])
        self.passes = getattr(self, "passes", 0) + 1
        self._losses["train"].append(None)
        return super().compute_loss(model, inputs, *args, **kwargs)


def samples(count):
    dice = torch.Generator().manual_seed(count)
    return [{"x": torch.randn(8, generator=dice), "labels": index % 2} for index in range(count)]


def trainer(folder, *callbacks, kind=Counting, model=None, metrics=None, **options):
    set_seed(1)
    defaults = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    arguments = TrainingArguments(str(folder), **{"eval_strategy": "epoch"} | defaults | options)
    datasets = {"train_dataset": samples(36), "eval_dataset": samples(12)}
    return kind(
        Model() if model is None else model, arguments, **datasets, compute_metrics=metrics, callbacks=list(callbacks)
    )


def results(trained):
    losses = [(row.get("loss"), row.get("eval_loss")) for row in trained.state.log_history]
    weights, buffers = (training.digest(*tensors) for tensors in (trained.model.parameters(), trained.model.buffers()))
    return weights, buffers, losses, training.random_streams(), trained._samples, trained._losses, trained.passes


def main():
    import compile_log
    import no_gpu
    from compile_once.callbacks.transformers import CompileOnce

    no_gpu.install()
    compile_log.install(rank := int(os.environ["RANK"]))
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for settings in ({"warmup": True}, {}, None):
            callbacks = [] if settings is None else [CompileOnce(**settings)]
            if settings is None:  # Stock's compiles are not counted.
                os.environ[compile_log.VARIABLE] = os.devnull
            (each := trainer(folder, *callbacks, ddp_backend="gloo")).train()
            found.append(results(each))
    sys.stdout.write(f"rank {rank} equals stock: {found[0] == found[1] == found[2]}, with weights {found[0][0]}\n")
    sys.stdout.flush()
    torch.distributed.barrier()
    os._exit(0)  # gloo can hang as it is destroyed.


if __name__ == "__main__":
    main()
