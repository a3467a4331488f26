"""The Hugging Face callback, on the real `Trainer`."""

import importlib.util
import os
import re
import sys

import pytest
import torch

import compile_log
from rig import kernels, traces
from rig.programs import run
from rig.ranks import free_port
from rig.training import KERNELS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs the extra transformers")
OFFLINE = {"HF_HUB_OFFLINE": "1"}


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


def test_scopes_late_compiles_loggers_and_closing(cluster):
    def scenario(rank):
        from compile_once.callbacks.transformers import CompileOnce
        from rig import hf

        class Late(hf.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                if state.global_step == 3:
                    kernels.launch(9)

        def clean():
            return (traces.patches(), traces.threads()) == ([], [])

        # The constructor activates, and training closes.
        trainer = hf.trainer(rank.run, logger := hf.Recorder(), callback := CompileOnce(), Late())
        trainer.train()
        total = callback.report().total
        assert [start.phase for start in total.starts] == ["train", "eval"] and clean()
        assert [(each.name, each.phase, each.step) for each in total.late] == [("kernel scale", "train", 3)]
        ours = [row for row in logger.rows if "compile_once/compiled" in row]
        assert ours[-1]["compile_once/compiled"] == KERNELS + 1
        assert len(logger.rows) - len(ours) == len(trainer.state.log_history)

        trainer.predict(hf.samples(4))
        assert [start.phase for start in callback.report().total.starts] == ["test"] and clean()

        trainer.model.register_forward_pre_hook(lambda *_: kernels.launch(-1))
        for fail in (trainer.train, trainer.evaluate):
            with pytest.raises(kernels.triton.CompilationError):
                fail()
            assert clean()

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
