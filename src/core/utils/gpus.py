"""Waits for GPUs without opening a CUDA context, which would take memory on another rank's GPU."""

import torch


def has_context(index: int) -> bool:
    return bool(torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(index))  # type: ignore[no-untyped-call]


def synchronize(index: int) -> None:
    """A GPU on which this process has no context has none of its work."""
    if has_context(index):
        torch.cuda.synchronize(index)


def synchronize_all() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for index in range(torch.cuda.device_count()):
            synchronize(index)
