"""Machines that lack one thing that Triton needs. Each function spoils the process of the rank that calls it."""

import os
import shutil
import sysconfig
from pathlib import Path

import triton

from .stack import TRITON


def tritons_ptxas():
    return str(next(Path(triton.__file__).parent.glob("**/bin/ptxas")))


def on_a_host_of_its_own(index):
    """No other rank can then see whether this one's processes are alive."""
    from compile_once.core.utils import processes

    processes._namespace = lambda: f"host{index}"


def without_c_compiler(rank):
    del os.environ["CC"]
    os.environ["PATH"] = str(rank.run)
    if file := shutil.which("file", path=os.defpath):  # `platform.architecture` runs it.
        (rank.run / "file").symlink_to(file)


def without_python_headers(rank):
    paths = sysconfig.get_paths() | {"include": str(rank.run)}
    sysconfig.get_paths = lambda *args, **kwargs: paths


def without_libcuda(rank):
    os.environ["TRITON_LIBCUDA_PATH"] = str(rank.run)


def with_old_ptxas(rank):
    """The GPU is one that Triton's compiler knows and its older `ptxas` does not."""
    # From 3.9 on, LLVM ends the process for an sm_110 with old PTX, before `ptxas` runs. It takes sm_107 as sm_100.
    rank.gpu.arch = 107 if TRITON >= (3, 9) else 110 if TRITON >= (3, 0) else 100
    os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = tritons_ptxas()


LACKS = {
    without_c_compiler: ("there is no C compiler", "Install gcc"),
    without_python_headers: ("Python.h is not in", "-dev"),
    without_libcuda: ("is not in TRITON_LIBCUDA_PATH", "TRITON_LIBCUDA_PATH to"),
    with_old_ptxas: ("is older than this GPU", "Upgrade torch and Triton, or set TRITON_PTXAS"),
}
