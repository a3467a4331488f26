"""Runs one implementation forward and backward, and leaves nothing changed but the compilers' caches."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import patch_table
from ..diagnosis import causes
from ..errors import CompileOnceError
from ..patches import Patches
from ..utils import gpus
from ..utils.signals import raise_if_from_signal
from ..utils.tensors import tensors_in
from ..warmup.dry_run import dry_run
from ..warmup.hazards import why_unsafe
from ..warmup.snapshot import SavedState


def save_state(objects: Sequence[object], ranks_on_host: int) -> SavedState:
    """Save the state that the probes may change."""
    if reason := why_unsafe([each for each in objects if isinstance(each, torch.nn.Module)], backward=False):
        raise CompileOnceError(
            f"choose() cannot probe these modules without a trace: {reason}. "
            "Give it their classes instead, and a probe that builds a module to throw away."
        )
    if torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]  # Its generator has no state to save before this.
    return SavedState(objects, ranks_on_host)


def run_probe(forward: Callable[[], object], state: SavedState) -> Exception | None:
    """Returns the implementation's error, if any. An error in restoring the state is raised."""
    errors: list[Exception] = []

    def step() -> None:
        try:
            with Patches() as patches:
                backwards: list[None] = []
                patches.apply(patch_table.PROBE_BACKWARD, functools.partial(_keeping_gradients, patches, backwards))
                result = forward()
                if not backwards:
                    _backward(result)
            gpus.synchronize_all()  # A fault on the GPU is reported by a later call.
        except Exception as error:
            raise_if_from_signal(error)
            errors.append(error)

    try:
        dry_run(step, state)
    except RuntimeError:
        if not (errors and has_lost_context(errors[0])):
            raise
    return errors.pop() if errors else None


def has_lost_context(error: Exception) -> bool:
    try:
        gpus.synchronize_all()
    except RuntimeError:
        return True
    return causes.is_sticky_error(str(error))


def _backward(result: object) -> None:
    """Uses `autograd.grad`, which writes no `.grad` and so fires none of the hooks of DDP and fused optimizers."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
    if leaves := _leaves(outputs):
        torch.autograd.grad(outputs, leaves, [torch.ones_like(each) for each in outputs], allow_unused=True)


def _keeping_gradients(
    patches: Patches, backwards: list[None], original: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any
) -> None:
    """For a probe that calls `backward()` itself, perhaps through parameters that we were not told of."""
    backwards.append(None)
    for leaf in _leaves(tensors_in(tensors)):
        patches.on_undo(functools.partial(setattr, leaf, "grad", leaf.grad))
        leaf.grad = None
    original(tensors, *args, **kwargs)


def _leaves(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = getattr(node, "variable", None) if node.name().endswith("AccumulateGrad") else None
            waiting.extend(following for following, _ in node.next_functions)
    return [leaf for leaf in seen.values() if leaf is not None]
