"""Moves an entry of AOTAutograd's to another device index."""

import torch

from ..name import digest_parts
from ..plain import NotPlain
from . import pickles
from .code import CodeMover

_TEXTS = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")


def move(data: bytes, source: int, target: int) -> bytes:
    """Raises `NotPlain` if the source is still named afterwards."""
    entry, mover = pickles.load(data, target), CodeMover(source, target)
    for name in _TEXTS:
        if text := getattr(entry, name):
            setattr(entry, name, mover.move(text))
    if backward := entry.serialized_bw_module:  # Compiled autograd traces it.
        backward.args[0]["_code"] = mover.move(backward.args[0]["_code"])
    if entry.runtime_metadata.graphsafe_rng_state_index is not None:
        entry.runtime_metadata.graphsafe_rng_state_index = target
    # torch's keys for the graphs on the target cannot be made without tracing, so their copies get keys of their own.
    for part in filter(None, (entry.compiled_fw, entry.compiled_bw)):
        part.fx_graph_cache_info = f"f{digest_parts([part.fx_graph_cache_info[0], target])}", []
    moved = pickles.dump(entry, source, target)
    if entry.maybe_subclass_meta or repr(torch.device("cuda", source)).encode() in moved:
        raise NotPlain("its entry has the device's index in a place that is not known")
    return moved
