"""Names a plain graph by all that shapes it. Each function raises `NotPlain` for a graph that stays on its node."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.backends.opt_einsum

from .... import patch_table
from ....distributed import process_group
from ....utils.files import read_if_possible
from ... import device
from ...autotune.conditions import of_environment
from ...triton import backend_changes
from .. import dropped_choices
from . import donated_buffers
from .contents import GraphContents
from .moving.key import only_gpu
from .name import GraphName, digest_parts
from .plain import NotPlain, origin, registrations, settings
from .plain.python_code import PythonCode

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn")


def of_graph(key: str, graph: Any, options: Mapping[str, Any]) -> GraphName:
    """For a graph that Inductor is about to lower, with the options of that call."""
    settings.check()
    if changed := backend_changes.names():  # The graph would bring its binaries to ranks that lack the change.
        raise NotPlain(f"the program has changed {changed[0]} in Triton's back end")
    contents = GraphContents(graph, "val")
    registrations.check_back_ends(contents.devices)
    default_table = sys.modules["torch._inductor.decomposition"].select_decomp_table
    decompositions = options.get("get_decomp_fn", default_table)()
    foreign = registrations.foreign(decompositions)
    for each in foreign:
        if each.applies_to([module.graph for module in contents.modules], contents.operators):
            raise NotPlain(f"{each} is not torch's")
    python = PythonCode()
    _add_registrations(python, foreign)
    operators = frozenset(contents.custom_operators)
    donated = donated_buffers.indices() if options.get("is_backward") else None
    gpu, may_use_old = only_gpu(contents), contents.is_static() and not operators
    digest = digest_parts([*_common_parts(contents, decompositions, gpu), python.digest(), donated])
    return GraphName(key, digest, contents.sizes(), operators, may_use_old, gpu)


def of_trace(key: str, graph: Any, inputs: Sequence[Any], backend: Mapping[str, Any]) -> GraphName:
    """For what AOTAutograd is about to make of Dynamo's graph. `backend` has the arguments of `aot_autograd`."""
    settings.check()
    if any(origin.has_foreign_code(backend.get(name)) for name in _COMPILERS):
        raise NotPlain("the back end is not Inductor alone")
    contents = GraphContents(graph, "example_value")
    registrations.check_back_ends(contents.devices)
    decompositions = backend.get("decompositions") or {}
    foreign = registrations.foreign(decompositions)
    python = PythonCode()
    with torch.utils._python_dispatch._disable_current_modes():
        _add_registrations(python, foreign)
        for value, what in _traced_code(contents, inputs):
            python.add(value, what)
        for operator, function in decompositions.items() if python.operators else ():
            if str(operator) in python.operators:
                python.add(function, f"the decomposition of {operator}")
    is_torchs_own = not (python.has_foreign or foreign)
    # Other Python may read the index while it is traced, and put it into the graph as a mere number.
    gpu = only_gpu(contents) if is_torchs_own and not python.is_distributed else None
    parts = [*_common_parts(contents, decompositions, gpu), python.digest(), list(map(str, foreign)), _tracing_state()]
    if python.is_distributed:  # Tracing puts in the rank's shard, and the names of its groups.
        parts.append(process_group.layout())
    operators, may_use_old = frozenset(python.operators), contents.is_static() and is_torchs_own
    return GraphName(key, digest_parts(parts), contents.sizes(), operators, may_use_old, gpu, python.is_distributed)


def _add_registrations(python: PythonCode, foreign: Sequence[registrations.Registration]) -> None:
    """A pass may bring in any operator of torch's, and with it a registration that the graph does not show."""
    for each in foreign:
        if not origin.is_custom_operator(each.operator):
            python.add((str(each), each.functions), str(each))


def _traced_code(contents: GraphContents, inputs: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    """Everything whose code or values tracing may use, each with words for a message."""
    for module in contents.modules:
        yield (module.meta or {}).get("_checkpoint_context_fn"), "a checkpoint's context_fn"
        lifted = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        for node in module.graph.nodes:
            arguments = torch.utils._pytree.tree_leaves((node.args, node.kwargs))
            yield from ((each, str(each)) for each in (node.target, *arguments) if callable(each))
            if node.op in ("get_attr", "call_module") and node.target not in lifted:
                value: Any = functools.reduce(getattr, node.target.split("."), module)
                if not isinstance(value, torch.fx.GraphModule):
                    yield _identity_of(value), f"the constant {node.target}"
    for value in [*(type(each) for each in inputs if isinstance(each, torch.Tensor)), *contents.objects]:
        yield _identity_of(value), f"a {getattr(value, '__name__', type(value).__name__)}"


def _identity_of(value: Any) -> Any:
    value = getattr(value, "real_obj", value) if type(value).__name__ == "FakeScriptObject" else value
    if origin.module_of(value).startswith("torch.distributed") and not isinstance(value, type):
        # torch's key has a mesh's shape and a tensor's placements, which can be of the user's own classes.
        return type(value), [type(placement) for placement in getattr(value, "placements", ())]
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        return type(value), value.__tensor_flatten__()
    return value


def _common_parts(contents: GraphContents, decompositions: Mapping[Any, Any], gpu: int | None) -> list[object]:
    backends: Any = torch.backends
    has_precisions = patch_table.version_of("torch") >= (2, 9)  # From then on, `allow_tf32` can raise.
    tf32 = backends.cudnn.conv.fp32_precision if has_precisions else backends.cudnn.allow_tf32
    state = torch.get_default_dtype(), backends.cudnn.enabled, backends.mkldnn.enabled, tf32
    graph = contents.lines, contents.ranges(), contents.gpus if gpu is None else "any GPU"
    return [graph, registrations.torchs_own(decompositions), state, _machine(contents), *dropped_choices.name_parts()]


def _tracing_state() -> list[object]:
    """What decides how attention, `einsum` and mixed precision are traced."""
    backends: Any = torch.backends
    cuda, einsum = backends.cuda, backends.opt_einsum
    kernels = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled, cuda.cudnn_sdp_enabled)
    attention = [is_enabled() for is_enabled in kernels], torch._C._get_sdp_priority_order()
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    return [attention, autocast, einsum.enabled, einsum.strategy, torch.is_inference_mode_enabled()]


def _machine(contents: GraphContents) -> list[object]:
    """Code for the CPU has its vector width and its threads written in."""
    parts: list[object] = [of_environment()]
    if contents.gpus and device.is_cuda():
        # Triton's driver is not asked, since a graph that has no kernel does not need it to work.
        for properties in map(torch.cuda.get_device_properties, contents.gpus):
            parts += [properties.name, properties.multi_processor_count]
    elif sys.modules["torch._inductor.config"].cpu_backend == "triton":
        parts.append(device.model())
    if "cpu" in contents.devices:
        parts.append(torch.backends.cpu.get_cpu_capability())
    if contents.computes_on_cpu:
        parts += [_processor_flags(), torch.get_num_threads()]
    return parts


@functools.cache
def _processor_flags() -> list[str]:
    lines = os.fsdecode(read_if_possible(Path("/proc/cpuinfo")) or b"").splitlines()
    return [line for line in lines if line.startswith(("flags", "Features"))][:1]
