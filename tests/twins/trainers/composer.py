"""Makes a Composer program from a seed."""

import functools

import torch
from composer import Callback, Evaluator, Trainer
from composer.algorithms import EMA, GradientClipping
from composer.loggers import InMemoryLogger, LoggerDestination
from composer.utils import reproducibility

from compile_once.callbacks.composer import CompileOnce, CompileOnceCallback
from rig import training
from rig.composer_model import Classifier, loader

from . import jobs


def program(twin):
    class Watching(Callback):
        def run_event(self, event, state, logger):
            twin.see(event.value)

    class Summing(LoggerDestination):
        def log_metrics(self, metrics, step=None):
            twin.see_sum(f"row at step {step}", len(metrics))

    algorithms = [GradientClipping("norm", 0.5)] * twin.chance(0.4) + [EMA("2ba")] * twin.chance(0.3)
    callbacks, memory = [Watching()], InMemoryLogger()
    if twin.chance(0.7):
        algorithms = twin.with_library(CompileOnce, algorithms)
    else:
        callbacks = twin.with_library(CompileOnceCallback, callbacks)
    reproducibility.seed_all(twin.seed)
    model = Classifier()
    twin.attach(model.module)
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.Adam(model.parameters(), lr=0.01),
        algorithms=algorithms,
        callbacks=callbacks,
        loggers=[memory, *[Summing()] * twin.chance(0.7)],
        train_dataloader=loader(32, shuffle=twin.chance(0.5)),
        eval_dataloader=[Evaluator(label=name, dataloader=loader(16)) for name in twin.choose("a", "ab")],
        eval_interval=twin.choose("2ba", "1ep"),
        device_train_microbatch_size=twin.choose(2, 4),
        max_duration="1ba",
        seed=twin.seed,
        run_name="twin",
        progress_bar=False,
        device="cpu",
    )

    def checkpoint():
        saved = trainer.state.state_dict()
        return sorted(saved), [name for name, _ in saved["algorithms"] if not name.startswith("CompileOnce")]

    calls = {
        "fit": lambda: trainer.fit(duration=f"{twin.choose(1, 3, 5)}ba"),
        "eval": trainer.eval,
        "predict": lambda: training.digest(*trainer.predict(loader(16))),
        "checkpoint": checkpoint,
    }
    for name, fails in twin.calls("fit", *calls):
        twin.attempt(name, calls[name], fails)
        twin.see_weights(model)
        twin.see("samples", list(model.order))
        theirs = [name for name in memory.data if not name.startswith("compile_once/")]
        twin.see("logged", {name: [str(value) for _, value in memory.data[name]] for name in theirs})
        twin.see("replaced", training.replaced_methods(trainer, trainer.engine, trainer.logger, model))
    trainer.close()


check = functools.partial(jobs.check, program)
