"""The real compilers besides Triton, behind one interface. A GPU kernel is not launched, but gives its code."""

import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import compile_once
from compile_once.core.compilers import verify

from .ranks import Cluster
from .stack import TORCH

FOR_HOPPER = {
    "TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_90a"}',
    "CUTE_DSL_ARCH": "sm_90a",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
}


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def wrap(owner, name, before):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        before(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


WAYS_TO_A_HEADER = ["default folder", "macro", "CPATH", "shadow in CPATH", "shadow in CPLUS_INCLUDE_PATH"]


def users_header(folder, way):
    """A function that writes a header with `FACTOR`, the lines by which a kernel gets it, and the job's variables."""
    (headers := folder / "headers").mkdir()
    name, include, rest, env = "mine.h", "#include <mine.h>", "", {"CXX": "g++"}
    if way.startswith("shadow"):
        name, include, rest = "features.h", "#include <cmath>", "#include_next <features.h>\n"
    if way == "macro":
        include = "#define MINE <mine.h>\n#include MINE"
    if way.endswith("PATH"):
        env[way.split()[-1]] = f"/nowhere:{headers}"
    else:
        (wrapper := folder / "g++").write_text(f'#!/bin/sh\nexec g++ -idirafter {headers} "$@"\n')
        wrapper.chmod(0o755)
        env["CXX"] = str(wrapper)
    return lambda factor: (headers / name).write_text(f"#define FACTOR {factor}\n{rest}"), include, env


def unrelated_headers(folder):
    """The variables that a cluster's modules set."""
    (folder / "modules" / "sys").mkdir(parents=True)
    for name in ("mpi.h", "zlib.h", "cuda_fp16.h", "sys/capability.h"):
        (folder / "modules" / name).write_text("#error no kernel reads this\n")
    return {"CPATH": f"{folder}/modules:/usr/include:", "CPLUS_INCLUDE_PATH": f"{folder}/modules"}


class Cpp:
    name, preload, file = "C++", "rig.preload_inductor", "kernel.so"

    def watch(self, action):
        from torch._inductor import config, cpp_builder

        config.cpp.vec_isa_ok = False  # Finding the processor's instructions takes a minute.
        wrap(cpp_builder.CppBuilder, "build", lambda builder: action())

    def build(self, factor=2, is_broken=False):
        from torch._inductor.codecache import CppCodeCache

        source = f'extern "C" int scaled(int x) {{ return x * {"undeclared" if is_broken else factor}; }}'
        return CppCodeCache.load(source).scaled(21)

    def miscompile(self):
        from torch._inductor import cpp_builder

        wrap(cpp_builder.CppBuilder, "build", lambda builder: setattr(builder, "_cflags_args", "-shared -fPIC -O0"))


class TileLang:
    name, preload, file = "TileLang", "rig.preload_kernels", "executable.so"

    def watch(self, action):
        from tilelang.jit import JITKernel

        wrap(JITKernel, "_compile_and_create_adapter", lambda *_: action())

    def build(self, factor=2, is_broken=False, prelude=None, **options):
        import tilelang

        from . import tilelang_kernels

        function = tilelang_kernels.scale(factor, "#error this kernel is broken" if is_broken else prelude)
        return self.code_of(tilelang.compile(function, **options))

    def run_on_cpu(self, factor=3, prelude=None, **options):
        """The one kind of kernel that can be launched here, and the quickest to build."""
        import tilelang

        from . import tilelang_kernels

        x, y = torch.arange(8.0), torch.zeros(8)
        function = tilelang_kernels.scale_by_macro(prelude) if prelude else tilelang_kernels.scale_on_cpu(factor)
        tilelang.compile(function, target="c", execution_backend="cython", **options)(x, y)
        return y.tolist()

    def code_of(self, kernel):
        """What the rank has loaded, without the names of nvcc's temporary files."""
        library = Path(kernel._tilelang_cache_path, self.file).read_bytes()
        instructions = list(verify.instructions(library[library.index(b"\x7fELF", 1) :]))
        assert len(instructions) > 8
        return digest(kernel.get_kernel_source(), kernel.get_host_source(), instructions)

    def miscompile(self):
        from tilelang.contrib import nvcc

        compile_cuda = nvcc.compile_cuda
        nvcc.compile_cuda = lambda code, *args, **kwargs: compile_cuda(code.replace(" * 0x", " + 0x"), *args, **kwargs)


class Cute:
    name, preload, file = "CuTe DSL", "rig.preload_kernels", "module.mlirbc"

    def watch(self, action):
        from cutlass.base_dsl.compiler import Compiler

        wrap(Compiler, "compile", lambda _, module, pipeline, *rest: "cubin" in pipeline and action())

    def build(self, factor=2, is_broken=False, options=""):
        from . import cute_kernels

        return self.code_of(cute_kernels.compiled(factor, is_broken, options))

    def code_of(self, kernel):
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            kernel.export_to_c(object_file_path=file.name, function_name="kernel")
            return digest(Path(file.name).read_bytes())

    def miscompile(self):
        compiler = sys.modules["cutlass.base_dsl.compiler"].Compiler
        stock = compiler.compile
        compiler.compile = lambda self, module, pipeline, *args, **kwargs: stock(
            self, module, pipeline.replace("opt-level=3", "opt-level=0"), *args, **kwargs
        )


CPP, TILELANG, CUTE = Cpp(), TileLang(), Cute()
needs_cpp_hooks = pytest.mark.skipif(TORCH < (2, 7), reason="C++ kernels are shared from torch 2.7")
EACH = [
    pytest.param(CPP, id="cpp", marks=[needs_cpp_hooks, pytest.mark.slow]),
    pytest.param(TILELANG, id="tilelang", marks=pytest.mark.kernels),
    pytest.param(CUTE, id="cute", marks=pytest.mark.kernels),
]


class Jobs:
    """Runs jobs with one compiler. An outcome's `builds` has the rank of each build, as counted at the compiler."""

    def __init__(self, folder, libcuda, compiler, preload=None):
        self.folder, self.compiler = folder, compiler
        self._cluster = Cluster(folder, libcuda, preload or compiler.preload)

    def run(
        self, work=None, ranks=1, nodes=1, *, before=None, in_build=None, on="node", may_die=(), env=None, **settings
    ):
        """Each rank gives what `work` returns, and its own figures. `on` names the nodes, so that others are new."""
        compiler = self.compiler

        def scenario(rank):
            def note_build():
                with open(rank.run / "builds", "a") as file:
                    print(rank.index, file=file)
                if in_build:
                    in_build(rank)

            rank.cache = rank.folder / f"{on}{rank.node}"
            folders = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TILELANG_CACHE_DIR": "tl"}
            os.environ.update({name: str(rank.cache / folder) for name, folder in folders.items()})
            if before:
                before(rank)
            compiler.watch(note_build)
            with compile_once.activate(**settings) as job:
                if rank.world > 1:
                    rank.init_group()
                value = work(rank) if work else compiler.build()
                figures = job.report().ranks.get(rank.index)
                rank.signal(f"end-{rank.index}")
                for index in set(range(rank.world)) - set(may_die):
                    rank.wait_for(f"end-{index}")
                if may_die:  # A close would wait for them.
                    raise _Done((value, figures))
            return value, figures

        def until_done(rank):
            try:
                return scenario(rank)
            except _Done as done:
                return done.args[0]

        outcome = self._cluster.run(
            until_done, ranks, nodes, may_die=may_die, stand_in=False, env=FOR_HOPPER | (env or {})
        )
        builds = max(self.folder.glob("run*"), key=lambda run: int(run.name[3:])) / "builds"
        outcome.builds = sorted(map(int, builds.read_text().split())) if builds.exists() else []
        outcome.results = [each and each[0] for each in outcome]
        outcome.figures = [each and each[1] for each in outcome]
        return outcome

    def stock(self, work=None, **options):
        return self.run(work, on="stock", disable=True, **options)

    def files(self, on="node"):
        """Our copies of the compiler's output."""
        return list(self.folder.glob(f"{on}*/triton/*/v1/*/*/{self.compiler.file}"))


class _Done(Exception):
    """A job that is left by an error does not wait for its peers."""


def error_of(build, rank):
    """Its type and text, without the node's folder and the names of temporary files."""
    with pytest.raises(Exception) as caught:
        build()
    text = str(caught.value).replace(str(rank.cache), "")
    return type(caught.value).__name__, re.sub(r"tmp\w{8}|run\d+", "", text)
