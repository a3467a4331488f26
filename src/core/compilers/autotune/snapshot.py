"""Puts a kernel's tensor arguments back after it has been timed on them."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...utils import resources
from ...utils.signals import suppress
from ...utils.tensors import memory_of, tensors_in
from .dispatch_modes import BeforeEachOperation, hiding_all_modes


@contextlib.contextmanager
def restoring(arguments: Mapping[str, Any], written: Collection[str], *, has_hooks: bool) -> Iterator[list[str]]:
    """Undo what the block writes to the `written` arguments, and what hooks write to any with torch's operations.

    Yields the names of the `written` ones that there was no room to copy.
    """
    snapshot = _Snapshot(arguments)
    unsaved = [name for name in arguments if name in written and not snapshot.save(name)]
    try:
        with BeforeEachOperation(snapshot.save_what_is_written) if has_hooks else contextlib.nullcontext():
            yield unsaved
    except BaseException:
        with suppress(RuntimeError):  # After a fault on the GPU this fails too, and would hide the fault.
            snapshot.restore()
        raise
    snapshot.restore()


class _Snapshot:
    """Copies of a kernel's tensor arguments, each made only once it is needed."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._copies: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        with hiding_all_modes():
            views = {name: map(memory_of, tensors_in(value)) for name, value in arguments.items()}
            self._unsaved = {name: [view for view in each if view is not None] for name, each in views.items()}

    def save(self, name: str) -> bool:
        saved_all = True
        with hiding_all_modes():
            for memory in self._unsaved.pop(name):
                if (key := (memory.data_ptr(), memory.shape, memory.stride())) not in self._copies:
                    if (copy := _copy(memory)) is None:
                        saved_all = False
                    else:
                        self._copies[key] = memory, copy
        return saved_all

    def save_what_is_written(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        declared = getattr(getattr(operator, "_schema", None), "arguments", ())
        given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
        targets = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        storages = {each.untyped_storage().data_ptr() for each in tensors_in(targets) if each.layout is torch.strided}
        for name, views in list(self._unsaved.items()):
            if any(view.untyped_storage().data_ptr() in storages for view in views):
                self.save(name)

    def restore(self) -> None:
        """Last first, since a later copy may overlap an earlier one, and hold what was written in between."""
        with hiding_all_modes():
            for memory, copy in reversed(self._copies.values()):
                memory.copy_(copy)


def _copy(memory: torch.Tensor) -> torch.Tensor | None:
    """On the device if that leaves the timer and the kernel ample room, else on the host."""
    size = memory.numel()
    if memory.is_cuda and size + (1 << 30) < torch.cuda.mem_get_info(memory.device)[0] // 2:
        with suppress(torch.cuda.OutOfMemoryError):
            return memory.clone()
    if size < 1 << 20 or size < resources.free_memory() // 2:
        return memory.to("cpu", copy=True)
    return None
