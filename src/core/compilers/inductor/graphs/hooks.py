"""The hooks around Inductor's graph cache, through which a rank receives a graph or publishes one."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .... import patch_table, patch_targets
from ....patches import Patches
from ....utils.faults import user_code
from ....utils.log import printable
from ... import device
from ...context import sharing_context
from .. import bundles
from . import autograd, backward, folder, lowering
from .cache import Found
from .lowering import Lowering
from .moving.key import MakeKey

_GUARD = ("sharing a graph", "this rank lowers it for itself")
_NEEDED = (
    *(patch_table.GRAPH_COMPILE, patch_table.GRAPH_KEY, patch_table.GRAPH_FIND, patch_table.GRAPH_SAVE),
    *(patch_table.GRAPH_FOLDERS, patch_table.GRAPH_WRITE, patch_table.RANK_READ, patch_table.GROUP_USE),
)
# They are for torch's logs, and hold the values of variables, passwords among them.
_LEFT_OUT = {
    "runnable_graph_str": "# A graph that can leave its node has no script.\n",
    "_fx_graph_cache_debug_lines": [],
}


def install(patches: Patches) -> None:
    patches.apply(patch_table.GRAPH_COMPILE, _compile)
    patches.apply(patch_table.GRAPH_KEY, _prepare_key)
    patches.apply(patch_table.GRAPH_FIND, _look_up)
    patches.apply(patch_table.GRAPH_SAVE, _save)
    for hooks in (folder, autograd, backward):
        hooks.install(patches)


def _compile(original: Callable[..., Any], graph: Any, inputs: Any, /, *args: Any, **options: Any) -> Any:
    if not (context := sharing_context()):
        return original(graph, inputs, *args, **options)
    with device.working_on([inputs, *(node.meta.get("val") for node in graph.graph.nodes)]):
        if backward.is_early():
            options |= _as_after_forward(options)
        elif options.get("is_backward"):
            backward.note_that_one_runs()
        state = Lowering(context, graph, inputs, options)
        with state.running():
            if not sys.modules["torch._inductor.config"].fx_graph_cache:  # There may be no look-up to miss.
                _begin_lowering(state)
            compiled = original(graph, inputs, *args, **options)
    if state.key:
        autograd.note_graph(autograd.UsedGraph(state.key, state.entry, state.name))
    return compiled


def _as_after_forward(options: dict[str, Any]) -> dict[str, Any]:
    """Copies of the two values that a pair of graphs shares for CUDA graphs, as the forward will have set them."""
    boxes = {name: copy.copy(options.get(name)) for name in ("cudagraphs", "boxed_forward_device_index")}
    if boxes["cudagraphs"] and (index := boxes["boxed_forward_device_index"]) and device.is_cuda():
        index.set(device.cuda_index())
    return boxes


def _begin_lowering(state: Lowering) -> None:
    with state.context.faults.guard("spreading a graph's kernels over the ranks", "this rank compiles them"):
        state.begin_lowering()


def _prepare_key(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def make_key() -> str:
        return str(original(*args, **kwargs)[0][0])

    key_and_lines, facts = original(*args, **kwargs)
    if state := lowering.current():
        with state.context.faults.guard(*_GUARD):
            _note_key(state, key_and_lines, facts.get("cache_bypass_reason"))
            _name_graph(state, key_and_lines[0] if key_and_lines else None, make_key, facts.get("cache_bypass_reason"))
        if backward.is_early() and not state.name:
            raise backward.Done
        if not key_and_lines:
            _begin_lowering(state)
    return key_and_lines, facts


def _note_key(state: Lowering, key_and_lines: tuple[str, list[str]] | None, bypass: str | None) -> None:
    if key_and_lines:
        state.key_lines = key_and_lines[1]
    else:
        state.why_uncached = f"torch does not cache it ({bypass})"


def _name_graph(state: Lowering, key: str | None, make_key: MakeKey, bypass: str | None) -> None:
    settings = state.context.settings
    has_local_cache = sys.modules["torch._inductor.config"].fx_graph_cache
    if not has_local_cache or not (settings.share_graphs or settings.verify):
        return
    if not _is_complete():
        state.note_not_shared("this build of torch lacks a function that sharing them needs")
    elif key is None:
        state.note_not_shared(f"torch does not cache them ({printable(str(bypass))})")
    else:
        state.set_key(key, make_key)


def _is_complete() -> bool:
    """A build of torch without `torch.distributed` has no rank to read."""
    targets = [target for patch in _NEEDED for target in patch.targets if target.module in sys.modules]
    return all(patch_targets.owner_of(target, sys.modules[target.module]) for target in targets)


def _look_up(original: Callable[..., Found], key: str, *args: Any, **kwargs: Any) -> Found:
    def look_up() -> Found:
        with user_code():
            return original(key, *args, **kwargs)

    state, context = lowering.current(), sharing_context()
    if backward.is_early():
        return _look_up_early(state, look_up)
    found = None
    if context:
        with context.faults.guard(*_GUARD):
            if state and state.key == key:
                found = state.find(look_up)
            elif not state and context.settings.share_graphs and _is_complete():
                found = autograd.find_graph(context, key, look_up)
    found = found or look_up()
    if state and found[0] is None:
        _begin_lowering(state)
    return found


def _look_up_early(state: Lowering | None, look_up: Callable[[], Found]) -> Found:
    if state:
        with state.context.faults.guard("lowering a backward graph early", "it is lowered when it is needed"):
            miss = state.claim_early(look_up)
            state.begin_lowering()
            return miss
    raise backward.Done


def _save(original: Callable[..., None], key: str, lowered: Any, inputs: Any, local: bool, remote_cache: Any) -> None:
    if not (state := lowering.current()):
        return original(key, lowered, inputs, local, remote_cache)
    context, record = state.context, None
    with context.faults.guard("leaving the IR out of a graph", "it stays in"):
        bundles.drop_ir(context, lowered)
    with context.faults.guard(*_GUARD):
        if context.settings.verify and state.name and state.compare_or_claim(lowered):
            local = False
        else:
            record = state.record()
    with folder.recording(record), _without_variables(lowered) if record else contextlib.nullcontext():
        original(key, lowered, inputs, local, remote_cache)
    with context.faults.guard("publishing a graph", "other ranks lower it themselves"):
        if record:
            state.publish(lowered)
    if backward.is_early():
        raise backward.Done
    return None


@contextlib.contextmanager
def _without_variables(lowered: Any) -> Iterator[None]:
    with Patches() as patches:
        for name, value in _LEFT_OUT.items():
            patches.set(lowered, name, value)
        yield
