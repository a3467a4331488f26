"""torch's own ways of caching work as on stock. Inductor compiles for the stand-in GPU, so outputs are garbage."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import triton

import compile_once
from rig import inductor, kernels
from rig.stack import TORCH

NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def model(x):
    return (x * 2).tanh().sum(1)


@pytest.mark.inductor_imported
@pytest.mark.skipif(TORCH < (2, 7), reason="needs save_cache_artifacts")
def test_saved_cache_artifacts_spare_every_compile_from_stock_to_the_library_and_back(cluster):
    def job(library, artifacts=None):
        def scenario(rank):
            inductor.install(rank)
            from torch._inductor.runtime import triton_heuristics

            triton_heuristics._resolve_load_device = lambda _, kind: None if kind == "cpu" else 0  # 2.16 asks CUDA.
            with compile_once.activate(disable=not library):
                if artifacts:
                    torch.compiler.load_cache_artifacts(artifacts)
                torch.compile(model)(torch.ones(128, 2048))
                return torch.compiler.save_cache_artifacts()[0]

        shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
        return cluster.run(scenario, env=NO_WORKERS)

    for saver_has_library in (False, True):
        saved = job(saver_has_library)
        assert saved.compiles and not job(not saver_has_library, saved[0]).compiles


def test_a_fresh_cache_compiles_and_times_all_again_and_leaves_no_descriptor(cluster):
    def scenario(rank):
        from torch._inductor import codecache, utils

        def work():
            before = len(rank.gpu.timed)
            tuner = triton.autotune(kernels.configs((32, 64)), [])(triton.jit(kernels.scale.fn))
            kernels.launch_tuned(tuner)
            codecache.write("pass", "py")
            return len(rank.gpu.timed) > before, len(os.listdir("/proc/self/fd"))

        fresh_cache = getattr(utils, "fresh_cache", None) or utils.fresh_inductor_cache
        with compile_once.activate(archive=rank.folder / "archive"):
            work()
            rounds = []
            for _ in range(3):
                with fresh_cache():
                    rounds.append(work())
                    assert len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/scale.cubin"))) == 2
            return rounds, work()[0]

    outcome = cluster.run(scenario, env=NO_WORKERS)
    rounds, is_timed_afterwards = outcome[0]
    assert rounds == [(True, rounds[0][1])] * 3 and not is_timed_afterwards
    assert len(outcome.compiles) == 2 * 4


@pytest.mark.any_stack
def test_a_folder_that_the_program_sets_after_activation_does_not_end_the_sharing(cluster):
    def scenario(rank):
        with compile_once.activate():
            os.environ["TRITON_CACHE_DIR"] = str(rank.run / f"own{rank.index}")
            rank.init_group()
            kernels.launch(0)
            rank.meet("done")

    cluster.run(scenario, ranks=2, nodes=2).assert_compiled_once(1)


def negate(x):
    return -x


def let_torch_find_a_driver():
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)


@pytest.mark.skipif(TORCH < (2, 16), reason="needs torch.compiler.precompile")
def test_a_precompiled_artifact_carries_its_kernels_and_winners_in_both_directions(cluster):
    files = {"artifact_path": cluster.folder / "model.py", "cache_path": cluster.folder / "model.cache"}

    def job(library, captures):
        def scenario(rank):
            from torch.compiler import precompile

            let_torch_find_a_driver()
            tuner = kernels.tuned(kernels.configs((32, 64)))
            with compile_once.activate(disable=not library):
                if captures:
                    kernels.launch_tuned(tuner)  # The library has these kernels, and the artifact still needs them.
                    with precompile.capture(negate, backend="eager", **files) as captured:
                        captured(torch.ones(4))
                        winner = kernels.launch_tuned(tuner)
                    return winner, True
                assert precompile.load(*files.values())(torch.ones(4)).tolist() == [-1] * 4
                return kernels.launch_tuned(tuner), bool(rank.gpu.timed)

        shutil.rmtree(cluster.folder / "node0" / "triton", ignore_errors=True)
        return cluster.run(scenario, env=NO_WORKERS)

    for saver_has_library in (False, True):
        winner, _ = job(saver_has_library, captures=True)[0]
        served = job(not saver_has_library, captures=False)
        assert served[0] == (winner, False) and not served.compiles
