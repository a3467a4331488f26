"""Stops the compile of a template's choice that cannot win, by the rules for a tuner's candidates.

Such choices spill their registers, and take most of the time that a list of convolutions needs to compile.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...entries import Build
from ..autotune.drops import Drops
from ..context import CompileContext, current_context
from ..triton import compile_state
from ..triton.candidate_stages import CandidateCompile

# Higher than for a tuner. Among ResNet-18's convolutions on an H200, a choice at 1.9 times its registers was once the
# fastest. Those from 3.5 times were never close, and they are the ones that take long.
_MAX_REGISTER_PRESSURE = 3.0


def name_parts() -> list[str]:
    """For the name of a decision or a graph. A job that wants every choice timed takes none that was made without."""
    context = current_context()
    return ["all choices"] if context and not context.settings.quick_tuning else []


def shared_bytes_for(context: CompileContext, choices: Sequence[Any]) -> int | None:
    """The GPU's limit, or `None` if no choice of this list may be dropped.

    Without torch's own operator among the choices, a kernel that spills may be the best that there is.
    """
    layout = choices[0].layout
    on_nvidia = layout and layout.device.type == "cuda" and torch.version.cuda
    has_operator = any(type(choice).__name__ == "ExternKernelCaller" for choice in choices)
    if not (context.settings.quick_tuning and has_operator and on_nvidia):
        return None
    return int(torch.cuda.get_device_properties(layout.device).shared_memory_per_block_optin)


def compile_unless_dropped(
    context: CompileContext, build: Build, compile_it: Callable[[], object], shared_bytes: int | None
) -> None:
    """With no store, the process that times the choices would not learn of a drop in one of its workers."""
    if not (shared_bytes and context.peers.are_connected()):
        compile_state.compile_claimed(build, compile_it)
    elif not (drops := Drops(context, {0: build.key}, shared_bytes, _MAX_REGISTER_PRESSURE)).find([0]):
        with CandidateCompile(context, drops.rule_for(0), may_use_worker=False).applied():
            compile_state.compile_claimed(build, compile_it)


def is_dropped(context: CompileContext, compile_it: Callable[[], object], shared_bytes: int) -> bool:
    """Waits for whoever is compiling the choice. If no one has begun it, this thread does."""
    if not (found := compile_state.first_compile_of(compile_it)):
        return False
    with contextlib.ExitStack() as scope:
        outcome = context.cache.get_or_claim(found[0], scope)
        if not isinstance(outcome, Build):
            return False
        compile_unless_dropped(context, outcome, compile_it, shared_bytes)
    return bool(Drops(context, {0: found[0]}, shared_bytes).find([0]))
