"""A node on which rank N has `cuda:N`, on one real GPU that `rig/several_devices.c` shows as several."""

import os
import re
import shutil
import sys

import pytest

from rig import programs, several_devices

RIG = programs.ROOT / "tests" / "rig"
RANKS = 3


@pytest.mark.gpu
@pytest.mark.parametrize("program", ["default", "reduce-overhead", "tuned"])
def test_a_rank_opens_no_context_on_another_ranks_device_and_has_stocks_loss(cluster, program):
    def job(disable):
        (folder := cluster.folder / f"devices{disable}").mkdir()
        env = several_devices.build(folder, RANKS) | {"TRITON_LIBCUDA_PATH": ""}
        env |= {"COMPILE_ONCE_DISABLE": disable, "PYTHONPATH": os.pathsep.join(sys.path)}
        shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
        programs.run(cluster, *programs.torchrun(RANKS), RIG / "node_program.py", program, env=env)
        losses = [float((cluster.folder / f"loss{rank}").read_text()) for rank in range(RANKS)]
        return losses, {path.name for path in folder.glob("contexts/[0-9]*")}

    (expected, stock_contexts), (losses, contexts) = job("1"), job("0")
    assert contexts == stock_contexts == {f"{rank}-{rank}" for rank in range(RANKS)}
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
def test_an_unedited_script_on_nccl_is_activated_by_the_variable(cluster):
    def job(auto):
        (folder := cluster.folder / f"devices{auto}").mkdir()
        env = several_devices.build(folder, RANKS) | {"TRITON_LIBCUDA_PATH": "", "COMPILE_ONCE_AUTO": auto}
        shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
        script = [
            "sh",
            "-c",
            'NCCL_HOSTID=node$RANK exec "$@"',
            "-",
            sys.executable,
            programs.EXAMPLES / "plain_ddp.py",
        ]
        output = programs.run(cluster, *programs.torchrun(RANKS), "--no-python", *script, env=env)
        return output, [float(loss) for loss in re.findall(r"last loss (\S+)", output)]

    (_, expected), (output, losses) = job("0"), job("1")
    assert re.search(rf"{RANKS} ranks: [1-9]\d* kernels compiled, [1-9]\d* received.* 0 fallbacks", output)
    assert len(losses) == RANKS and losses == pytest.approx(expected, rel=1e-3)
