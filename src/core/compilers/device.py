"""The calling thread's GPU, as Triton's driver sees it."""

import functools
from typing import Any

import torch
from triton.runtime import driver as _driver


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
    return is_cuda() and torch.cuda.is_current_stream_capturing()


def synchronize() -> None:
    if interface := getattr(driver(), "get_device_interface", None):
        interface().synchronize()
    elif is_cuda():
        torch.cuda.synchronize()
