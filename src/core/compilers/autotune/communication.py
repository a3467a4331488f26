"""Tells whether a kernel may wait for something outside itself. Every rank then times it, as on stock."""

import fnmatch
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ...settings import Settings
from ...utils.tensors import tensors_in
from ..source.spin_loops import has_spin_loop

_REACHES_OTHER_GPUS = re.compile(
    r"""\.sys[.;\s]|scope\s*=\s*["']sys|multimem\.|(nv|roc)shmem|signal_pad|symm_mem|multicast_ptr"""
)


def why_needs_peers(settings: Settings, name: str, sources: Iterable[str], arguments: Iterable[Any]) -> str | None:
    """`sources` are those of the kernel and its helpers."""
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in settings.tune_on_every_rank):
        return "tune_on_every_rank names it"
    for source in sources:
        if found := _REACHES_OTHER_GPUS.search(re.sub("#.*", "", source)):
            return f"its source has {found.group().strip()!r}, so it may wait for other GPUs"
        if has_spin_loop(source):
            return "it has a loop that may wait for a value in memory"
    symmetric = sys.modules.get("torch.distributed._symmetric_memory")
    if symmetric and any(_is_symmetric(symmetric, tensor) for tensor in tensors_in(list(arguments))):
        return "an argument is in symmetric memory"
    return None


def _is_symmetric(symmetric: Any, tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    # A peer's buffer, and before torch 2.10 a rank's own, is memory that torch's allocator does not own.
    if tensor.is_cuda and not tensor.untyped_storage().resizable():
        return True
    if hasattr(symmetric, "is_symm_mem_tensor"):
        return bool(symmetric.is_symm_mem_tensor(tensor))
    segments = (segment for pool in getattr(symmetric, "_symm_mem_pools", {}).values() for segment in pool.snapshot())
    return any(0 <= tensor.data_ptr() - segment["address"] < segment["total_size"] for segment in segments)
