"""An unmodified llm-foundry, from the YAML in `examples/`. Run with `make test-foundry`."""

import re

import numpy as np
import pytest

from rig.namespaces import needs_mounts
from rig.programs import EXAMPLES, composer, run

pytestmark = [pytest.mark.foundry, needs_mounts]
VOCABULARY = 64


def write_inputs(folder):
    from streaming import MDSWriter
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokens = np.random.default_rng(0).integers(1, VOCABULARY, (32, 32), dtype=np.int32)
    for split in ("train", "val"):
        with MDSWriter(out=str(folder / "data" / split), columns={"tokens": "ndarray:int32"}) as writer:
            for row in tokens:
                writer.write({"tokens": row})
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0").save_pretrained(
        folder / "tokenizer"
    )


def test_a_tiny_mpt_trains_and_evaluates_with_the_losses_of_stock(cluster):
    def foundry(command, config, *overrides, **env):
        own_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
        inputs = [f"variables.tokenizer={cluster.folder / 'tokenizer'}", f"variables.vocab_size={VOCABULARY}"]
        program = [*composer(2), "-m", "llmfoundry.cli.cli", command, EXAMPLES / config, *inputs, *overrides]
        return run(cluster, *own_shm, *program, env=env | {"HF_HUB_OFFLINE": "1"})

    def losses(output):
        return re.findall(r"(?:loss/train/total|eval/LanguageCrossEntropy): ([\d.]+)", output)

    write_inputs(cluster.folder)
    stock = foundry("train", "llm_foundry.yaml", COMPILE_ONCE_DISABLE="1")
    ours = foundry("train", "llm_foundry.yaml", "algorithms.compile_once.warmup=true", "save_folder=checkpoints")
    evaluated = foundry("eval", "llm_foundry_eval.yaml")
    assert len(losses(stock)) >= 6 and losses(ours) == losses(stock)
    assert losses(evaluated)[-1] == losses(stock)[-1]
    for output in (ours, evaluated):
        assert "sharing Triton kernels on 2 ranks" in output and "2 ranks: nothing was compiled" in output
        assert "warm-up" not in output
    assert "sharing Triton kernels" not in stock
