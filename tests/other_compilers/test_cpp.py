"""Inductor's C++ kernels, which run here."""

import os
import shutil
import sys

import pytest
import torch

from rig.other_compilers import CPP, WAYS_TO_A_HEADER, Jobs, needs_cpp_hooks, unrelated_headers, users_header, wrap
from rig.stack import TORCH

pytestmark = [needs_cpp_hooks, pytest.mark.slow]


@pytest.fixture
def compiler():
    return CPP


def test_a_graph_with_no_triton_is_built_once_and_new_nodes_precompile_no_header(cluster, libcuda):
    jobs = Jobs(cluster.folder, libcuda, CPP, "rig.preload_no_triton")

    def with_own_headers(rank):
        from torch._inductor import codecache, cpp_builder

        codecache._HEADER_DIR = codecache._HEADER_LOCK_DIR = str(rank.cache / "headers")
        wrap(cpp_builder.CppBuilder, "build", has_the_graphs_flags)

    def has_the_graphs_flags(builder):
        assert "-fno-unsafe-math-optimizations" not in builder.get_command_line()

    def work(rank):
        options = {"cpp.enable_unsafe_math_opt_flag": True}
        return torch.compile(lambda x: x * 2 + 1, options=options)(torch.arange(4.0)).tolist()

    options = {"before": with_own_headers, "archive": str(jobs.folder / "archive")}
    options["env"] = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "TORCHINDUCTOR_WORKER_START": "fork"}
    cold = jobs.run(work, ranks=2, nodes=2, **options)
    new = jobs.run(work, on="new", **options)
    assert cold.results + new.results == [[1, 3, 5, 7]] * 3 and not cold.warnings
    assert len(set(cold.builds)) == 1 and new.builds == []
    assert sum(each.compiled for each in cold.figures) == new.figures[0].restored == 1
    assert len(list(jobs.folder.rglob("*.gch"))) == (TORCH >= (2, 8))


def test_another_compiler_or_processor_gets_a_build_of_its_own(jobs):
    (wrapper := jobs.folder / "c++").write_text('#!/bin/sh\n[ "$1" = --version ] && echo "$RELEASE"\nexec g++ "$@"\n')
    wrapper.chmod(0o755)

    def before(rank):
        from compile_once.core.compilers import host

        sys.modules["torch._inductor.config"].cpp.cxx = (None, str(wrapper))
        os.environ["RELEASE"] = "g++ 2" if rank.index == 2 else "g++ 1"
        if rank.index == 3:
            host._processor = lambda: ["model : 0"]

    outcome = jobs.run(ranks=4, nodes=4, before=before)
    assert outcome.builds[1:] == [2, 3] and outcome.results == [42] * 4


def test_a_kernel_that_includes_the_users_header_is_left_to_each_node(jobs):
    def work(rank):
        from torch._inductor.codecache import CppCodeCache

        (rank.cache / "factor.h").write_text(f"#define FACTOR {rank.index}")
        source = '#include <factor.h>\nextern "C" int factor() { return FACTOR; }'
        # One path, at which each node has a header of its own: the compiler runs three folders below the node's.
        return CppCodeCache.load_async(source, extra_flags=["-I/proc/self/cwd/../../.."])().factor()

    outcome = jobs.run(work, ranks=2, nodes=2)
    assert outcome.results == outcome.builds == [0, 1] and not jobs.files()


def test_deleting_inductors_cache_has_its_kernels_built_again(jobs):
    jobs.run()
    shutil.rmtree(jobs.folder / "node0" / "inductor")
    assert jobs.run().builds == [0]


def test_a_library_of_several_steps_is_shared_whole(jobs):
    if TORCH < (2, 8):
        pytest.skip("this torch builds each library in one step")

    def work(rank):
        from torch._inductor.codecache import CppCodeCache

        sys.modules["torch._inductor.config"].cpp_cache_precompile_headers = False
        main = 'int half(); extern "C" int answer() { return 2 * half(); }'
        return CppCodeCache.load(main, optimized_code=f"int half() {{ return {21 + rank.index // 2}; }}").answer()

    outcome = jobs.run(work, ranks=3, nodes=3)
    assert outcome.results == [42, 42, 44] and len(outcome.builds) == 6


@pytest.mark.parametrize("way", WAYS_TO_A_HEADER)
def test_new_nodes_see_an_edit_to_a_header_of_the_users(jobs, way):
    header, include, env = users_header(jobs.folder, way)

    def before(rank):
        sys.modules["torch._inductor.config"].cpp.cxx = (None, env["CXX"])

    def work(rank):
        from torch._inductor.codecache import CppCodeCache

        return CppCodeCache.load(f'{include}\nextern "C" int answer() {{ return FACTOR; }}').answer()

    options = {"archive": str(jobs.folder / "archive"), "before": before, "env": env}
    for factor in (1, 2):
        header(factor)
        assert jobs.run(work, on=f"job{factor}-", **options).results == [factor]


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_a_graph_is_shared_while_variables_lead_to_unrelated_headers(jobs, cpp_wrapper):
    def work(rank):
        return torch.compile(lambda x: x * 2 + 1, options={"cpp_wrapper": cpp_wrapper})(torch.arange(4.0)).tolist()

    options = {"archive": str(jobs.folder / "archive"), "env": unrelated_headers(jobs.folder)}
    assert jobs.run(work, **options).builds
    new = jobs.run(work, on="new", **options)
    assert new.results == [[1, 3, 5, 7]] and new.builds == []
