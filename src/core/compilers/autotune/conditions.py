"""What a later job must have in common with this one to reuse a winner, beyond the tuner's own key.

Stock Triton keeps winners only for one process, so users write keys that leave out the problem size.
"""

import hashlib
import os
import sys
from collections.abc import Collection, Iterable
from typing import Any

from ...utils.tensors import tensors_in
from .load import SMALL

_SLOWING_VARIABLES = ("TRITON_DEBUG", "CUDA_LAUNCH_BLOCKING")


def size_class(count: int) -> int:
    """Equal only for counts that are within a factor of four."""
    return int(count).bit_length() // 2


def of_arguments(arguments: Collection[Any]) -> list[int]:
    """Size classes of the tensors and integers. An integer above every tensor's size is capped: it may be a seed."""
    sizes = [tensor.numel() for tensor in tensors_in(list(arguments))]
    largest = max(sizes, default=0)
    sizes += [min(max(value, SMALL), largest) for value in arguments if type(value) is int]
    return list(map(size_class, sizes))


def of_functions(functions: Iterable[Any]) -> list[str]:
    """A timer or hook that has been edited may measure something else."""
    codes = (getattr(getattr(function, "func", function), "__code__", None) for function in functions)
    return [hashlib.sha256(code.co_code + repr(code.co_names).encode()).hexdigest() for code in codes if code]


def of_environment() -> dict[str, str]:
    """The variables that change what Triton compiles, or how quickly it runs."""
    bindings = sys.modules.get("triton._C.libtriton")
    compiling: Any = getattr(bindings, "get_cache_invalidating_env_vars", dict)()
    return dict(compiling) | {name: os.environ[name] for name in _SLOWING_VARIABLES if name in os.environ}
