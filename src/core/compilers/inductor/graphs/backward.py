"""Lowers a backward graph early, on a rank that would otherwise wait for the forward.

The graph is only saved, under the key that it has now. When the program runs its backward pass, it looks its own key
up as always. That is another one if a stride was guessed wrong, or under `retain_graph`. The program may
also never run it, so the lowering is left once `demand.py` finds that it only holds the other ranks up.
"""

import contextlib
import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from .... import patch_table
from ....patches import Patches
from ....utils.log import describe, log
from ....utils.signals import raise_if_from_signal
from . import interruption
from .interruption import Interruption


class GoFirst(BaseException):
    """Raised to leave the forward's look-up. Inductor's contexts cannot be nested, so that is begun again later."""


class Done(BaseException):
    """Raised to leave an early lowering before Inductor prepares the graph to run, which would change the forward."""


@dataclasses.dataclass
class _Pair:
    """A forward and a backward graph that AOTAutograd is compiling."""

    compiler: tuple[Any, ...]  # From torch 2.13 the backward's compiler is an argument. Before, it is in the config.
    graph: Any = None  # The backward.
    forward: Any = None  # Set during the first attempt at it.


class _ThreadState(threading.local):
    """What AOTAutograd is doing on this thread."""

    pair: _Pair | None = None
    early: Interruption | None = None  # Set while it lowers a backward early.


_thread = _ThreadState()
_was_left = threading.Event()  # No backward has run since an early one was left, so the next may not run either.


def install(patches: Patches) -> None:
    patches.apply(patch_table.AUTOGRAD_COMPILE, _compile_pair)
    patches.apply(patch_table.PARTITION, _partition)
    patches.apply(patch_table.FORWARD_COMPILE, _compile_forward)
    patches.on_undo(_was_left.clear)


def is_early() -> bool:
    return _thread.early is not None


def leaver() -> Callable[[], None]:
    """A function by which another thread asks this one to leave its early lowering."""
    assert _thread.early
    return _thread.early.request


def note_that_one_runs() -> None:
    _was_left.clear()


def can_go_first() -> bool:
    """Whether the graph that is being looked up is a forward, whose backward may be lowered now."""
    if not (pair := _thread.pair) or pair.forward is None or sys.modules["torch._dynamo.config"].compiled_autograd:
        return False
    if _was_left.is_set() or not interruption.is_possible():
        return False
    return _is_driven_by_inductor() and _is_static(pair.forward, pair.graph)


def _is_driven_by_inductor() -> bool:
    """A backend of the user's own must not see its compiler called twice, or on one rank alone."""
    callers = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _compile_forward.__code__:
            break
        callers.append((str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name))
    are_known = all(package in ("torch", "contextlib", "compile_once") for package, _ in callers)
    return are_known and ("torch", "compile_fx_forward") in callers


def _compile_pair(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    compiler = (kwargs["bw_compiler"],) if "bw_compiler" in kwargs else args[4:5]
    outer, _thread.pair = _thread.pair, _Pair(compiler)
    try:
        return original(*args, **kwargs)
    finally:
        _thread.pair = outer


def _partition(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    parts = original(*args, **kwargs)
    if _thread.pair:
        _thread.pair.graph = parts[1]
    return parts


def _compile_forward(
    original: Callable[..., Any], graph: Any, inputs: list[Any], subclasses: Any, metadata: Any, saved: int, *rest: Any
) -> Any:
    pair, given = _thread.pair, list(inputs)
    if not pair or pair.graph is None:
        return original(graph, inputs, subclasses, metadata, saved, *rest)

    def lower_backward(undo: contextlib.ExitStack) -> None:
        from .guesses import guess_strides, requiring_gradients

        undo.enter_context(requiring_gradients(graph, metadata))
        config = dataclasses.replace(rest[0], force_non_lazy_backward_lowering=True)
        compile_it = sys.modules["torch._functorch._aot_autograd.graph_compile"]._aot_stage2b_bw_compile
        compile_it(pair.graph, subclasses, metadata, guess_strides(graph, saved), 0, config, *pair.compiler)

    try:
        pair.forward = graph
        return original(graph, inputs, subclasses, metadata, saved, *rest)
    except GoFirst:
        pass
    finally:
        pair.forward = None
    with contextlib.ExitStack() as undo:  # Outside the part that may be interrupted.
        _lower_early(lambda: lower_backward(undo))
    inputs[:] = given  # AOTAutograd appends the states of random generators.
    return original(graph, inputs, subclasses, metadata, saved, *rest)


def _is_static(*graphs: Any) -> bool:
    """Lowering a graph with dynamic shapes can add guards, and so make this rank recompile where others do not."""
    has_free_symbols = sys.modules["torch.fx.experimental.symbolic_shapes"].has_free_symbols
    torch = sys.modules["torch"]
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    values = (node.meta.get("val") for graph in graphs for node in graph.graph.nodes)
    return not any(isinstance(value, kinds) and has_free_symbols(value) for value in values)


def _lower_early(lower: Callable[[], None]) -> None:
    early = _thread.early = Interruption(Done)
    try:
        early.run(lower)
    except Done:
        pass
    except Exception as error:  # If the program does run its backward pass, it meets the error there.
        raise_if_from_signal(error)
        log.debug("lowering a backward graph early failed: %s", describe(error))
    finally:
        _thread.early = None
    if early.is_requested:
        log.debug("no rank asked for the backward graph that was being lowered early, so it is left")
        _was_left.set()
