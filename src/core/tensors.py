"""Finds tensors inside arguments, and puts their memory back after a kernel has been timed on it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import resources

_MAX_DEPTH = 6


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _MAX_DEPTH:
        for part in _parts(value):
            yield from tensors_in(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    # Triton's tensor descriptors and reinterpreted tensors keep theirs here.
    return [base] if isinstance(base := getattr(value, "base", None), torch.Tensor) else []


def is_foreign(value: Any) -> bool:
    """Whether Triton takes it for a pointer, although there is no tensor behind it."""
    return hasattr(value, "data_ptr") and next(tensors_in(value), None) is None


def may_hold_addresses(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.uint64)


def memory_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The bytes from a tensor's first element to its last, or `None` if it has no memory.

    Writing through this view works for overlapping strides, and is not seen by autograd's version counter.
    """
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    size = tensor.element_size()
    start = int(tensor.storage_offset()) * size
    length = (1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))) * size
    try:
        storage = tensor.untyped_storage()
        if not storage.data_ptr() or storage.nbytes() < start + length:  # FSDP frees storage under live tensors.
            return None
    except RuntimeError:  # A subclass that wraps other tensors has no storage to reach.
        return None
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, start, (length,), (1,))


@contextlib.contextmanager
def restoring(arguments: Mapping[str, Any]) -> Iterator[list[str]]:
    """Undo what the block writes to tensor arguments. Gives the names of those that there was no room to copy."""
    saved: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
    unsaved = []
    for name, value in arguments.items():
        for tensor in tensors_in(value):
            if (memory := memory_of(tensor)) is None or (key := (memory.data_ptr(), len(memory))) in saved:
                continue
            if (copy := _copy(memory)) is None:
                unsaved.append(name)
            else:
                saved[key] = memory, copy

    def restore() -> None:
        for memory, copy in saved.values():
            memory.copy_(copy)

    try:
        yield unsaved
    except BaseException:
        with contextlib.suppress(RuntimeError):  # After a fault on the GPU this fails too, and would hide the fault.
            restore()
        raise
    restore()


def _copy(memory: torch.Tensor) -> torch.Tensor | None:
    """On the device if that leaves the timer and the kernel ample room, else on the host."""
    if memory.is_cuda and len(memory) + (1 << 30) < torch.cuda.mem_get_info(memory.device)[0] // 2:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return memory.clone()
    if len(memory) < 1 << 20 or len(memory) < resources.free_memory() // 2:
        return memory.to("cpu", copy=True)
    return None
