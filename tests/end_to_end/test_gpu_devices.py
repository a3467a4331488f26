"""A node on which rank N has `cuda:N`, on one real GPU that `rig/several_devices.c` shows as several."""

import os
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
