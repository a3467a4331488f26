"""What a launch must have in common with the one that was timed to use its winner, beyond the tuner's own key.

Within a job that is a like load. A later job must also have the same classes of size, hooks and variables: stock
Triton keeps winners only for one process, so users write keys that leave out the problem size.
"""

import hashlib
import math
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ...utils.signals import suppress
from ...utils.tensors import tensors_in

MAX_RATIO = 4
SMALL = 64  # A smaller integer is often a flag or a rank, and a smaller tensor costs nothing.
_MINOR_SHARE = 1024  # Nor does one that is this much smaller than the largest, such as a list of documents' lengths.
_SLOWING_VARIABLES = ("TRITON_DEBUG", "CUDA_LAUNCH_BLOCKING")


Load = Sequence[int]


def load_of(arguments: Collection[Any], programs: int | None = None) -> Load:
    """The size of each tensor and integer, and of the grid. An integer is capped, since it may be a seed."""
    sizes = [tensor.numel() for tensor in tensors_in(list(arguments))]
    largest = max([SMALL, *sizes])
    sizes = [max(size, SMALL, largest // _MINOR_SHARE) for size in sizes]
    sizes += [min(max(value, SMALL), largest) for value in arguments if type(value) is int]
    return [*sizes, programs or 1]


def are_alike(one: Load, other: Load) -> bool:
    return len(one) == len(other) and all(max(pair) <= MAX_RATIO * min(pair) for pair in zip(one, other, strict=True))


def programs_in(grid: Any, arguments: dict[str, Any]) -> int | None:
    """A kernel may be given a large buffer, and told to work on a part of it."""
    with suppress(Exception):  # The function may read a value that a heuristic has yet to supply.
        return int(math.prod(grid(arguments) if callable(grid) else grid))
    return None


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
