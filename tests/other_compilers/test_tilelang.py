"""TileLang's kernels and folders."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from rig.namespaces import mounted
from rig.other_compilers import TILELANG, WAYS_TO_A_HEADER, unrelated_headers, users_header

pytestmark = pytest.mark.kernels


@pytest.fixture
def compiler():
    return TILELANG


def on_cpu(rank, factor=3):
    return TILELANG.run_on_cpu(factor)


TRIPLED = [3.0 * each for each in range(8)]


def test_flas_kernels_are_built_once_and_every_rank_loads_stocks_code(jobs):
    def work(rank):
        from fla.ops.hc.tilelang import hc_pre_bwd_kernel, hc_pre_fwd_kernel

        shapes = 128, 4, 256, "bfloat16", "float32", 128
        return [TILELANG.code_of(kernel(*shapes)) for kernel in (hc_pre_fwd_kernel, hc_pre_bwd_kernel)]

    outcome = jobs.run(work, ranks=2, nodes=2)
    assert len(outcome.builds) == 2 and outcome.results == jobs.stock(work).results * 2


def test_a_received_kernel_runs_and_is_built_again_once_tilelangs_cache_is_deleted(jobs):
    outcome = jobs.run(on_cpu, ranks=2, nodes=2)
    assert outcome.results == [TRIPLED] * 2 and len(outcome.builds) == 1
    for folder in jobs.folder.glob("node*/tl"):
        shutil.rmtree(folder)
    assert len(jobs.run(on_cpu, ranks=2, nodes=2).builds) == 1


def test_the_live_cache_leaves_a_network_mount_whose_folders_are_still_read(jobs):
    home = jobs.folder / "home"

    def on_the_mount(*folders):
        def before(rank):
            psutil.disk_partitions = mounted((home, "nfs"))
            os.environ.update(TILELANG_CACHE_DIR=":".join(str(home / each) for each in folders), TMPDIR=str(rank.cache))
            rank.cache.mkdir(exist_ok=True)

        return before

    def work(rank):
        from tilelang.autotuner import AutoTuner

        return on_cpu(rank), on_cpu(rank, 4), AutoTuner(None, []).write_cache_dir

    jobs.stock(on_cpu, before=on_the_mount("team"))
    first = jobs.run(work, before=on_the_mount("own", "team"))
    assert first.builds == [0] and first.results[0][0] == TRIPLED and first.results[0][2].is_relative_to(home / "own")
    assert [path.name for path in (home / "own").iterdir()] == [f"compile-once-{os.getuid()}"]
    assert "the archive is" in first.log and not first.warnings
    assert jobs.run(work, on="new", before=on_the_mount("own", "team")).builds == []
    shutil.rmtree(home / "own")
    assert jobs.run(work, before=on_the_mount("own", "team")).builds == [0]


@pytest.mark.parametrize("kind", ["dump", "flag", "include", "callback"])
def test_a_kernel_that_its_key_does_not_describe_or_that_is_being_debugged_is_left_to_each_rank(jobs, kind):
    def work(rank):
        import tilelang

        (own := rank.cache / "own").mkdir()
        os.chdir(own)
        options = {
            "dump": {"pass_configs": {"tl.enable_dump_ir": True, "tl.dump_ir_path": "dumps"}},
            "flag": {"compile_flags": [f"-I{rank.folder}"]},
        }.get(kind, {})
        if kind == "callback":
            tilelang.engine.register_cuda_postproc(lambda code, target: code)
        if kind == "include":
            (rank.folder / "own.h").touch()
            TILELANG.build(prelude=f'// Of the user.\n#include "{rank.folder}/own.h"\n')
        else:
            TILELANG.run_on_cpu(**options)
        return Path("dumps").exists()

    outcome = jobs.run(work, ranks=2, nodes=2)
    assert outcome.builds == [0, 1] and outcome.results == [kind == "dump"] * 2 and not jobs.files()


@pytest.mark.parametrize("way", WAYS_TO_A_HEADER)
def test_new_nodes_see_an_edit_to_a_header_of_the_users(jobs, way):
    header, include, env = users_header(jobs.folder, way)
    work = lambda rank: TILELANG.run_on_cpu(prelude=include)
    for factor in (1, 2):
        header(factor)
        outcome = jobs.run(work, on=f"job{factor}-", archive=str(jobs.folder / "archive"), env=env)
        assert outcome.results == [[factor * each for each in range(8)]]


def test_a_kernel_with_known_headers_is_shared_while_variables_lead_to_unrelated_ones(jobs):
    headers = "cstdint", "cuda_fp16.h", "cutlass/cutlass.h", "tl_templates/cuda/reduce.h"
    work = lambda rank: TILELANG.build(prelude="".join(f"#include <{name}>\n" for name in headers))
    outcome = jobs.run(work, ranks=2, nodes=2, env=unrelated_headers(jobs.folder))
    assert len(outcome.builds) == 1 and not outcome.warnings


def test_nothing_is_imported_or_made_until_the_program_imports_a_compiler(cluster):
    def scenario(rank):
        import compile_once

        (home := rank.folder / "home").mkdir()
        os.environ["HOME"], psutil.disk_partitions = str(home), mounted((home, "nfs"))
        with compile_once.activate():
            untouched = {"tilelang", "cutlass", "tvm_ffi"}.isdisjoint(sys.modules) and not any(home.iterdir())
            import tilelang

            return untouched, os.listdir(home / ".tilelang" / "cache"), tilelang.env.get_cache_write_dir()

    untouched, on_the_mount, live = cluster.run(scenario, stand_in=False)[0]
    assert untouched and on_the_mount == [f"compile-once-{os.getuid()}"]
    assert Path(live).is_relative_to(cluster.folder / "tmp")


def test_an_unknown_version_is_left_as_it_is_with_one_line(jobs):
    before = lambda rank: (setattr(sys.modules["tilelang"], "__version__", "0.1.17"), rank.export_variables())
    outcome = jobs.run(on_cpu, ranks=2, nodes=2, before=before)
    (warning,) = outcome.warnings
    assert outcome.builds == [0, 1] and "tilelang 0.1.17 is left as it is" in warning and "0.1.16" in warning
