"""Guesses what a backward's key will say of the tensors that the forward saves, before that is lowered."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch

_EXTERN = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm")

Strides = tuple[int, ...]


def guess_strides(forward: Any, saved: int) -> list[Strides | None]:
    """For each output, its strides or `None` for unchanged. The last `saved` outputs are for the backward."""
    outputs = _outputs(forward)
    visible, near_convolutions = outputs[: len(outputs) - saved], _near_convolutions(forward)

    def guess(node: Any) -> Strides | None:
        value = node.meta.get("val") if node else None
        if not isinstance(value, torch.Tensor) or node in visible:
            return None
        return _channels_last(node, value) if node in near_convolutions and value.dim() == 4 else _padded(node, value)

    return list(map(guess, outputs))


@contextlib.contextmanager
def requiring_gradients(forward: Any, metadata: Any) -> Iterator[None]:
    """Marks a bucket's fake results as they will be once DDP's compiler has run it for the next one's inputs."""
    is_run = torch._guards.TracingContext.get().fakify_first_call
    results = _outputs(forward)[metadata.num_mutated_inp_runtime_indices :] if is_run else []
    with contextlib.ExitStack() as undo:
        for node, facts in zip(results, metadata.output_info, strict=False):
            if facts.requires_grad and facts.base_idx is None and not node.meta["val"].requires_grad:
                undo.callback(node.meta["val"].requires_grad_().requires_grad_, False)
        yield


def _outputs(forward: Any) -> list[Any]:
    return list(forward.graph.find_nodes(op="output")[0].args[0])


def _near_convolutions(forward: Any) -> Collection[Any]:
    """The nodes whose results Inductor lays out with the channels last."""
    lowering = sys.modules["torch._inductor.graph"].GraphLowering
    if not lowering.decide_layout_opt(forward, is_inference=False):
        return ()
    return set(lowering.find_nodes_prefer_channels_last(SimpleNamespace(module=forward)))


def _channels_last(node: Any, value: torch.Tensor) -> Strides | None:
    """An input is copied only if it must be. A weight of 1x1 has the layout already, under other strides."""
    if node.op == "placeholder" and value.is_contiguous(memory_format=torch.channels_last):
        return None
    _, channels, height, width = map(int, value.shape)
    return channels * height * width, 1, channels * width, channels


def _padded(node: Any, value: torch.Tensor) -> Strides | None:
    """Inductor pads the long rows of what its own kernels write, such as the shifted labels of a language model."""
    inductor = sys.modules["torch._inductor"]
    if not inductor.config.comprehensive_padding or (value.is_cpu and inductor.config.disable_padding_cpu):
        return None
    if any(user.target is torch.ops.aten.convolution.default for user in node.users):  # It takes no padded input.
        return None
    while node.target is torch.ops.aten.permute.default:
        node = node.args[0]
    is_generated = node.target in inductor.lowering.lowerings and node.target not in inductor.lowering.fallbacks
    if not is_generated or getattr(node.target, "is_view", True) or node.target.overloadpacket.__name__ in _EXTERN:
        return None
    return tuple(map(int, inductor.ir.Layout._pad_strides(value.stride(), value.shape, value.dtype)))
