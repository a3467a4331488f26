"""The GPU that the calling thread works on.

Triton launches on the current device. Inductor takes that of a graph's tensors, so a program that uses only
`torch.compile` need never call `set_device`.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from triton.runtime import driver as _driver

from ..utils import gpus
from ..utils.tensors import tensors_in


class _ThreadState(threading.local):
    """The GPU of the tensors for which this thread runs Inductor."""

    index: int | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def working_on(values: Iterable[Any]) -> Iterator[None]:
    """In the block, the GPU is that of the first tensor that is on one. The current device stays as it is."""
    outer = _thread.index
    on_gpus = (tensor.device.index for value in values for tensor in tensors_in(value) if tensor.device.type == "cuda")
    _thread.index = next(on_gpus, outer)
    try:
        yield
    finally:
        _thread.index = outer


def cuda_index() -> int:
    return torch.cuda.current_device() if _thread.index is None else _thread.index


def driver() -> Any:
    return getattr(_driver, "active", _driver)


def enter(index: int, target: Any) -> bool:
    """Move a new thread from device 0 to the rank's GPU. Returns whether it now sees that GPU's target."""
    active = driver()
    if hasattr(active, "set_current_device"):
        active.set_current_device(index)
    return bool(active.get_current_target() == target)


def model() -> str:
    """Identifies the kind of GPU. GPUs of one kind share their autotune winners."""
    active = driver()
    # Leaving this block opens no context on the device that was current.
    with torch.cuda.device(cuda_index()) if is_cuda() and _thread.index is not None else contextlib.nullcontext():
        return _model(active, active.get_current_device())


@functools.cache
def _model(active: Any, index: int) -> str:
    name = torch.cuda.get_device_name(index) if is_cuda() else ""
    units = active.utils.get_device_properties(index).get("multiprocessor_count")
    return f"{name}/{units}/{active.get_current_target()}"


def shared_memory() -> int:
    """The bytes that one block may use."""
    active = driver()
    return int(active.utils.get_device_properties(active.get_current_device())["max_shared_mem"])


def is_cuda() -> bool:
    """Also true for ROCm."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def is_capturing() -> bool:
    has_context = is_cuda() and gpus.has_context(torch.cuda.current_device())
    return has_context and torch.cuda.is_current_stream_capturing()


def synchronize() -> None:
    if is_cuda():
        gpus.synchronize(cuda_index())
        return
    interface = getattr(driver(), "get_device_interface", lambda: torch.cuda)()
    if interface is not torch.cuda:
        interface.synchronize()
