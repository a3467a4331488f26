"""CuTe DSL's passes, under its real users."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from rig.other_compilers import CUTE

pytestmark = pytest.mark.kernels


@pytest.fixture
def compiler():
    return CUTE


def test_flash_attention_4_runs_its_passes_once_and_every_rank_exports_stocks_objects(jobs):
    def work(rank):
        from flash_attn.cute import interface

        callable_type, kernels = sys.modules["cutlass.base_dsl.compiler"].CompileCallable, []
        compile_it = callable_type._compile
        callable_type._compile = lambda *args, **kwargs: kernels.append(compile_it(*args, **kwargs)) or kernels[-1]
        with torch._subclasses.FakeTensorMode():
            q, k, v = (torch.empty(2, 256, 4, 64, dtype=torch.bfloat16, device="cuda") for _ in range(3))
            out, lse = interface._flash_attn_fwd(q, k, v, causal=True, return_lse=True)[:2]
            interface._flash_attn_bwd(q, k, v, out, torch.empty_like(out), lse, 0.125, causal=True)
        return list(map(CUTE.code_of, kernels))

    stock, shared = jobs.stock(work), jobs.run(work, ranks=2, nodes=2)
    assert len(stock.builds) == len(shared.builds) == 4 and shared.results == stock.results * 2


def test_a_received_function_runs_and_checks_its_arguments(jobs):
    def work(rank):
        from cutlass import Float32, cute

        from rig import cute_kernels

        shape = cute.runtime.make_fake_compact_tensor(Float32, (8,), memspace=cute.AddressSpace.generic)
        scale = cute.compile(cute_kernels.scale_on_host, shape, 3, options="--enable-tvm-ffi")
        scale(x := torch.arange(8.0))
        with pytest.raises(ValueError, match="shape"):
            scale(torch.ones(9))
        return x.tolist()

    outcome = jobs.run(work, ranks=2, nodes=2)
    assert len(outcome.builds) == 1 and outcome.results == [[3.0 * each for each in range(8)]] * 2


@pytest.mark.parametrize("option", ["--keep-ptx", "--keep-cubin"])
def test_each_rank_gets_the_dump_that_it_asks_for(jobs, option):
    def work(rank):
        (dumps := rank.cache / "dumps").mkdir()
        os.chdir(dumps)
        CUTE.build()
        CUTE.build(options=f"{option} --dump-dir .")
        return [path.suffix for path in Path().iterdir()]

    outcome = jobs.run(work, ranks=2, nodes=2)
    assert len(outcome.builds) == 3 and outcome.results == [["." + option.removeprefix("--keep-")]] * 2


@pytest.mark.parametrize("env", [{"CUTE_DSL_NO_CACHE": "1"}, {"CUTE_DSL_CACHE_DIR": "helion_cute_autotune_x"}])
def test_nothing_is_kept_where_the_program_keeps_nothing(jobs, env):
    assert jobs.run(ranks=2, nodes=2, env=env).builds == [0, 1] and not jobs.files()


def test_a_spawned_worker_shares_too(jobs):
    def work(rank):
        CUTE.build()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(CUTE.build, (5,))
        return CUTE.build(5)

    outcome = jobs.run(work)
    assert outcome.builds == [0] and outcome.figures[0].compiled == 2


def test_an_unknown_version_is_left_as_it_is_with_one_line(jobs):
    before = lambda rank: (setattr(sys.modules["cutlass"], "__version__", "4.10.0"), rank.export_variables())
    outcome = jobs.run(ranks=2, nodes=2, before=before)
    (warning,) = outcome.warnings
    assert outcome.builds == [0, 1] and "cutlass 4.10.0 is left as it is" in warning and "4.6 to 4.9" in warning


def test_the_caches_of_its_users_are_where_they_are_looked_for(jobs):
    def work(rank):
        from cutlass.base_dsl.cache_helpers import get_default_generated_ir_path
        from flash_attn.cute import cache_utils
        from quack.cache import jit

        from compile_once.core.guards import jit_caches

        theirs = [Path(get_default_generated_ir_path()), cache_utils.get_cache_path(), jit.get_cache_path()]
        ours = {cache.name: cache.folder for cache in jit_caches.installed()}
        assert theirs == [ours[name] for name in ("CuTe DSL", "FlashAttention-4", "QuACK")]
        return theirs

    jobs.run(work)
    moved = jobs.run(work, cache_dir=jobs.folder / "root", move_jit_caches=True).results[0]
    assert all(folder.is_relative_to(jobs.folder / "root") for folder in moved)
