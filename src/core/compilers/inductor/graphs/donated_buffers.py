"""Adds to torch's key for a backward graph which saved tensors it may overwrite. Under `retain_graph` it may none."""

import sys
from collections.abc import Callable
from typing import Any

from ..cache_dir import codecache


def with_donated_buffers(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The key changes even if there are none, since a graph under torch's own key may have any."""
    key, lines = original(*args, **kwargs)
    if not (args[2] if len(args) > 2 else kwargs["fx_kwargs"]).get("is_backward"):
        return key, lines
    line = f"donated buffers: {sorted(sys.modules['torch._inductor.utils'].get_donated_idxs() or ())}"
    return key[0] + codecache().sha256_hash(f"{key} {line}".encode()), [*lines, line]


def allow_retain_graph(entry: Any) -> None:
    """Make an entry of AOTAutograd's that another job saved work under `retain_graph`, which its key leaves out.

    torch refuses that for a cached backward with donated buffers. Here such a backward is given copies of them.
    """
    inner = entry.maybe_subclass_meta.fw_metadata if entry.maybe_subclass_meta else entry.runtime_metadata
    donated = list(inner.bw_donated_idxs or ())
    if entry.compiled_bw is None or not donated:
        return
    method = "post_compile" if hasattr(entry.compiled_bw, "post_compile") else "load"  # torch 2.7 has only `load`.
    prepare = getattr(entry.compiled_bw, method)
    setattr(entry.compiled_bw, method, lambda *args: _on_copies_if_retained(prepare(*args), donated))
    inner.bw_donated_idxs = entry.runtime_metadata.bw_donated_idxs = []


def _on_copies_if_retained(backward: Callable[[list[Any]], Any], donated: list[int]) -> Callable[[list[Any]], Any]:
    torch = sys.modules["torch"]

    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for index in donated:
                inputs[index] = torch._prims_common.clone_preserve_strides(inputs[index])
        return backward(inputs)

    vars(run)["_boxed_call"] = True
    return torch.compiler.disable(run)  # type: ignore[no-any-return]
