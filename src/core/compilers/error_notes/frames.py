"""Reads which kernel failed, and at which stage, from Triton's and Inductor's frames that an error has unwound.

Nothing has to be recorded beforehand, so a launch that succeeds pays nothing.
"""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...diagnosis import toolchain
from ...diagnosis.failure import Failure, Resources, Stage
from ...diagnosis.findings import Finding, Level
from ...utils.signals import suppress
from .. import device, tools
from ..versions import argument_name

_PACKAGES = ("triton.", "torch._inductor.runtime.", "torch._inductor.triton_heuristics")
_STAGES = {
    **dict.fromkeys(("_build", "compile_module_from_src", "make_stub", "libcuda_dirs"), Stage.BUILD),
    **dict.fromkeys(("_init_handles", "_raise_error", "make_launcher"), Stage.LOAD),
    "_create_driver": Stage.START,
    "compile": Stage.COMPILE,
}
_OPTIONS = ("num_warps", "num_stages", "num_ctas")
_MAX_THREADS = 1024


class Launch(NamedTuple):
    """What the wrapper of a first launch knows. The frames that hold it are its callers, and not in the traceback."""

    kernel: Any
    grid: tuple[int, ...]
    config: Any = None


def read(error: BaseException, launch: Launch | None = None) -> Failure | None:
    """`None` for an error that did not come from compiling, loading or launching a kernel."""
    unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = list(filter(_is_compiler_frame, reversed(unwound)))
    stage = Stage.LAUNCH if launch else next(filter(None, map(_stage_in, frames)), None)
    if not stage:
        return None

    def local(names: str, fits: Callable[[Any], object]) -> Any:
        values = (frame.f_locals.get(name) for frame in frames for name in names.split())
        return next((value for value in values if value is not None and fits(value)), None)

    compiler = sys.modules["triton.compiler.compiler"]
    # Inductor's launchers keep these fields on other objects.
    launcher = launch or local("launcher fast self", lambda value: hasattr(value, "config"))
    kernel = launch.kernel if launch else local("self kernel", lambda value: isinstance(value, compiler.CompiledKernel))
    kernel = kernel or getattr(launcher, "kernel", launcher)
    source = getattr(kernel, "src", None) or local("src", lambda value: isinstance(value, compiler.ASTSource))
    function = getattr(local("self", lambda value: hasattr(getattr(value, "fn", None), "__name__")), "fn", None)
    config = getattr(launcher, "config", None)
    holders = [getattr(kernel, "metadata", None), kernel, config, local("options", lambda o: hasattr(o, "num_warps"))]

    def field(name: str) -> Any:
        return next((value for holder in holders if (value := getattr(holder, name, None)) is not None), None)

    target = field("target") or local("target", _arch_of)
    settings = (config.kwargs if config else _constants(source)) | {name: field(name) for name in _OPTIONS}
    threads = (field("num_warps") or 0) * getattr(target, "warp_size", 64 if torch.version.hip else 32)
    gpu, has = _gpu(kernel) if stage in (Stage.LOAD, Stage.LAUNCH) else (None, Resources())
    arch = _arch_of(target) or has.arch or ""
    sm_number = int(arch.removeprefix("sm_")) if arch.startswith("sm_") else None
    ptxas = None if torch.version.hip else tools.ptxas_path(sm_number)
    return Failure(
        stage,
        message=f"{type(error).__name__}: {error}",
        kernel=getattr(source, "name", None) or field("name") or getattr(function, "__name__", None),
        config=", ".join(f"{name}={value}" for name, value in settings.items() if value is not None),
        grid=launch.grid if launch else _grid(frames) if stage is Stage.LAUNCH else (),
        needs=Resources(field("shared"), threads or None, _arch_of(target)),
        gpu=gpu,
        has=has,
        ptxas=toolchain.ptxas_release(ptxas) if ptxas else None,
        broken_tools=[finding for finding in _tools_of(stage, error, sm_number) if finding.level is Level.PROBLEM],
    )


def _is_compiler_frame(frame: FrameType) -> bool:
    # Triton 3.3 loads its backends under other names.
    in_triton = "/triton/backends/" in frame.f_code.co_filename
    return in_triton or str(frame.f_globals.get("__name__")).startswith(_PACKAGES) or _is_inductor_launcher(frame)


def _is_inductor_launcher(frame: FrameType) -> bool:
    return frame.f_code.co_name == "launcher" and "runner" in frame.f_globals


def _stage_in(frame: FrameType) -> Stage | None:
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("triton.runtime.jit", "run"):
        return Stage.LAUNCH if frame.f_locals.get("kernel") is not None else None
    if place == ("triton.compiler.compiler", "runner") or _is_inductor_launcher(frame):
        return Stage.LAUNCH
    return _STAGES.get(frame.f_code.co_name)


def _constants(source: Any) -> dict[str, Any]:
    constants = getattr(source, "constants", {})
    return {argument_name(source.fn, key): getattr(value, "value", value) for key, value in constants.items()}


def _grid(frames: list[FrameType]) -> tuple[int, ...]:
    for frame in frames:
        for names in (("grid_0", "grid_1", "grid_2"), ("gridX", "gridY", "gridZ")):
            if all(isinstance(frame.f_locals.get(name), int) for name in names):
                return tuple(frame.f_locals[name] for name in names)
    return ()


def _arch_of(target: Any) -> str | None:
    arch = target[1] if isinstance(target, tuple | list) else getattr(target, "arch", None)
    return f"sm_{arch}" if isinstance(arch, int) else arch


def _gpu(kernel: Any) -> tuple[str | None, Resources]:
    with suppress(RuntimeError):  # The context may be lost, or belong to the process that forked this one.
        driver = device.driver()
        index = driver.get_current_device()
        shared = driver.utils.get_device_properties(index)["max_shared_mem"]
        threads = getattr(kernel, "n_max_threads", None) or _MAX_THREADS
        name = torch.cuda.get_device_name(index) if device.is_cuda() else f"device {index}"
        return name, Resources(shared, threads, _arch_of(driver.get_current_target()))
    return None, Resources()


def _tools_of(stage: Stage, error: BaseException, arch: int | None) -> list[Finding]:
    if stage is Stage.BUILD:
        return tools.for_launchers()
    # An error in the source is not the fault of a tool that the compile never reached.
    is_in_source = isinstance(error, sys.modules["triton.compiler.errors"].CompilationError)
    return [tools.check_ptxas(arch)] if stage is Stage.COMPILE and arch and not is_in_source else []
