"""Tells torch's own operators and code from those of a program or of another package."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

_EMPTY_CELL = types.CellType()
# What these hold depends only on the installed versions.
_PACKAGES = frozenset({"torch", "functorch", "torchgen", "triton", "sympy", "typing_extensions", "compile_once"})
DISTRIBUTED_NAMESPACES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp", "symm_mem"}
    | {"device_mesh", "coor"}
)
TORCH_NAMESPACES = DISTRIBUTED_NAMESPACES | frozenset(
    {"aten", "prim", "prims", "rngprims", "debugprims", "higher_order", "inductor", "inductor_prims", "export"}
    | {"quantized", "_quantized", "quantized_decomposed", "quantization", "sparse", "prepacked", "static_runtime"}
    | {"mkl", "mkldnn", "mkldnn_prepacked", "onednn", "profiler", "streams", "mempool", "flex_lib", "flex_gemm"}
    | {"_native", "_native_aot", "debug_mode_ops", "onnx", "onnx_symbolic", "_test", "_inductor_test"}
)


def is_operator(value: object) -> bool:
    ops = sys.modules["torch._ops"]
    return isinstance(value, ops.OpOverload | ops.OpOverloadPacket)


def namespace_of(operator: Any) -> str:
    return str(operator).partition(".")[0]


def is_custom_operator(value: object) -> bool:
    return is_operator(value) and namespace_of(value) not in TORCH_NAMESPACES


def module_of(value: Any) -> str:
    """Where a module, function or class is defined, or the class of any other value."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):  # `functools.wraps` gives a wrapper the `__module__` of what it wraps.
        return str(value.__globals__.get("__name__"))
    is_definition = isinstance(value, type | types.BuiltinFunctionType)
    return str(getattr(value if is_definition else type(value), "__module__", None) or "builtins")


def is_provided(value: Any) -> bool:
    """Whether it comes with torch, Triton or Python."""
    package = module_of(value).partition(".")[0]
    return package in _PACKAGES or package in sys.stdlib_module_names


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != _EMPTY_CELL}


def has_foreign_code(function: Any) -> bool:
    """Whether a callable is not torch's, or is a wrapper of torch's around one that is not."""
    pending, seen = [function], set()
    while pending:
        value = pending.pop()
        if id(value) not in seen and callable(value):
            seen.add(id(value))
            if not is_provided(value):
                return True
            pending += _wrapped_by(value)
    return False


def _wrapped_by(value: Any) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        yield from closure_of(value).values()
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        yield value.__self__ if isinstance(value.__self__, type) else type(value.__self__)
    elif not isinstance(value, type):  # As `functools.cache` and AOTAutograd's compilers hold theirs.
        fields = getattr(value, "__dict__", {})
        yield from (fields.get("__wrapped__"), fields.get("compiler_fn"))
