"""Detects models on which a warm-up pass cannot be undone, or cannot be run by one rank alone."""

from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def why_unsafe(modules: Sequence[nn.Module], *, backward: bool) -> str | None:
    for root in modules:
        for module in root.modules():
            if reason := _why_module_unsafe(module, backward):
                return reason
        for name, tensor in [*root.named_parameters(), *root.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                return f"{name} is lazy, and the first forward pass would initialise it"
            hooked = getattr(tensor, "_post_accumulate_grad_hooks", None) or hasattr(tensor, "_in_backward_optimizers")
            if backward and hooked:
                return f"{name} has a hook that may update it during the backward pass"
    return None


def holds_collectives(model: nn.Module) -> bool:
    """Whether other ranks take part in each pass, so that a rank which leaves one early is out of step with them."""
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()):
        return True
    kinds = {kind.__name__ for part in [*model.modules(), *model.parameters()] for kind in type(part).__mro__}
    return not kinds.isdisjoint({"FullyShardedDataParallel", "FSDPModule", "DTensor"})


def _why_module_unsafe(module: nn.Module, backward: bool) -> str | None:
    origins = " ".join(kind.__module__ for kind in type(module).__mro__)
    if "transformer_engine" in origins:
        return "Transformer Engine keeps scaling state outside the model"
    if "deepspeed" in origins:
        return "DeepSpeed reduces gradients during the backward pass"
    if "_composable.replicate" in origins:
        return "replicate() keeps its reducer out of reach"
    if isinstance(module, DistributedDataParallel):
        if module.static_graph:
            return "DistributedDataParallel(static_graph=True) would record the extra pass as its first step"
        if backward and (module.mixed_precision or module._delay_all_reduce_params):
            return "this DistributedDataParallel reduces gradients from hooks that no_sync() does not stop"
    return None
