"""Makes a Lightning program from a seed."""

import copy
import functools

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping

from compile_once.callbacks.lightning import CompileOnce
from rig import training

from . import jobs

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]


def program(twin):
    class Summing(training.Recorder):
        def log_metrics(self, metrics, step=None):
            if "direct" not in metrics:
                twin.see_sum(f"row at step {step}", len(metrics))
            twin.see("row", dict(metrics))

    seed_everything(twin.seed, workers=True, verbose=False)
    watching = type("Watching", (Callback,), {name: lambda *_, name=name, **__: twin.see(name) for name in _HOOKS})
    others = [watching(), *[EarlyStopping("loss", min_delta=9, patience=1)] * twin.chance(0.2)]
    callbacks = twin.with_library(CompileOnce, others)
    options = {
        "logger": twin.choose(False, Summing(), Summing()),
        "log_every_n_steps": twin.choose(1, 3),
        "accumulate_grad_batches": twin.choose(1, 2, 3),
        "num_sanity_val_steps": twin.choose(0, 2),
        "val_check_interval": twin.choose(1.0, 2),
        "gradient_clip_val": twin.choose(None, 0.5),
        "precision": twin.choose("32-true", "32-true", "bf16-mixed"),
        "inference_mode": twin.chance(0.5),
    }
    model, trainer = training.Classifier(), training.trainer(twin.rank, *callbacks, max_epochs=0, **options)
    twin.attach(model.net)
    shuffle, loaders = twin.chance(0.5), twin.choose(1, 2)

    def fit():
        trainer.fit_loop.max_epochs += twin.choose(1, 2)
        trainer.fit(model, training.loader(32, shuffle=shuffle), training.loader(16))

    def checkpoint():
        trainer.validate(model, training.loader(8), verbose=False)
        trainer.save_checkpoint(twin.folder / "saved.ckpt")
        saved = torch.load(twin.folder / "saved.ckpt", weights_only=False)
        return sorted(saved), sorted(saved["callbacks"]), training.digest(*saved["state_dict"].values())

    calls = {
        "fit": fit,
        "validate": lambda: trainer.validate(model, training.loader(16), verbose=False),
        "test": lambda: trainer.test(model, [training.loader(8) for _ in range(loaders)], verbose=False),
        "predict": lambda: training.digest(*(each.float() for each in trainer.predict(model, training.loader(16)))),
        "copy": lambda: copy.copy(trainer).validate(model, training.loader(8), verbose=False),
        "checkpoint": checkpoint,
    }
    for name, fails in twin.calls("fit", "fit", *calls):
        twin.attempt(name, calls[name], fails)
        twin.see_weights(model)
        twin.see("metrics", {name: value.item() for name, value in trainer.callback_metrics.items()})
        twin.see("samples", list(model.order))
        twin.see("replaced", training.replaced_methods(trainer, trainer.strategy, model))
    twin.see("callbacks", [type(each).__name__ for each in trainer.callbacks if not isinstance(each, CompileOnce)])


check = functools.partial(jobs.check, program)
