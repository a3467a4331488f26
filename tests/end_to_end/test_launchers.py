"""The recipes of docs/activation.md, each under its real launcher. Run with `make test-launchers`."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from rig.programs import EXAMPLES, ROOT, run
from rig.ranks import free_port

pytestmark = pytest.mark.launchers

SCRIPT = """
import sys, torch, torch.distributed as dist
from toy_model import ToyModel, WIDTH

dist.init_process_group("gloo")
ToyModel()(torch.ones(32, WIDTH)).sum().backward()
dist.barrier()
print(f"arguments {sys.argv[1:]}")
"""
VARIABLES = {"PYTHONPATH": str(EXAMPLES), "RAY_USAGE_STATS_ENABLED": "0", "DS_ACCELERATOR": "cpu"}
SHARED = r"2 ranks: \d kernels compiled, [1-9]\d* received"


def recipe(cluster, program, *options):
    """The manual's command for a program, with `options` put before its own and two ranks in place of eight."""
    (cluster.folder / "train.py").write_text(SCRIPT)
    (line,) = re.findall(rf"^{program} (.*)", (ROOT / "docs/activation.md").read_text(), re.MULTILINE)
    words = shlex.split(line.replace(" 8 ", " 2 "))
    first = words[:1] * (program == "accelerate")
    return run(cluster, Path(sys.executable).with_name(program), *first, *options, *words[len(first) :], env=VARIABLES)


def test_accelerate(cluster):
    output = recipe(cluster, "accelerate", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}")
    assert re.search(SHARED, output) and output.count("arguments ['--lr', '3e-4']") == 2


def test_deepspeed(cluster):
    output = recipe(cluster, "deepspeed", "--num_accelerators=2", f"--master_port={free_port()}")
    assert re.search(SHARED, output) and "arguments ['--local_rank=1', '--lr', '3e-4']" in output


@pytest.mark.parametrize("example", ["spawn.py", "ray_train.py"])
def test_examples(cluster, example):
    output = run(cluster, sys.executable, EXAMPLES / example, env=VARIABLES)
    assert re.search(SHARED, output) and "eval loss" in output


def test_a_notebook(cluster):
    cells = [
        "import compile_once; job = compile_once.activate()",
        "job = compile_once.activate(warmup=True)",
        "job = compile_once.activate(warmup=True)",
        "job.close(); import os; print('ended:', job.settings.warmup, 'TRITON_CACHE_MANAGER' in os.environ)",
    ]
    shell = "from IPython.core.interactiveshell import InteractiveShell as Shell"
    program = f"{shell}\nfor cell in {cells!r}: Shell.instance().run_cell(cell).raise_error()"
    assert "ended: True False" in run(cluster, sys.executable, "-c", program, env={"IPYTHONDIR": str(cluster.folder)})
