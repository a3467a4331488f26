"""Guesses the strides of what a forward graph saves, before it is lowered. They are in the backward's key."""

import sys
from typing import Any

import torch

_EXTERN = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm")


def guess_strides(forward: Any, saved: int) -> list[Any]:
    """For each output, its strides or `None` for unchanged. The last `saved` outputs are for the backward.

    Inductor pads the long rows of what its own kernels write, such as the shifted labels of a language model.
    """
    outputs = list(forward.graph.find_nodes(op="output")[0].args[0])
    kept = outputs[: len(outputs) - saved] if sys.modules["torch._inductor.config"].comprehensive_padding else outputs
    return [None if node in kept else _padded(node) for node in outputs]


def _padded(node: Any) -> tuple[int, ...] | None:
    inductor, value = sys.modules["torch._inductor"], node.meta.get("val") if node else None
    if not isinstance(value, torch.Tensor) or (value.is_cpu and inductor.config.disable_padding_cpu):
        return None
    while node.target is torch.ops.aten.permute.default:
        node = node.args[0]
    is_generated = node.target in inductor.lowering.lowerings and node.target not in inductor.lowering.fallbacks
    if not is_generated or getattr(node.target, "is_view", True) or node.target.overloadpacket.__name__ in _EXTERN:
        return None
    return tuple(map(int, inductor.ir.Layout._pad_strides(value.stride(), value.shape, value.dtype)))
