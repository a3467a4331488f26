"""Recognises a tuner's hook whose code can only zero its arguments, or set a descriptor's `block_shape`.

It reads bytecode, since a lambda has no source of its own. Python changes something only by a store, or by calling
what it can reach. So every store must be to a local or to `block_shape`, and every name must be known to be harmless.
"""

import builtins
import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from ...utils.tensors import tensors_in
from ..source.references import scope_of
from .copies import with_tensors
from .dispatch_modes import hiding_all_modes

_ATTRIBUTES = {"zero_", "fill_", "data", "detach", "block_shape", "shape", "dtype", "get", "items", "keys", "values"}
_BUILTINS = (isinstance, hasattr, len, min, max, int, bool, list, tuple, range, zip)
_FUNCTIONS = (*_BUILTINS, torch.Tensor, torch.is_tensor, torch.no_grad, triton.cdiv, triton.next_power_of_2)
_MODULE_ATTRIBUTES = {"Tensor", "is_tensor", "no_grad", "cdiv", "next_power_of_2"}
_WRITES = ("STORE_", "DELETE_", "INPLACE_", "IMPORT_")
_MAX_DEPTH = 4


class Effect(NamedTuple):
    """What hooks would do to a kernel's arguments."""

    arguments: dict[str, Any]  # With descriptors of their own, which have the hooks' block shapes.
    zeroed: list[str]


def effect_of(calls: Sequence[tuple[Any, dict[str, Any]]], arguments: dict[str, Any], config: dict[str, Any]) -> Effect:
    """Call those hooks that are harmless, each with its keywords, on tensors that have no memory."""
    calls = [(hook, keywords) for hook, keywords in calls if is_harmless(hook)]
    if not calls:
        return Effect(arguments, [])
    originals: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        originals[id(empty)] = tensor
        return empty

    with hiding_all_modes(), torch.inference_mode(False):
        given = {name: with_tensors(value, stand_in) for name, value in arguments.items()}
        for hook, keywords in calls:
            hook(given | config, **keywords)
    shaped = {name: with_tensors(value, lambda empty: originals[id(empty)]) for name, value in given.items()}
    return Effect(shaped, [name for name, value in given.items() if any(each._version for each in tensors_in(value))])


def is_harmless(hook: object, depth: int = 0) -> bool:
    if type(hook) is functools.partial:
        return _is_constant((hook.args, hook.keywords)) and is_harmless(hook.func, depth)
    if type(hook) is not types.FunctionType or depth > _MAX_DEPTH:
        return False
    if not _is_constant((hook.__defaults__, hook.__kwdefaults__)):
        return False
    return all(_is_harmless_step(hook, step, depth) for step in _instructions(hook.__code__))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_harmless_step(hook: types.FunctionType, step: dis.Instruction, depth: int) -> bool:
    is_from_outside = step.opname == "LOAD_GLOBAL" or (
        step.opname.endswith("_DEREF") and step.argval in hook.__code__.co_freevars
    )
    if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        return not is_from_outside
    if step.opname == "STORE_ATTR":
        return bool(step.argval == "block_shape")
    if step.opname.startswith(_WRITES) or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
        return False
    if is_from_outside:
        return _is_harmless_value(scope_of(hook).get(step.argval, vars(builtins).get(step.argval)), depth)
    return step.opcode not in dis.hasname or step.argval in _ATTRIBUTES | _MODULE_ATTRIBUTES


def _is_harmless_value(value: Any, depth: int) -> bool:
    if any(value is known for known in (*_FUNCTIONS, torch, triton)):
        return True
    is_descriptor_class = isinstance(value, type) and value.__name__ == "TensorDescriptor"
    return is_descriptor_class or _is_constant(value) or is_harmless(value, depth + 1)


def _is_constant(value: Any) -> bool:
    """Only data. A tensor from outside is not, since the hook could zero it."""
    if type(value) is dict:
        return _is_constant(list(value.items()))
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)
