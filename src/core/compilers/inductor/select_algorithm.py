"""Makes ranks agree on the timings of templates: matrix products, convolutions and flex attention.

Inductor looks a list of choices up twice: without a timer, to see whether to compile them, and with one when it needs
the timings. The first is where the choices go to the compile queue, and the second is the decision.
"""

import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ... import patch_table
from ...entries import Build
from ...patches import Patches
from ...utils.signals import raise_if_from_signal
from ..autotune import conditions, results
from ..autotune.failures import is_deterministic
from ..autotune.results import AutotuneResult, Tuning
from ..context import CompileContext, sharing_context
from . import compile_tasks, decisions, dropped_choices
from .graphs import lowering
from .sources import identity_of

Timings = dict[Any, float]
Lookup = Callable[[Sequence[Any], Any], Timings]  # Inductor's own, given choices and a timer or `None`.
_NEED_NO_PRECOMPILE = ("ExternKernelCaller", "SubgraphChoiceCaller")


class _ThreadState(threading.local):
    """Set while Inductor selects between choices that it times on all ranks together."""

    is_collective = False


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.TEMPLATE_SELECTION, _select)
    patches.apply(patch_table.TEMPLATE_LOOKUP, _look_up)


def _select(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("is_collective"):
        return original(*args, **kwargs)
    lowering.leave_to_every_rank("an operator is tuned with collectives")
    _thread.is_collective = True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.is_collective = False


def _look_up(
    original: Callable[..., Timings],
    cache: Any,
    choices: Sequence[Any],
    op: str,
    inputs: str,
    benchmark: Any,
    hint_override: int | None = None,
) -> Timings:
    more = {} if hint_override is None else {"hint_override": hint_override}  # torch 2.7 has no such argument.

    def look_up(among: Sequence[Any], timer: Any) -> Timings:
        return original(cache, among, op, inputs, timer, **more)

    if context := sharing_context():
        with context.faults.guard("sharing the tuning of a template", "this rank tunes for itself"):
            if _is_shared(choices):
                tuning = _tuning(choices, op, inputs, hint_override)
                if benchmark:
                    measure = functools.partial(_measure, context, choices, look_up, benchmark)
                    return dict(zip(choices, decisions.decide(context, tuning, measure).timings, strict=True))  # type: ignore[arg-type]
                if results.find(context, tuning) or _post(context, choices, look_up):
                    return dict.fromkeys(choices, math.inf)  # Inductor only counts these, and then compiles nothing.
    return look_up(choices, benchmark)


def _is_shared(choices: Sequence[Any]) -> bool:
    config = sys.modules["torch._inductor.config"]
    if _thread.is_collective or decisions.is_measuring() or config.force_disable_caches:
        return False
    if getattr(config, "pipeline_max_autotune_gemm", False):  # Its timings come from another process, not the look-up.
        return False
    if patch_table.version_of("torch") < (2, 9) and not (config.max_autotune or config.max_autotune_gemm):
        return False  # Nothing is timed.
    on_gpu = any(choice.layout and choice.layout.device.type != "cpu" for choice in choices)
    return on_gpu or any(map(_is_triton, choices))


def _is_triton(choice: Any) -> bool:
    return isinstance(choice, sys.modules["torch._inductor.select_algorithm"].TritonTemplateCaller)


def _tuning(choices: Sequence[Any], op: str, inputs: str, hint: int | None) -> Tuning:
    """A Triton choice's own key has the device index, and its description leaves out `score_mod` and epilogues."""
    names = [
        _read(choice.bmreq.module_path)[1] if _is_triton(choice) else identity_of(choice.hash_key())
        for choice in choices
    ]
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision if patch_table.version_of("torch") >= (2, 9) else matmul.allow_tf32
    identity = "template", op, inputs, hint, precision, names, *dropped_choices.name_parts()
    return Tuning(op, len(choices), identity, conditions.of_environment())


@functools.lru_cache(maxsize=256)
def _read(path: str) -> tuple[str, str]:
    """The source of a choice, and its identity. The file is named after its content."""
    return (source := Path(path).read_text()), identity_of(source)


def _tasks(context: CompileContext, choices: Sequence[Any]) -> list[str]:
    requests = [choice.bmreq for choice in sorted(filter(_is_triton, choices), key=_effort, reverse=True)]
    limit = dropped_choices.shared_bytes_for(context, choices)
    return [compile_tasks.task(each.kernel_name, _read(each.module_path)[0], shared_bytes=limit) for each in requests]


def _effort(choice: Any) -> float:
    """Compile time grows with the elements that a thread handles. Starting with the longest shortens the tail."""
    return math.prod(map(int, re.findall(r"\bBLOCK_\w+=(\d+)", choice.description))) / int(choice.bmreq.num_warps)


def _is_compiled_by_us(choices: Sequence[Any]) -> bool:
    """A list with other kinds, such as CUTLASS's, is left to Inductor's own precompile."""
    return all(_is_triton(choice) or type(choice).__name__ in _NEED_NO_PRECOMPILE for choice in choices)


def _post(context: CompileContext, choices: Sequence[Any], look_up: Lookup) -> bool:
    if should_post := _is_compiled_by_us(choices) and len(look_up(choices, None)) < len(choices):
        compile_tasks.post(context, _tasks(context, choices))
    return should_post


def _measure(
    context: CompileContext, choices: Sequence[Any], look_up: Lookup, benchmark: Any, build: Build
) -> AutotuneResult:
    errors: dict[Any, bool] = {}  # For each choice that failed, whether it would fail again.
    dropped = []
    if _is_compiled_by_us(choices) and len(look_up(choices, None)) < len(choices):
        compile_tasks.finish(context, compile_tasks.post(context, _tasks(context, choices)), build.progress)
        shared_bytes = dropped_choices.shared_bytes_for(context, choices)
        for choice in filter(_is_triton, choices):
            try:
                if shared_bytes and dropped_choices.is_dropped(context, choice.precompile, shared_bytes):
                    dropped.append(choice)
                else:
                    choice.precompile()
            except Exception as error:  # Inductor's own precompile drops such a choice too.
                raise_if_from_signal(error)
                errors[choice] = is_deterministic(error)
    usable = [choice for choice in choices if choice not in errors] or choices  # With none, Inductor says why.
    with decisions.inductors_code():
        timings = look_up([choice for choice in usable if choice not in dropped], benchmark)
        if dropped and not any(map(math.isfinite, timings.values())):
            timings, dropped = timings | look_up(dropped, benchmark), []
    context.stats.add("dropped", len(dropped))
    result = AutotuneResult.from_timings([timings.get(choice, math.inf) for choice in choices])
    return replace(result, is_reusable=all(errors.values()) and all(map(math.isfinite, timings.values())))
