"""Makes a program for Hugging Face's `Trainer` from a seed."""

import copy
import functools
import weakref

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from compile_once.callbacks.transformers import CompileOnce
from rig import hf, training

from . import jobs

_HOOKS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_TIMINGS = ("runtime", "per_second", "time")


def program(twin):
    class Summing(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            twin.see_sum("on_log", len(logs))

    class Steering(TrainerCallback):
        action, step = twin.choose("nothing", "ask", "evaluate", "stop"), twin.choose(1, 2)

        def on_step_end(self, args, state, control, **_):
            if state.global_step == self.step:
                control.should_evaluate |= self.action == "ask"
                control.should_training_stop |= self.action == "stop"
                if self.action == "evaluate":
                    trainer.evaluate(hf.samples(4), metric_key_prefix="extra")

    def metrics(batch, compute_result=True):
        if by_batch:
            twin.see("logits alive", sum(each() is not None for each in logits))
            logits.append(weakref.ref(batch.predictions))
        return {"sum": float(batch.predictions.sum())}

    watching = type(
        "Watching", (TrainerCallback,), {name: lambda *_, name=name, **__: twin.see(name) for name in _HOOKS}
    )
    callbacks = twin.with_library(CompileOnce, [watching(), Summing(), Steering()])
    is_added_later, by_batch, logits = twin.chance(0.2), twin.chance(0.4), []
    options = {
        "max_steps": twin.choose(2, 3, 6),
        "gradient_accumulation_steps": twin.choose(1, 2),
        "logging_steps": twin.choose(1, 2),
        "eval_strategy": twin.choose("no", "steps", "epoch"),
        "eval_steps": 2,
        "eval_on_start": twin.chance(0.2),
        "save_strategy": twin.choose("no", "steps"),
        "save_steps": 2,
        "save_only_model": True,  # On several CPU ranks, stock cannot load the optimizer again.
        "per_device_eval_batch_size": 2,
        "batch_eval_metrics": by_batch,
        "seed": twin.seed,
    }
    trainer = hf.trainer(
        twin.folder, *[] if is_added_later else callbacks, metrics=metrics, ddp_backend="gloo", **options
    )
    for callback in callbacks if is_added_later else ():
        trainer.add_callback(callback)
    if twin.chance(0.3):
        trainer.eval_dataset = {"near": hf.samples(4), "far": hf.samples(8)}
    twin.attach(trainer.model.net)

    def resume():
        twin.see_sum("all have saved", 0)
        trainer.args.max_steps += 2
        return trainer.train(get_last_checkpoint(twin.folder) if twin.folder.exists() else None).training_loss

    def evaluate_a_copy():
        trainer.evaluate()
        other = copy.copy(trainer)
        other.model = other.model_wrapped = hf.Model()
        return _without_timings(other.evaluate())

    calls = {
        "train": lambda: trainer.train().training_loss,
        "evaluate": lambda: _without_timings(trainer.evaluate()),
        "predict": lambda: trainer.predict(hf.samples(8)).predictions.tolist(),
        "resume": resume,
        "copy": evaluate_a_copy,
    }
    # Before the first hook, a callback that was added later knows nothing of its trainer.
    first = [("train", False), ("evaluate", False)] * is_added_later
    for name, fails in [*first, *twin.calls("train", *calls), ("evaluate", False)]:
        twin.attempt(name, calls[name], fails)
        twin.see_weights(trainer.model)
        twin.see("history", list(map(_without_timings, trainer.state.log_history)))
        twin.see("attributes", (sorted(vars(trainer)), trainer._samples, list(trainer.model._forward_pre_hooks)))
    twin.see("replaced", training.replaced_methods(trainer))


def _without_timings(row):
    return {name: value for name, value in row.items() if not name.endswith(_TIMINGS)}


check = functools.partial(jobs.check, program)
