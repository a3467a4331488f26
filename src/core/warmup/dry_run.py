"""Runs a step, and leaves nothing changed but the compilers' caches."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import CompileOnceError
from ..utils.faults import user_code
from ..utils.tensors import tensors_in
from .snapshot import SavedState

_T = TypeVar("_T")


def dry_run(step: Callable[[], object], state: SavedState) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(state.restoring())
        stack.callback(register_optimizer_step_pre_hook(_refuse_optimizer).remove)
        for module in state.modules:
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(_unsynchronised(module))
        with user_code():
            step()


def copy_batch(batch: _T) -> _T:
    """A deep copy in which a tensor that is a view does not bring its whole base along."""
    clones = {id(tensor): _clone(tensor) for tensor in tensors_in(batch)}
    return copy.deepcopy(batch, clones)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    vars(clone).update(vars(tensor))  # Dynamo's marks for dynamic dimensions are attributes.
    return clone


@contextlib.contextmanager
def _unsynchronised(ddp: DistributedDataParallel) -> Iterator[None]:
    """A synced backward pass would make DDP rebuild its buckets a step early, and so change the order of its sums."""
    broadcasts_buffers, ddp.require_forward_param_sync = ddp.require_forward_param_sync, False
    try:
        with ddp.no_sync():
            yield
    finally:
        ddp.require_forward_param_sync = broadcasts_buffers


def _refuse_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    raise CompileOnceError(
        f"The step given to warm_up() called {type(optimizer).__name__}.step(), which cannot be undone. "
        "Give it the forward and backward pass only."
    )
