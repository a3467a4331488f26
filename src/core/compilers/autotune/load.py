"""How much work a launch has. A winner serves only the ranks whose load is like the one that was timed."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ...utils.signals import suppress
from ...utils.tensors import tensors_in

MAX_RATIO = 4
SMALL = 64  # A smaller integer is often a flag or a rank, and a smaller tensor costs nothing.
_MINOR_SHARE = 1024  # Nor does one that is this much smaller than the largest, such as a list of documents' lengths.

Load = Sequence[int]


def of(arguments: Collection[Any], programs: int | None = None) -> Load:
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
