"""A backward graph may overwrite the saved tensors that were donated to it. torch's keys leave out which those are."""

import sys
from collections.abc import Callable
from typing import Any

from ..cache_dir import codecache


def indices() -> list[int]:
    return sorted(sys.modules["torch._inductor.utils"].get_donated_idxs() or ())


def key_apart_if_retained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under `retain_graph`, a graph that stock cached under torch's own key would give wrong gradients."""
    key, lines = original(*args, **kwargs)
    is_backward = (args[2] if len(args) > 2 else kwargs["fx_kwargs"]).get("is_backward")
    if is_backward and _is_donation_off():
        return _with_indices(key), [*lines, "no buffers are donated"]
    return key, lines


def key_in_version_1(key: str) -> str:
    """There every backward graph had a key apart."""
    return key if _is_donation_off() else _with_indices(key)


def _is_donation_off() -> bool:
    is_retained = sys.modules["torch"]._C._autograd._get_current_graph_task_keep_graph()
    is_in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    return (is_in_backward and is_retained) or not sys.modules["torch._functorch.config"].donated_buffer


def _with_indices(key: str) -> str:
    return key[0] + str(codecache().sha256_hash(f"{key} donated buffers: {indices()}".encode()))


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
