"""Tells from the training thread's stack which part of a start it is in.

Reading stacks needs no patch, gives wall seconds that add up, and sees compilers that the library does not share.
"""

import threading
from collections.abc import Iterable

from ..utils import stacks

_OURS = __name__.removesuffix("reporting.activity")
_ANY = None
# By module and function. The innermost frame that is listed decides, so a compile within a timing counts as compiling.
_PARTS: dict[tuple[str, str | None], str] = {
    (f"{_OURS}exchange.claims", "acquire"): "waiting_s",
    (f"{_OURS}cache.node_cache", "_lock"): "waiting_s",
    (f"{_OURS}distributed.barrier", "leave"): "waiting_s",
    (f"{_OURS}compilers.autotune.benchmark", "_ready_candidates"): "compiling_s",
    (f"{_OURS}compilers.autotune.candidates", "tasks"): "compiling_s",
    (f"{_OURS}compilers.pool.threads", "wait_until_idle"): "compiling_s",
    (f"{_OURS}compilers.pool.queue", "finish"): "compiling_s",
    ("triton.compiler.compiler", "compile"): "compiling_s",
    ("triton.runtime.build", _ANY): "compiling_s",
    ("triton.common.build", _ANY): "compiling_s",
    ("torch._inductor.async_compile", _ANY): "compiling_s",
    ("torch._inductor.cpp_builder", _ANY): "compiling_s",
    ("torch._inductor.cpu_vec_isa", _ANY): "compiling_s",
    ("torch._inductor.codecache", "wait"): "compiling_s",
    ("torch.utils.cpp_extension", "_jit_compile"): "compiling_s",
    (f"{_OURS}compilers.autotune.benchmark", "run"): "timing_s",
    ("triton.runtime.autotuner", "_bench"): "timing_s",
    ("triton.testing", _ANY): "timing_s",
    ("torch._inductor.runtime.benchmarking", _ANY): "timing_s",
    ("torch._inductor.runtime.triton_heuristics", "bench"): "timing_s",
    ("torch._inductor.select_algorithm", "benchmark_choice"): "timing_s",
    ("torch._inductor.compile_fx", "compile_fx_inner"): "lowering_s",
    ("torch._functorch.aot_autograd", "aot_module_simplified"): "tracing_s",
    ("torch._dynamo.convert_frame", "_compile"): "tracing_s",
}
_MODULES = {module for module, _ in _PARTS}


def current_part(training_thread: int) -> str | None:
    """The name of a field of `Start`, or `None` for the rest.

    On a GPU the backward pass runs on threads of autograd's own, which `threading` did not start.
    """
    if not stacks.can_read():
        return None
    started = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    watched = (thread for thread in stacks.thread_ids() if thread == training_thread or thread not in started)
    return next(filter(None, (_part_of(stacks.calls_of(thread)) for thread in watched)), None)


def _part_of(calls: Iterable[stacks.Call]) -> str | None:
    """What a listed module does while it is imported is not its work. Making an optimizer imports several of them."""
    part = None
    for call in calls:
        if call.function == "<module>" and call.module in _MODULES:
            part = None
        else:
            part = part or _PARTS.get((call.module, call.function)) or _PARTS.get((call.module, _ANY))
    return part
