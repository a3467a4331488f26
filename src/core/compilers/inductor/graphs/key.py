"""What torch's key for a graph leaves out, and the settings under which equal keys do not mean equal code."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ....utils.files import read_if_possible
from ..cache_dir import codecache

_BAKES_IN_RANK = "puts the rank into the code"
_COMMUNICATES = "issues collectives while lowering"
_UNKNOWN = "may depend on the rank"
# By their path in `torch._inductor`. One that a version of torch does not have is off.
_UNSHARED_SETTINGS = {
    "config.bucket_all_gathers_fx": _BAKES_IN_RANK,
    "config.aten_distributed_optimizations.allow_comms_decompositions": _BAKES_IN_RANK,
    "config.aten_distributed_optimizations.enable_overlap_scheduling": _COMMUNICATES,
    "config.test_configs.aten_fx_overlap_scheduling": _COMMUNICATES,
    "config.reorder_for_compute_comm_overlap": _COMMUNICATES,
    "config.distributed_max_autotune_gemm": _COMMUNICATES,
    "config_comms.runtime_estimations_align_across_all_distributed_ranks": _COMMUNICATES,
    "config_comms.runtime_estimations_use_nccl_lib_estimations": _COMMUNICATES,
    "config.post_grad_custom_pre_pass": _UNKNOWN,
    "config.post_grad_custom_post_pass": _UNKNOWN,
    "config._pre_fusion_custom_pass": _UNKNOWN,
    "config._post_fusion_custom_pass": _UNKNOWN,
    "codegen.common.custom_backend_passes": _UNKNOWN,
    "config.cpp_wrapper": "puts this node's paths into the code",
}


def with_donated_buffers(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A backward graph may overwrite the saved tensors that were donated to it, which under `retain_graph` are none.

    The key changes even if there are none, since a graph under torch's own key may have any.
    """
    key, lines = original(*args, **kwargs)
    if not (args[2] if len(args) > 2 else kwargs["fx_kwargs"]).get("is_backward"):
        return key, lines
    line = f"donated buffers: {sorted(sys.modules['torch._inductor.utils'].get_donated_idxs() or ())}"
    return key[0] + codecache().sha256_hash(f"{key} {line}".encode()), [*lines, line]


def why_not_shared() -> str | None:
    for path, effect in _UNSHARED_SETTINGS.items():
        value: Any = sys.modules["torch._inductor"]
        for name in path.split("."):
            value = getattr(value, name, None)
        if any(value.values()) if isinstance(value, dict) else value not in (None, False, "none"):
            return f"torch._inductor.{path} {effect}"
    return None


def conditions(inputs: Sequence[Any]) -> tuple[object, ...]:
    """What else two ranks must have in common. Code for the CPU has its vector width and its threads written in."""
    import torch

    from ... import device
    from ...autotune.conditions import of_environment

    gpu: object = None
    if device.is_cuda():  # Triton's driver is not asked, since a graph that has no kernel does not need it to work.
        gpu = (properties := torch.cuda.get_device_properties(None)).name, properties.multi_processor_count
    elif sys.modules["torch._inductor.config"].cpu_backend == "triton":
        gpu = device.model()
    on_cpu = any(isinstance(each, torch.Tensor) and each.is_cpu and each.dim() for each in inputs)
    processor = (_processor_flags(), torch.get_num_threads()) if on_cpu else None
    return gpu, torch.backends.cpu.get_cpu_capability(), processor, of_environment()


@functools.cache
def _processor_flags() -> list[str]:
    lines = os.fsdecode(read_if_possible(Path("/proc/cpuinfo")) or b"").splitlines()
    return [line for line in lines if line.startswith(("flags", "Features"))][:1]
