"""Posts the kernels of a graph's final code as they are generated, so that idle ranks compile them meanwhile."""

import contextlib
import sys
import textwrap
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...utils.signals import suppress
from ..context import CompileContext, sharing_context
from ..pool.queue import Priority
from . import compile_tasks, coordinate_descent

_MAX_GUESSES = 16  # A kernel with more first neighbours than this has too many configs to guess which will win.
# A reduction, or a kernel with tiles. Others have too few configs to be worth loading here, and are one task.
_SIGNS_OF_MANY_CONFIGS = ("reduction(", "YBLOCK")


def install(patches: Patches) -> None:
    patches.apply(patch_table.KERNEL_DEFINITION, _define)
    patches.apply(patch_table.KERNEL_LOAD, _load)


def _define(original: Callable[..., str], scheduling: Any, source: str, *args: Any, **kwargs: Any) -> str:
    defined = sys.modules["torch._inductor.virtualized"].V.graph.wrapper_code.src_to_kernel
    is_new, name = source not in defined, original(scheduling, source, *args, **kwargs)
    if is_new and compile_tasks.is_making_final_kernels() and (context := sharing_context()):
        with context.faults.guard("posting a graph's kernel", "this rank compiles it"):
            if context.settings.share_work and context.peers.are_connected():
                _post(context, name, source)
    return name


def _post(context: CompileContext, name: str, source: str) -> None:
    """The text must equal Inductor's to the line, since a kernel's key has its line number."""
    config, placeholder = sys.modules["torch._inductor.config"], sys.modules["torch._inductor.utils"].Placeholder
    symbol = name if config.triton.unique_kernel_names else "triton_"
    source = source.replace(str(placeholder.DESCRIPTIVE_NAME), name).replace(str(placeholder.KERNEL_NAME), symbol)
    source = f"\n{textwrap.dedent(source.replace('#pragma CMT', '#')).strip()}\n"
    descends = config.coordinate_descent_tuning and "triton_heuristics.template(" not in source
    tasks, guesses = [compile_tasks.task(symbol, source)], []
    if descends or any(sign in source for sign in _SIGNS_OF_MANY_CONFIGS):
        with suppress(Exception):  # Inductor meets the error when it loads the kernel.
            tuner = compile_tasks.load(source)[symbol]
            tasks = compile_tasks.tasks_of(tuner, symbol, source)
            guesses = coordinate_descent.neighbours_of_configs(tuner) if descends else []
    compile_tasks.post(context, tasks)
    if len(guesses) <= _MAX_GUESSES:
        compile_tasks.post(context, [compile_tasks.task(symbol, source, each) for each in guesses], Priority.GUESS)


def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A rank with no workers compiles or awaits each kernel here in turn. Meanwhile its threads take the next."""
    with contextlib.ExitStack() as stack:
        if compile_tasks.is_making_final_kernels() and (context := sharing_context()):
            with context.faults.guard("compiling a graph's kernels side by side", "they compile one by one"):
                stack.enter_context(compile_tasks.helping(context))
        return original(*args, **kwargs)
