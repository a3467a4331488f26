"""Copies of what a kernel writes, on which one rank times it while the program's memory stays as it is.

A copy is of a tensor's whole storage. The kernel is told the strides and offsets apart from the pointer, and may use
them to reach beyond the elements of the view that it was given.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ...utils import resources
from ...utils.tensors import memory_of, tensors_in
from .. import device
from .dispatch_modes import hiding_all_modes

_MAX_BYTES_AROUND = 256 << 20  # Of a storage, before and after the arguments that are views of it.
_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is not a multiple of this.
_SMALL_ON_GPU, _SMALL_ON_HOST = 64 << 20, 1 << 20


class CannotCopy(Exception):
    """Its text completes the sentence "The kernel is timed on every rank, as ..."."""


def is_pointer(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_pointer, value))
    return hasattr(value, "data_ptr") or hasattr(value, "tma_desc_cpu_ptr") or hasattr(value, "base")


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """An argument like this one, with each tensor changed. The argument itself is left as it is."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple) and is_pointer(value):
        parts = [with_tensors(part, change) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(getattr(value, "base", None), torch.Tensor):  # A descriptor, or a reinterpreted tensor.
        value = copy.copy(value)
        value.base = change(value.base)
    return value


def check(arguments: Mapping[str, Any], written: Collection[str]) -> dict[int, torch.UntypedStorage]:
    """The storages that are to be copied, by address. Raises `CannotCopy`."""
    views: dict[int, list[torch.Tensor]] = {}
    with hiding_all_modes():
        for name in written:
            for tensor in _tensors_behind(name, arguments[name]):
                views.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        if any(map(_is_small_part, views.values())):
            raise CannotCopy("it writes to a view of a much larger buffer")
        storages = {address: tensors[0].untyped_storage() for address, tensors in views.items() if address}
    for place in {storage.device for storage in storages.values()}:
        if not _has_room(place, sum(storage.nbytes() for storage in storages.values() if storage.device == place)):
            raise CannotCopy("there is no room to copy what it writes")
    return storages


def make(arguments: Mapping[str, Any], written: Collection[str]) -> dict[str, Any]:
    """The arguments, with each tensor that shares memory with a `written` one moved to a copy. Raises `CannotCopy`."""
    storages = check(arguments, written)

    def on_copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = copies.get(tensor.untyped_storage().data_ptr()) if _has_storage(tensor) else None
        if storage is None:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    with hiding_all_modes():
        if storages:
            _check_offset_tables(arguments, written)
        try:
            copies = {address: storage.clone() for address, storage in storages.items()}  # type: ignore[no-untyped-call]
        except torch.cuda.OutOfMemoryError:
            raise CannotCopy("there is no room to copy what it writes") from None
        return {name: with_tensors(value, on_copy) for name, value in arguments.items()}


def largest_bytes(arguments: Mapping[str, Any]) -> int:
    """No offset within an argument's storage is larger."""
    tensors = filter(_has_storage, tensors_in(list(arguments.values())))
    return max((tensor.untyped_storage().nbytes() for tensor in tensors), default=0)


def _tensors_behind(name: str, value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [tensor for part in filter(is_pointer, value) for tensor in _tensors_behind(name, part)]
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    if not (isinstance(tensor, torch.Tensor) and _has_storage(tensor)):
        raise CannotCopy(f"it writes to argument {name}, which is no plain tensor")
    is_on_host = device.is_cuda() and tensor.device.type == "cpu"
    if is_on_host or tensor.untyped_storage().data_ptr() % _ALIGNMENT:
        raise CannotCopy(f"it writes to argument {name}, whose memory is not like that of a copy")
    return [tensor]


def _has_storage(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and (not tensor.numel() or memory_of(tensor) is not None)


def _is_small_part(views: list[torch.Tensor]) -> bool:
    starts = [view.storage_offset() * view.element_size() for view in views]
    lengths = [sum(max(n - 1, 0) * step for n, step in zip(v.shape, v.stride(), strict=True)) for v in views]
    ends = [start + length * view.element_size() for start, length, view in zip(starts, lengths, views, strict=True)]
    return bool(views[0].untyped_storage().nbytes() - (max(ends) - min(starts)) > _MAX_BYTES_AROUND)


def _has_room(place: torch.device, size: int) -> bool:
    """Whether the copies leave the timer, the kernel and NCCL ample memory."""
    if place.type != "cuda":
        return size < _SMALL_ON_HOST or size < resources.free_memory() // 2
    if size < _SMALL_ON_GPU:
        return True
    cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
    return size + (1 << 30) < (torch.cuda.mem_get_info(place)[0] + cached) // 2


def _check_offset_tables(arguments: Mapping[str, Any], written: Collection[str]) -> None:
    """The distance from one tensor to another would lead from a copy to memory that is not the kernel's at all."""
    limit = max(largest_bytes(arguments), _SMALL_ON_HOST)
    for name in arguments.keys() - set(written):
        for table in filter(_has_storage, tensors_in(arguments[name])):
            if table.dtype is torch.int64 and table.numel() and max(map(abs, map(int, table.aminmax()))) > limit:
                raise CannotCopy(f"argument {name} may hold offsets that lead out of its other arguments")
