"""torch's key for a graph on one GPU, with that GPU's index left out."""

import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..... import patch_table
from .....patches import Patches
from ...cache_dir import codecache
from ..contents import GraphContents
from ..name import GraphName

MakeKey = Callable[[], str]  # Has torch make its key once more, from the same arguments.

_NAMES_A_GPU = re.compile(r"cuda\W.*\d")
_BOUND_TO_A_DEVICE = ("symm_mem.", "streams.")
_OWN = "<the graph's device>"


def only_gpu(contents: GraphContents) -> int | None:
    """The index of the graph's one GPU, or `None` if the graph cannot be moved."""
    if len(contents.gpus) != 1 or patch_table.version_of("torch") < patch_table.OLDEST_MOVED_GRAPH:
        return None
    # The code of these would be refused too, but only once other ranks had waited for it.
    if any(operator.startswith(_BOUND_TO_A_DEVICE) for operator in contents.operators):
        return None
    if getattr(torch.compiler.config, "compile_on_one_rank", False):
        return None
    # In the code, a text of the program's such as "cuda:0" could not be told from torch's own.
    return None if any(map(_NAMES_A_GPU.search, contents.texts)) else contents.gpus[0]


def key_of_entry(name: GraphName, make_key: MakeKey | None) -> str:
    """Call this before the graph is lowered. A start that finds its graph on the node need not spend the time."""
    return name.key if name.gpu is None or make_key is None else _without_index(name.gpu, make_key)


def _without_index(index: int, make_key: MakeKey) -> str:
    """The key is a digest of a pickle. Here the pickler writes one text for each mention of the graph's device."""
    own, thread = torch.device("cuda", index), threading.get_ident()
    box = sys.modules["torch._inductor.cudagraph_utils"].BoxedDeviceIndex
    kinds: Any = (str, torch.device, box, codecache().FxGraphHashDetails)

    def replacement(_: object, value: Any) -> str | None:
        if not isinstance(value, kinds) or threading.get_ident() != thread:
            return None
        if isinstance(value, str):
            return value.replace(repr(own), _OWN) if "def forward(" in value else None
        if getattr(value, "default_cuda_device_index", None) == index:
            value.default_cuda_device_index = _OWN
        return _OWN if value in (own, box(index)) else None

    with Patches() as patches:
        patches.with_targets(patch_table.KEY_PICKLER, lambda owner, name: patches.set(owner, name, replacement))
        patches.apply(patch_table.KEY_LINES, lambda *_: [])  # They take longer than the key does.
        return make_key()
