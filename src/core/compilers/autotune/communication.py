"""Tells whether a tuner needs the other ranks while it is timed. Such a tuner is timed on every rank, as on stock."""

import contextlib
import fnmatch
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ... import patch_table
from ...distributed import process_group
from ...patches import Patches
from ...settings import Settings
from ...utils.tensors import tensors_in
from .dispatch_modes import BeforeEachOperation

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "symm_mem", "_dtensor")
_REACHES_OTHER_GPUS = re.compile(
    r"""\.sys[.;\s]|scope\s*=\s*["']sys|multimem\.|(nv|roc)shmem|signal_pad|symm_mem|multicast_ptr"""
)


class CollectiveAttempted(BaseException):
    """Raised to leave the user's code just before a collective that the other ranks would not join."""


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """In the block, a collective or send of this thread raises `CollectiveAttempted` instead."""
    if process_group.group_rank() is None:
        yield
        return
    thread = threading.get_ident()

    def refuse_batch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Refuse before the batch opens. One that an exception left open would capture later collectives."""
        if threading.get_ident() == thread:
            raise CollectiveAttempted
        return original(*args, **kwargs)

    with Patches() as patches, BeforeEachOperation(_refuse_collective):
        patches.apply(patch_table.BATCHED_COLLECTIVES, refuse_batch)
        yield


def why_needs_peers(settings: Settings, name: str, sources: Iterable[str], arguments: Iterable[Any]) -> str | None:
    """Why every rank must tune, if known before timing. `sources` are those of the kernel and its helpers."""
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in settings.tune_on_every_rank):
        return "tune_on_every_rank names it"
    if process_group.group_size() == 1:
        return None
    for source in sources:
        if found := _REACHES_OTHER_GPUS.search(re.sub("#.*", "", source)):
            return f"its source has {found.group().strip()!r}, so it may wait for other GPUs"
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


def _refuse_collective(operator: Any, *_: object) -> None:
    if getattr(operator, "namespace", None) in _NAMESPACES and "wait_tensor" not in operator.name():
        raise CollectiveAttempted
