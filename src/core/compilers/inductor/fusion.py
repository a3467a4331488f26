"""Makes ranks agree on the timings from which Inductor's scheduler decides whether to fuse two kernels."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import patch_table
from ...entries import Build
from ...patches import Patches
from ..autotune import conditions, results
from ..autotune.results import AutotuneResult, Tuning
from ..context import CompileContext, sharing_context
from ..pool.queue import Batch, Priority
from . import async_compile, compile_tasks, decisions
from .cache_dir import codecache
from .sources import identity_of

_KERNEL = "triton_"  # Its name in the module that Inductor generates to time it.
_USUAL_SPILLS = 8  # Inductor's default for the registers that a kernel may spill.


def install(patches: Patches) -> None:
    patches.apply(patch_table.FUSION_DECISION, _try_fusion)
    patches.apply(patch_table.FUSION_CODE, _generate)
    patches.apply(patch_table.FUSION_TIMING, _time)


def _context() -> CompileContext | None:
    return None if sys.modules["torch._inductor.config"].force_disable_caches else sharing_context()


def _try_fusion(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With workers, Inductor applies fusions in the order in which they finish compiling, which differs by rank."""
    with async_compile.without_workers(_context() is not None):
        return original(*args, **kwargs)


def _generate(original: Callable[..., str], scheduling: Any, nodes: Any, *args: Any, **kwargs: Any) -> str:
    """Inductor generates the code of all the fusions in a round before it times the first."""
    source = original(scheduling, nodes, *args, **kwargs)
    if (args[0] if args else kwargs.get("benchmark_kernel")) and (context := _context()):
        with context.faults.guard("compiling a fusion ahead of its timing", "it compiles when it is timed"):
            if not results.find(context, _tuning(source)):
                with decisions.inductors_code():
                    module = codecache().PyCodeCache.load(source)
                _post(context, module)
    return source


def _time(
    original: Callable[..., tuple[float, str]],
    scheduling: Any,
    module: Any,
    n_spills_threshold: int = _USUAL_SPILLS,
    node_names: Any = None,
) -> Any:
    """Takes no other argument. With `skip_perf_cache`, the caller wants the winner that a timing leaves in `module`."""
    time_it = functools.partial(original, scheduling, module, n_spills_threshold, node_names)
    context = _context()
    if context and n_spills_threshold == _USUAL_SPILLS and not decisions.is_measuring():
        with context.faults.guard("sharing the timing of a fusion", "this rank times it for itself"):
            tuning = _tuning(Path(module.__file__).read_text())
            result = decisions.decide(context, tuning, functools.partial(_measure, context, module, time_it))
            return result.timings[0], module.__file__
    return time_it()


def _tuning(source: str) -> Tuning:
    """The source has the sizes of the arguments too."""
    return Tuning("a fusion", 1, ("fusion", identity_of(source.strip())), conditions.of_environment())


def _post(context: CompileContext, module: Any) -> list[Batch]:
    if Path(module.__file__).with_suffix(".kernel_perf").exists():  # Inductor has its timing.
        return []
    tasks = compile_tasks.tasks_of(getattr(module, _KERNEL, None), _KERNEL, Path(module.__file__).read_text())
    return compile_tasks.post(context, tasks, Priority.NOW)


def _measure(context: CompileContext, module: Any, time_it: Callable[[], Any], build: Build) -> AutotuneResult:
    compile_tasks.finish(context, _post(context, module), build.progress)
    with decisions.inductors_code():
        milliseconds, _ = time_it()
    # Inductor gives infinity both for a kernel that spills registers and for any error.
    return AutotuneResult(0, [float(milliseconds)], is_reusable=math.isfinite(milliseconds))
