"""Reads what a kernel will need from its TTGIR, which exists after a fifth of its compile time."""

import hashlib
import importlib
import tempfile
from dataclasses import dataclass
from typing import Any

from ... import patch_table
from . import registers

_REGISTERS_PER_THREAD = 255
_REGISTERS_PER_BLOCK = 65536


@dataclass(frozen=True)
class Needs:
    """What is known of a kernel for an NVIDIA GPU before it is lowered to LLVM."""

    digest: str
    shared_bytes: int
    register_pressure: float  # The registers that a thread needs, as a multiple of those that it can have.


def register_limit(num_warps: int) -> int:
    return min(_REGISTERS_PER_THREAD, _REGISTERS_PER_BLOCK // (32 * num_warps))


def parse(text: str, backend: Any) -> Any:
    ir = importlib.import_module("triton._C.libtriton").ir
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return module


def needs_of(text: str, backend: Any, options: Any) -> Needs | None:
    if backend.target.backend != "cuda":
        return None
    needed = registers.estimate(text, 32 * options.num_warps * options.num_ctas)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Needs(digest, _shared_bytes(text, backend, options), needed / register_limit(options.num_warps))


def _shared_bytes(text: str, backend: Any, options: Any) -> int:
    """Runs Triton's own allocation on a copy of the module. 0 if this version's passes are not as we know them."""
    bindings = importlib.import_module("triton._C.libtriton")
    try:
        module = parse(text, backend)
        passes = bindings.ir.pass_manager(module.context)
        bindings.passes.ttgpuir.add_combine_tensor_select_and_if(passes)
        bindings.passes.convert.add_scf_to_cf(passes)
        if allocate := getattr(bindings.nvidia.passes.ttgpuir, "add_allocate_shared_memory_nv", None):
            nvidia = importlib.import_module("triton.backends.nvidia.compiler")
            arch = backend.target.arch
            allocate(passes, arch, nvidia.get_ptx_version_from_options(options, arch))
        else:
            bindings.passes.ttgpuir.add_allocate_shared_memory(passes)
        label = ["shared memory"] if patch_table.version_of("triton") >= (3, 6) else []
        passes.run(module, *label)
        return int(module.get_int_attr("ttg.shared") or module.get_int_attr("triton_gpu.shared") or 0)
    except (AttributeError, TypeError, RuntimeError):
        return 0
