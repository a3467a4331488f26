"""Everything that a forward and backward pass may change, saved so that it can be put back."""

import contextlib
import copy
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..utils import resources
from ..utils.log import log
from ..utils.signals import suppress
from ..utils.tensors import memory_of

_MAX_DEPTH = 4
_OWNED_BY_TORCH = ("_parameters", "_modules")


class SavedState:
    """A copy of modules and random streams. It is kept on the host, so the GPU holds no more than in a real step."""

    def __init__(self, objects: Sequence[object], ranks_on_host: int) -> None:
        self._roots = [each for each in objects if isinstance(each, nn.Module)]
        self.modules = list(dict.fromkeys(module for root in self._roots for module in root.modules()))
        self._restorers: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        _reshard(self.modules)
        self._save_random_streams(_parameters(self._roots))
        self._save_parameters(_parameters(self._roots), resources.free_memory() // (2 * ranks_on_host))
        for module in self.modules:
            self._save_module(module)
        for other in objects:
            if not isinstance(other, nn.Module):
                self._save(other)
                self._save(getattr(other, "__dict__", None))
        self._seen.clear()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Put everything back after the block. This can be done any number of times."""
        with contextlib.ExitStack() as undo:
            for restore in self._restorers:
                undo.callback(restore)
            gradients = {parameter: parameter.grad for parameter in _parameters(self._roots)}
            for parameter in gradients:
                parameter.grad = None
            try:
                yield
            finally:
                _reshard(self.modules)
                for parameter in _parameters(self._roots) | gradients:
                    parameter.grad = gradients.get(parameter)

    def _on_restore(self, restore: Callable[..., object], *args: object) -> None:
        self._restorers.append(functools.partial(restore, *args))

    def _save_random_streams(self, parameters: dict[Any, str]) -> None:
        self._on_restore(random.setstate, random.getstate())
        self._on_restore(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self._on_restore(numpy.random.set_state, numpy.random.get_state(legacy=False))
        devices = {parameter.device for parameter in parameters if parameter.device.type not in ("cpu", "meta")}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        for device in devices:
            backend = getattr(torch, device.type)
            self._on_restore(backend.set_rng_state, backend.get_rng_state(device), device)

    def _save_parameters(self, parameters: dict[Any, str], room_bytes: int) -> None:
        """No optimizer runs, but a forward pass may write to a parameter, as `max_norm` and EMA codebooks do."""
        # If room is short, frozen and small ones go first, being the likeliest to be written to.
        for parameter in sorted(parameters, key=lambda each: (each.requires_grad, each.numel())):
            self._seen[id(parameter)] = parameter
            if (memory := memory_of(parameter)) is None:
                continue
            if (room_bytes := room_bytes - memory.numel()) < 0:
                self._on_restore(_check_unwritten, parameter, parameters[parameter], parameter._version)
                continue
            alias = parameter.detach()
            self._on_restore(_restore_memory, alias, memory.to("cpu", copy=True))
            # FSDP swaps the storage of its own parameters, so that is left to it.
            if type(parameter) is nn.Parameter and not hasattr(parameter, "_fsdp_flattened"):
                self._on_restore(_restore_storage, parameter, alias)

    def _save_module(self, module: nn.Module) -> None:
        if type(module).__name__ in ("FullyShardedDataParallel", "DistributedDataParallel", "OptimizedModule"):
            return  # A wrapper's attributes record its own lazy set-up, which has to stay done.
        attributes = vars(module)
        self._on_restore(_restore_dict, attributes, dict(attributes))
        for name, value in attributes.items():
            if name not in _OWNED_BY_TORCH and "_hooks" not in name:
                self._save(value)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self._on_restore(_restore_extra_state, module, copy.deepcopy(module.get_extra_state()))

    def _save(self, value: Any, depth: int = 0) -> None:
        if value is None or isinstance(value, str | int | float) or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            local = getattr(value, "_local_tensor", value)
            if not hasattr(value, "_fsdp_flattened") and value.grad_fn is None and _has_values(local):
                self._on_restore(_restore_values, local, local.detach().to("cpu", copy=True))
        elif isinstance(value, dict):
            self._on_restore(_restore_dict, value, dict(value))
            self._save_all(value.values(), depth)
        elif isinstance(value, list | set | deque):
            self._on_restore(_restore_items, value, list(value))
            self._save_all(value, depth)
        elif isinstance(value, tuple):
            self._save_all(value, depth)
        elif restore := _generator_state(value):
            self._on_restore(restore)

    def _save_all(self, values: Any, depth: int) -> None:
        for value in list(values):
            self._save(value, depth + 1)


def _parameters(roots: Sequence[nn.Module]) -> dict[Any, Any]:
    return {parameter: name for root in roots for name, parameter in root.named_parameters()}


def _reshard(modules: Sequence[Any]) -> None:
    """After a forward pass FSDP2 may show gathered parameters, in place of the shards that hold the gradients."""
    for module in modules:
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            module.reshard()


def _generator_state(value: Any) -> Callable[[], object] | None:
    numpy = sys.modules.get("numpy")
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.random.RandomState)):
        return functools.partial(value.set_state, value.get_state())
    if numpy and isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _has_values(tensor: torch.Tensor) -> bool:
    return memory_of(tensor) is not None or not (tensor.numel() or tensor.is_meta)


def _restore_dict(target: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in target.keys() - before.keys():
        del target[key]
    for key, value in before.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _restore_items(target: Any, before: list[Any]) -> None:
    if len(target) != len(before) or any(now is not then for now, then in zip(target, before, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(before)


def _restore_extra_state(module: nn.Module, before: object) -> None:
    module.set_extra_state(copy.deepcopy(before))  # The module may keep what it is given, and change it.


def _restore_memory(alias: torch.Tensor, before: torch.Tensor) -> None:
    if (memory := memory_of(alias)) is not None:
        memory.copy_(before)


def _restore_storage(parameter: nn.Parameter, alias: torch.Tensor) -> None:
    if parameter.data_ptr() != alias.data_ptr():
        parameter.data = alias


def _restore_values(tensor: torch.Tensor, before: torch.Tensor) -> None:
    """By value, not by bytes: FSDP casts buffers in its first forward pass, and that cast has to stay."""
    if tensor.shape != before.shape:
        tensor.data = before.to(tensor.device, tensor.dtype, copy=True)
    elif _has_values(tensor) and not torch.equal(tensor.detach().cpu(), before.to(tensor.dtype)):
        with suppress(RuntimeError):  # An expanded tensor of NaNs looks changed, but cannot have been.
            tensor.data.copy_(before)


def _check_unwritten(parameter: nn.Parameter, name: str, version: int) -> None:
    if parameter._version != version:
        log.warning(
            "the warm-up pass changed the parameter %s, which the host had no room to copy. "
            "Set warmup=False to get the results of a run without it.",
            name,
        )
