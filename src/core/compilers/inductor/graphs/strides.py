"""Guesses the strides of the tensors that a forward graph saves, before it is lowered. They are in the backward's key."""

import sys
from typing import Any

_EXTERN = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm")


def guess_strides(forward: Any, saved: int) -> list[Any]:
    """For each output, its strides or `None` for unchanged. The last `saved` outputs are for the backward.

    Inductor pads the long rows of what its own kernels write, such as the shifted labels of a language model.
    """
    outputs = list(forward.graph.find_nodes(op="output")[0].args[0])
    visible = outputs[: len(outputs) - saved]
    return [None if node in visible else _padded(node) for node in outputs]


def _padded(node: Any) -> tuple[int, ...] | None:
    inductor = sys.modules["torch._inductor"]
    value = getattr(node, "meta", {}).get("val")
    while (operator := getattr(node, "target", None)) is sys.modules["torch"].ops.aten.permute.default:
        node = node.args[0]
    if operator not in inductor.lowering.lowerings or operator in inductor.lowering.fallbacks:
        return None
    if (
        getattr(operator, "is_view", True)
        or operator.overloadpacket.__name__ in _EXTERN
        or not hasattr(value, "stride")
    ):
        return None
    if not inductor.config.comprehensive_padding or (value.is_cpu and inductor.config.disable_padding_cpu):
        return None
    return tuple(map(int, inductor.ir.Layout._pad_strides(value.stride(), value.shape, value.dtype)))
