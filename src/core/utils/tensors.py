"""Finds tensors inside arguments, and the memory that each owns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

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
    # Triton's tensor descriptors and reinterpreted tensors keep their tensor in `base`.
    return [base] if isinstance(base := getattr(value, "base", None), torch.Tensor) else []


def memory_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of the bytes of a tensor's own elements, or `None` if it has no memory.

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
        # An expanded dimension repeats its elements.
        shape = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        strides = [stride * size for stride in tensor.stride()]
        view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return view.set_(storage, start, (*shape, size), (*strides, 1))
