"""The Hugging Face callback, on the real `Trainer`."""

import atexit
import copy
import importlib.util
import os
import pickle
import re
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch

import compile_log
from rig import kernels, traces, training
from rig.programs import run
from rig.ranks import free_port
from rig.training import DEFAULTS, KERNELS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs the extra transformers")
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def clean():
    return (traces.patches(), traces.threads()) == ([], [])


@pytest.mark.slow
@pytest.mark.any_stack
def test_three_ranks_under_accelerate_compile_once_and_their_weights_equal_stocks(cluster):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "3"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), "-m", "rig.hf"]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), compile_log.VARIABLE: str(cluster.folder / "compiles")}
    output = run(cluster, *launch, env=OFFLINE | variables)
    weights = re.findall(r"rank \d equals stock: True, with weights (.*)", output)
    assert len(weights) == 3 and len(set(weights)) == 1
    assert len(compile_log.read(cluster.folder / "compiles")) == KERNELS
    assert f"3 ranks: {KERNELS} kernels compiled" in output and "[compile-once] warning" not in output


def test_scopes_late_compiles_and_closing(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        class Late(hf.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                if state.global_step == 3:
                    kernels.launch(9)

        # The constructor activates, and training closes.
        trainer = hf.trainer(rank.run, logger := hf.Recorder(), callback := CompileOnce(), Late())
        trainer.train()
        total = callback.report().total
        assert [start.phase for start in total.starts] == ["train", "eval"] and clean()
        assert [(each.name, each.phase, each.step) for each in total.late] == [("kernel scale", "train", 3)]
        assert len(logger.rows) == len(trainer.state.log_history)

        trainer.predict(hf.samples(4))
        assert [start.phase for start in callback.report().total.starts] == ["eval"] and clean()

        class Generating(hf.Trainer):
            def _prepare_inputs(self, inputs):
                return super()._prepare_inputs(inputs)

        added = hf.trainer(rank.run, kind=Generating, max_steps=2)
        added.add_callback(callback := CompileOnce(warmup=True))
        added.train()
        assert callback.report().total.starts[0].phase == "train" and clean()

    warnings = "\n".join(cluster.run(scenario, env=OFFLINE).warnings)
    assert "kernel scale compiled at train step 3" in warnings
    assert "the warm-up is skipped: Generating makes its own inputs" in warnings


def test_the_first_step_of_every_evaluation_has_long_timeouts(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        class Evaluating(hf.TrainerCallback):
            def __init__(self, step):
                self.step = step

            def on_step_end(self, args, state, control, **_):
                if state.global_step == self.step:
                    trainer.evaluate(hf.samples(8))

        class Asking(hf.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_evaluate |= state.global_step == 3

        def run(call):
            seen.clear()
            call()
            assert training.timeout_s() == 200 and clean()
            return "".join(seen)

        def look(net, _):  # A capital is a forward pass with long timeouts.
            assert not training.replaced_methods(trainer)
            letter = "t" if net.training else "e"
            seen.append(letter.upper() if training.timeout_s() == 1800 else letter)

        rank.export_variables()
        rank.init_group(200)
        options = {"ddp_backend": "gloo", "per_device_eval_batch_size": 2, "max_steps": 4}
        callbacks = Evaluating(1), CompileOnce(), Evaluating(2), Asking()
        trainer, seen = hf.trainer(rank.run, *callbacks, eval_on_start=True, **options), []
        trainer.eval_dataset = {"near": hf.samples(8), "far": hf.samples(8)}
        trainer.model.net.register_forward_pre_hook(look)
        found = [run(trainer.evaluate), run(trainer.train), run(lambda: trainer.predict(hf.samples(8)))]
        found += [run(trainer.evaluate), run(lambda: trainer.model(torch.ones(2, 8), torch.zeros(2).long()))]
        rank.meet("done")
        return found

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    in_training = "EeEe" + "TT" + "Ee" + "tt" + "Ee" + "tt" + "EeEe" + "tt" + "EeEe"
    assert outcome.values == [["EeEe", in_training, "Ee", "EeEe", "e"]] * 2 and not outcome.warnings
    outcome.assert_compiled_once(KERNELS)


def test_the_job_closes_after_an_error_but_goes_on_after_an_evaluation_in_mid_step(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        def failed(method="train", **options):
            trainer = hf.trainer(rank.run, callback := CompileOnce(warmup=True), max_steps=1, **options)
            failing = trainer.model.register_forward_pre_hook(lambda *_: kernels.launch(-1))
            with failing, pytest.raises(kernels.triton.CompilationError):
                getattr(trainer, method)()
            return trainer, callback.job

        for method, options in (("train", {}), ("train", {"eval_on_start": True}), ("evaluate", {})):
            for then in ("train", "evaluate"):
                trainer, job = failed(method, **options)
                getattr(trainer, then)()
                assert job.closed and clean() and not training.replaced_methods(trainer)
        trainer, job = failed()
        hf.trainer(rank.run, CompileOnce(), max_steps=1).train()
        assert job.closed and clean() and not training.replaced_methods(trainer)

        class Evaluating(hf.TrainerCallback):
            def on_step_begin(self, *_, **__):
                trainer.evaluate()

        trainer = hf.trainer(rank.run, callback := CompileOnce(), Evaluating(), max_steps=1)
        trainer.model.register_forward_pre_hook(lambda model, _: kernels.launch(7 * model.training))
        trainer.train()
        assert callback.report().total.compiled == 1 and clean()

        trainer, job = failed()
        atexit._run_exitfuncs()
        assert job.closed and clean() and not training.replaced_methods(trainer)

    cluster.run(scenario, env=DEFAULTS)


def test_a_copied_trainer_uses_its_own_model_and_no_logits_are_kept(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        def evaluate(*callbacks):
            logits, alive = [], set()
            trainer = hf.trainer(rank.run, *callbacks, per_device_eval_batch_size=4)
            other = copy.copy(trainer)
            other.model = other.model_wrapped = hf.Model()
            other.args.batch_eval_metrics = True
            other.compute_metrics = lambda batch, **_: logits.append(weakref.ref(batch.predictions)) or {}
            other.model.register_forward_pre_hook(lambda *_: alive.update(each() is not None for each in logits))
            loss = other.evaluate()["eval_loss"]
            assert not training.replaced_methods(trainer, other) and clean()
            return loss, alive

        return [evaluate(), *(evaluate(CompileOnce(warmup=on)) for on in (False, True))]

    stock, plain, warm = cluster.run(scenario, env=DEFAULTS)[0]
    assert stock == plain == warm and stock[1] == {False}


class Plain(torch.nn.Module):
    accepts_loss_kwargs = False

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.layer(x), labels)}


def test_the_model_is_saved_scripted_and_compiled_as_on_stock(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        def run(how, *callbacks):
            graphs, model = [], Plain()
            options = {"backend": lambda graph, _: graphs.append(graph.code) or graph.forward, "fullgraph": True}
            torch._dynamo.reset()
            if how == "in place":
                model.compile(**options)
            compiled = torch.compile(model, **options) if how == "wrapped" else model
            settings = {"label_names": ["labels"], "per_device_eval_batch_size": 4, "remove_unused_columns": False}
            trainer = hf.trainer(rank.run, *callbacks, model=compiled, max_steps=2, **settings)
            with warnings.catch_warnings(record=True) as warned:
                for call in (trainer.evaluate, trainer.train, trainer.evaluate, trainer.evaluate):
                    call()
            assert how != "eager" or b"compile_once" not in pickle.dumps(model)
            assert not any("hook" in str(each.message) for each in warned)
            if hasattr(torch.jit, "script"):
                torch.jit.script(model)
            assert not callbacks or (copy.deepcopy(callbacks[0]).job.closed and clean())
            return graphs

        return [(run(how), run(how, CompileOnce())) for how in ("eager", "in place", "wrapped")]

    stock, ours = zip(*cluster.run(scenario, env=DEFAULTS)[0], strict=True)
    assert ours == stock and list(map(len, stock)) == [0, 2, 2]


def test_figures_reach_open_trackers_and_no_callback_and_no_file_has_a_secret(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        logger, callback = hf.Recorder(), CompileOnce(archive="memory://user:hunter2@place/kernels")
        trainer = hf.trainer(rank.run / "out", logger, callback, max_steps=2, save_strategy="epoch")
        trainer.model.net.tuner = kernels.tuned(kernels.configs((64,)))
        wandb, mlflow, comet, board = (mock.Mock() for _ in range(4))
        mlflow.active_run.return_value = None
        comet.get_running_experiment().log_metrics.side_effect = ConnectionError("no route")
        sys.modules.update({"wandb": wandb, "mlflow": mlflow, "comet_ml": comet, "torch.utils.tensorboard": board})
        trainer.args.report_to = ["tensorboard"]
        trainer.train()
        assert len(logger.rows) == len(trainer.state.log_history) and not mlflow.log_metrics.called
        assert wandb.log.call_args == mock.call(
            callback.report().metrics() | {"compile_once/start_s": mock.ANY}, commit=False
        )
        board.SummaryWriter().add_scalar.assert_any_call("compile_once/compiled", 3, 2)
        files = [path for path in (rank.run / "out").rglob("*") if path.is_file()]
        assert {"training_args.bin", "trainer_state.json"} <= {path.name for path in files}
        assert not any(b"hunter2" in path.read_bytes() for path in files)

    outcome = cluster.run(scenario, env=DEFAULTS)
    (warning,) = outcome.warnings
    assert "writing the figures to comet_ml failed (ConnectionError: no route)" in warning
    assert "hunter2" not in outcome.output


@pytest.mark.gpu
def test_liger_trains_as_on_stock(cluster):
    def scenario(rank, library):
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

        from compile_once.callbacks.transformers import CompileOnce

        rank.export_variables()
        os.environ.update(LOCAL_RANK="0", TRITON_CACHE_DIR=str(rank.run / f"triton{rank.node}"))
        callback = CompileOnce(disable=not library, warmup=True)
        set_seed(0)
        config = LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4)
        samples = [dict.fromkeys(("input_ids", "labels"), each) for each in torch.randint(1000, (12, 64))]
        options = {"use_liger_kernel": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
        arguments = TrainingArguments(str(rank.run), report_to=[], save_strategy="no", max_steps=3, **options)
        loss = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples, callbacks=[callback]).train()[1]
        rank.meet("done")
        return loss

    stock, ours = (
        cluster.run(lambda rank, on=on: scenario(rank, on), ranks=2, nodes=2, stand_in=False, env=OFFLINE)
        for on in (False, True)
    )
    ours.assert_compiled_once(len({each.key for each in stock.compiles}))
    assert ours.values == pytest.approx(stock.values, rel=1e-5) and not ours.warnings
