"""The hooks around Inductor's graph cache, through which a rank receives a graph or publishes one."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from .... import patch_table, patch_targets
from ....patches import Patches
from ....utils.faults import user_code
from ....utils.log import printable
from ... import device
from ...context import sharing_context
from .. import bundles
from . import backward, key, lowering
from .lowering import Found, Lowering

_ALONE = "this rank lowers it for itself"
_PATCHES = (patch_table.GRAPH_COMPILE, patch_table.GRAPH_KEY, patch_table.GRAPH_FIND, patch_table.GRAPH_SAVE)


def install(patches: Patches) -> None:
    patches.apply(patch_table.GRAPH_COMPILE, _compile)
    patches.apply(patch_table.GRAPH_KEY, _prepare_key)
    patches.apply(patch_table.GRAPH_FIND, _look_up)
    patches.apply(patch_table.GRAPH_SAVE, _save)
    backward.install(patches)


def _compile(original: Callable[..., Any], graph: Any, inputs: Any, /, *args: Any, **options: Any) -> Any:
    if not (context := sharing_context()):
        return original(graph, inputs, *args, **options)
    if backward.is_early():
        options |= _as_after_forward(options)
    direction = "backward" if options.get("is_backward") else "forward"
    state = Lowering(context, graph, inputs, f"the {direction} of graph {options.get('graph_id')}")
    with state.running():
        if not sys.modules["torch._inductor.config"].fx_graph_cache:  # There may be no look-up to miss.
            _begin_lowering(state)
        return original(graph, inputs, *args, **options)


def _as_after_forward(options: dict[str, Any]) -> dict[str, Any]:
    """Copies of the two values that a pair of graphs shares for CUDA graphs, as the forward will have set them."""
    boxes = {name: copy.copy(options.get(name)) for name in ("cudagraphs", "boxed_forward_device_index")}
    if boxes["cudagraphs"] and (index := boxes["boxed_forward_device_index"]) and device.is_cuda():
        index.set(sys.modules["torch"].cuda.current_device())
    return boxes


def _begin_lowering(state: Lowering) -> None:
    with state.context.faults.guard("spreading a graph's kernels over the ranks", "this rank compiles them"):
        state.begin_lowering()


def _prepare_key(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    key_and_lines, facts = original(*args, **kwargs)
    if state := lowering.current():
        with state.context.faults.guard("sharing a graph", _ALONE):
            if _is_shared(state, facts.get("cache_bypass_reason")):
                state.graph_key = key_and_lines[0]
        if backward.is_early() and not state.graph_key:
            raise backward.Done
        if not key_and_lines:
            _begin_lowering(state)
    return key_and_lines, facts


def _is_shared(state: Lowering, bypass: str | None) -> bool:
    context = state.context
    if not (context.settings.share_graphs and context.membership.claims()):
        return False
    if not sys.modules["torch._inductor.config"].fx_graph_cache:  # The user has only a remote cache.
        return False
    reason = _why_incomplete() or key.why_not_shared()
    if reason := reason or (None if bypass is None else f"torch does not cache them ({printable(bypass)})"):
        state.note_not_shared(reason)
    return not reason


def _why_incomplete() -> str | None:
    targets = [target for patch in _PATCHES for target in patch.targets]
    is_complete = all(patch_targets.owner_of(target, sys.modules[target.module]) for target in targets)
    return None if is_complete else "this build of torch lacks a function that sharing them needs"


def _look_up(original: Callable[..., Found], graph_key: str, inputs: Any, *args: Any, **kwargs: Any) -> Found:
    def look_up() -> Found:
        with user_code():
            return original(graph_key, inputs, *args, **kwargs)

    state, context = lowering.current(), sharing_context()
    claims = context.membership.claims() if context and context.settings.share_graphs else None
    # With no state the caller is AOTAutograd's cache, whose miss is followed by tracing and not by lowering.
    sharing = state if state and claims and state.graph_key == graph_key else None
    if backward.is_early():
        return _look_up_early(sharing, look_up)
    if sharing:
        with sharing.context.faults.guard("sharing a graph", _ALONE):
            sharing.before_look_up()
    found = look_up()
    if context and claims:
        with context.faults.guard("sharing a graph", _ALONE):
            if found[0] is not None:
                lowering.offer(context, graph_key, inputs)
            elif sharing:
                found = sharing.receive_or_claim(claims, look_up) or found
    if state and found[0] is None:
        _begin_lowering(state)
    return found


def _look_up_early(state: Lowering | None, look_up: Callable[[], Found]) -> Found:
    if state and (claims := state.context.membership.claims()):
        with state.context.faults.guard("lowering a backward graph early", "it is lowered when it is needed"):
            state.claim_early(claims)
            if (found := look_up())[0] is None:
                state.begin_lowering()
                return found
    raise backward.Done


def _save(original: Callable[..., None], graph_key: str, compiled: Any, *args: Any, **kwargs: Any) -> None:
    if not (state := lowering.current()):
        return original(graph_key, compiled, *args, **kwargs)
    with state.context.faults.guard("leaving the IR out of a graph", "it stays in"):
        bundles.drop_ir(state.context, compiled)
    original(graph_key, compiled, *args, **kwargs)
    with state.context.faults.guard("publishing a graph", "other ranks lower it themselves"):
        state.publish()
    if backward.is_early():
        raise backward.Done
    return None
