"""What a rank's children inherit works without the library, and its spawned workers still share."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest

import compile_once
from rig import kernels
from rig.stack import TORCH, needs_triton_3

DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}
WITHOUT_THE_LIBRARY = """
import sys
sys.modules["compile_once"] = None
import pickle, compile_log, rig.driver, rig.kernels
pickle.loads(sys.stdin.buffer.read())
compile_log.install(0)
rig.driver.Gpu(0).install()
rig.kernels.launch(0, 1)
"""


def launch_in_worker():
    import compile_log
    from rig.driver import Gpu

    compile_log.install(0)
    Gpu(0).install()
    kernels.launch(0, 1)


@needs_triton_3  # Stock Triton 2.3 has other keys in every process.
def test_a_child_without_the_library_has_its_stock_cache_and_leaves_ours_alone(cluster):
    def scenario(rank):
        with compile_once.activate():
            kernels.launch(2)
            for_spawned = pickle.dumps(multiprocessing.Process()._config["compile_once"])
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY], input=for_spawned, env=variables, check=True)
            kernels.launch(1)

    cluster.run(lambda rank: kernels.launch(0))
    outcome = cluster.run(scenario, env=DEFAULTS)
    assert len(outcome.compiles) == 3 and not outcome.warnings
    assert len(list(cluster.folder.glob("node0/triton/*/scale.cubin"))) == 2


@pytest.mark.any_stack
def test_a_spawned_worker_shares_with_its_rank(cluster):
    def scenario(rank):
        with compile_once.activate():
            kernels.launch(0)
            worker = multiprocessing.get_context("spawn").Process(target=launch_in_worker)
            worker.start()
            worker.join()
            kernels.launch(1)
        return worker.exitcode, "compile_once" in multiprocessing.Process()._config

    outcome = cluster.run(scenario, env=DEFAULTS)
    outcome.assert_compiled_once(2)
    assert outcome[0] == (0, False) and not outcome.warnings


@pytest.mark.skipif(TORCH < (2, 8), reason="this torch starts that process through multiprocessing")
@pytest.mark.inductor_imported
def test_the_process_that_times_for_inductor_finds_the_kernels_that_its_rank_has_compiled(cluster):
    def scenario(rank):
        from torch._inductor.autotune_process import TuningProcess

        with compile_once.activate():
            kernels.launch(0)
            process = TuningProcess(None)
            process.put(launch_in_worker)
            process.get()
            process.shutdown()
        return process.process.returncode

    outcome = cluster.run(scenario, env=DEFAULTS)
    outcome.assert_compiled_once(2)
    assert outcome[0] == 0 and not outcome.warnings
