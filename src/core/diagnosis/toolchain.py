"""Checks the tools that Triton runs, looking for each where Triton does. Used by `doctor` and by notes on errors."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from ..utils.signals import raise_if_from_signal
from .findings import Finding, ok, problem

TOOL_TIMEOUT_S = 30.0
_INSTALL_COMPILER = "Install gcc and the C library's headers (apt install build-essential), or set CC to a compiler."
_USUAL_LIBRARIES = ("/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", "/usr/lib64", "/.singularity.d/libs")


def c_compiler() -> Finding:
    topic, chosen = "C compiler", os.environ.get("CC")
    path = (shutil.which("gcc") or shutil.which("clang")) if chosen is None else shutil.which(chosen)
    if not path and chosen is None:
        return problem(topic, "there is no C compiler: neither gcc nor clang is on PATH", _INSTALL_COMPILER)
    if not path:
        cure = "Set CC to one program, with no arguments, or unset it to use gcc."
        return problem(topic, f"there is no C compiler: CC={chosen!r} is not a program", cure)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.c")).write_text("#include <stdlib.h>\nvoid *probe(void) { return malloc(1); }\n")
        code, output = _run(path, str(source), "-shared", "-fPIC", "-o", str(source.with_suffix(".so")))
    if code:
        reason = next((line for line in output.splitlines() if "error" in line), output.strip() or f"exit code {code}")
        return problem(topic, f"the C compiler {path} cannot build a library ({reason})", _INSTALL_COMPILER)
    return ok(topic, path)


def python_headers() -> Finding:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    own = sysconfig.get_paths(scheme=scheme)["include"]
    for folder in [own, *_folders_in("CPATH"), *_folders_in("C_INCLUDE_PATH")]:
        if os.path.isfile(header := os.path.join(folder, "Python.h")):
            return ok("Python.h", header)
    python = "python{}.{}".format(*sys.version_info)
    cure = f"Install Python's headers (apt install {python}-dev, or dnf install {python}-devel)."
    return problem("Python.h", f"Python.h is not in {own}", cure)


def libcuda(name: str) -> Finding:
    """`name` is the file that this Triton links against: older ones need the unversioned link."""
    chosen = os.environ.get("TRITON_LIBCUDA_PATH")
    searched = [chosen] if chosen else _linker_folders() or _folders_in("LD_LIBRARY_PATH")
    for folder in searched + (_folders_in("LIBRARY_PATH") if searched else []):
        if os.path.exists(path := os.path.join(folder, name)):
            return ok("libcuda", path)
    missing = f"{name} is not in " + (f"TRITON_LIBCUDA_PATH={chosen}" if chosen else "the linker's search path")
    for folder in [*searched, *_linker_folders(), *_folders_in("LD_LIBRARY_PATH"), *_USUAL_LIBRARIES]:
        if os.path.exists(os.path.join(folder, name)):
            return problem("libcuda", missing, f"Set TRITON_LIBCUDA_PATH to {folder}, which has it.")
        if os.path.exists(driver := os.path.join(folder, "libcuda.so.1")):
            cure = f"Make a link named {name} to {driver} in any folder, and set TRITON_LIBCUDA_PATH to that folder."
            return problem("libcuda", missing, cure)
    cure = (
        "It comes with NVIDIA's driver. Give a container the GPU (docker --gpus all, apptainer --nv), "
        "or set TRITON_LIBCUDA_PATH to the driver's folder."
    )
    return problem("libcuda", missing, cure)


def ptxas(path: str | None, variable: str, arch: int | None) -> Finding:
    """`variable` is the one that replaces the `ptxas` which Triton uses for this architecture."""
    if not path or not (release := ptxas_release(path)):
        return problem("ptxas", "Triton finds no ptxas that runs", f"Reinstall Triton, or set {variable} to a ptxas.")
    known = {int(number) for number in re.findall(r"'sm_(\d+)", _output_of(path, "--help"))}
    if not (arch and known) or arch in known:
        return ok("ptxas", f"{path}, of CUDA {release}")
    if arch < min(known):
        cure = "Install a build of torch and Triton for an older CUDA, or use a newer GPU."
        return problem("ptxas", f"ptxas {release} ({path}) no longer supports this GPU, sm_{arch}", cure)
    cure = f"Upgrade torch and Triton, or set {variable} to the ptxas of a CUDA toolkit that knows sm_{arch}."
    return problem("ptxas", f"ptxas {release} ({path}) is older than this GPU: it does not know sm_{arch}", cure)


def ptxas_release(path: str) -> str | None:
    found = re.search(r"release (\d+\.\d+)", _output_of(path, "--version"))
    return found.group(1) if found else None


@functools.cache
def _output_of(tool: str, option: str) -> str:
    return _run(tool, option)[1]


def _linker_folders() -> list[str]:
    lines = _run("/sbin/ldconfig", "-p")[1].splitlines()
    return [os.path.dirname(line.split()[-1]) for line in lines if "libcuda.so" in line]


def _folders_in(variable: str) -> list[str]:
    return [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _run(*command: str) -> tuple[int, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TOOL_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise_if_from_signal(error)
        return 1, str(error)
    return done.returncode, done.stdout + done.stderr
