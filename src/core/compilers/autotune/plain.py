"""Recognises a tuner whose timing runs no code that the program could miss on the ranks that do not time it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import triton.testing
from triton.runtime.autotuner import Heuristics

from .. import device
from . import harmless_hooks
from .timer import Bench

_TRITONS_TUNER = "triton.runtime.autotuner"
_FLA_TUNER = "fla.ops.utils.cache"  # Its hooks are Triton's, but skip an argument that is `None`.
_FLA_TIMER = "restore_cuda_stack"  # It wraps a timer, and gives back the stack memory that a candidate made CUDA take.


def why_not(tuner: Any, bench: Bench, jit: Any, configs: list[Any]) -> str | None:
    """`bench` is the method that our hook wraps."""
    is_outermost = getattr(tuner._bench, "__wrapped__", None) is bench
    if not (is_outermost and _module_of(bench) == _TRITONS_TUNER):
        return "its _bench is not Triton's"
    if reason := why_launch_is_not_plain(tuner, jit):
        return reason
    if not _is_known_timer(_timer_of(tuner)):
        return "its timer is not Triton's"
    for hook in dict.fromkeys([*tuner_hooks(tuner).values(), *(config.pre_hook for config in configs)]):
        if hook and not harmless_hooks.is_harmless(hook):
            return f"its hook {getattr(hook, '__name__', type(hook).__name__)} may do more than zero its arguments"
    return None


def why_launch_is_not_plain(tuner: Any, jit: Any) -> str | None:
    """With such a reason, we cannot even find out what a candidate would compile."""
    if getattr(jit, "pre_run_hooks", None):
        return "its kernel has a pre-run hook"
    if jit.fn.__code__.co_flags & inspect.CO_VARARGS:
        return "its kernel takes any number of arguments"
    variables = {each.name for each in jit.params if not each.is_constexpr}
    for wrapper in _wrappers(tuner, jit):
        if type(wrapper) is not Heuristics:
            return f"its kernel is wrapped in a {type(wrapper).__name__}"
        if not variables.isdisjoint(wrapper.values):  # It may be a tensor, which we would not copy.
            return "a heuristic gives its kernel an argument that is no constexpr"
    return None


def tuner_hooks(tuner: Any) -> dict[str, Any]:
    """The tuner's `pre_hook` and `post_hook`, unless they are those for `reset_to_zero` and `restore_value`."""
    hooks = {name: getattr(tuner, name) for name in ("pre_hook", "post_hook")}
    return {name: hook for name, hook in hooks.items() if _module_of(hook) not in (_TRITONS_TUNER, _FLA_TUNER)}


def reset_arguments(tuner: Any) -> list[str]:
    """Those that `reset_to_zero` or `restore_value` names. Before Triton 3.2 it keeps their positions."""
    positions = [*getattr(tuner, "reset_idx", ()), *getattr(tuner, "restore_idx", ())]
    names = [*getattr(tuner, "reset_to_zero", ()), *getattr(tuner, "restore_value", ())]
    return names + [tuner.arg_names[position] for position in positions]


def is_from_triton(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("triton.") or bool(function == _drivers_timer())


def _timer_of(tuner: Any) -> Any:
    """Before Triton 3.2 a tuner has none of its own."""
    return getattr(tuner, "do_bench", None) or sys.modules[_TRITONS_TUNER].do_bench


def has_default_timer(tuner: Any) -> bool:
    """Whether it is the driver's, with no option. A quicker one then measures the same thing."""
    return hasattr(tuner, "do_bench") and bool(_inside_fla_timer(tuner.do_bench) == _drivers_timer())


def in_place_of(own: Any, timer: Bench) -> Bench:
    """A timer of ours, inside the wrapper that the tuner's `own` has."""
    return own.__globals__[_FLA_TIMER](timer) if _is_fla_timer(own) else timer


def _is_known_timer(timer: Any) -> bool:
    timer = _inside_fla_timer(timer)
    if type(timer) is functools.partial:
        return not any(map(callable, [*timer.args, *timer.keywords.values()])) and _is_known_timer(timer.func)
    if _module_of(timer) == _TRITONS_TUNER:  # For the options `warmup`, `rep` and `use_cuda_graph`.
        return _is_known_timer(triton.testing.do_bench)
    # The driver hands out whatever the program has put in `triton.testing`.
    is_drivers_own = timer is not triton.testing.do_bench or getattr(timer, "__self__", None) is device.driver()
    return _module_of(timer) == triton.testing.__name__ or (is_drivers_own and bool(timer == _drivers_timer()))


def _inside_fla_timer(timer: Any) -> Any:
    if not _is_fla_timer(timer):
        return timer
    return inspect.getclosurevars(timer).nonlocals.get("do_bench", timer) or _drivers_timer()


def _is_fla_timer(timer: Any) -> bool:
    return _module_of(timer).startswith("fla.") and timer.__qualname__.startswith(f"{_FLA_TIMER}.")


def _drivers_timer() -> Any:
    return getattr(device.driver(), "get_benchmarker", lambda: None)()


def _wrappers(tuner: Any, jit: Any) -> Iterator[Any]:
    wrapper = tuner.fn
    while wrapper is not jit:
        yield wrapper
        wrapper = wrapper.fn


def _module_of(function: Any) -> str:
    """Where its code is. `__module__` would not tell, since `functools.wraps` copies that."""
    return str(getattr(function, "__globals__", {}).get("__name__"))
