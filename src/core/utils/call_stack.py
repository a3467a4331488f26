"""Keeps the speed of a compiler from depending on how many frames are below it, such as those of our wrappers.

From 3.11, CPython keeps a thread's frames in blocks of 16 KB, and frees a block as soon as it is empty. A loop at the
end of a block so maps and unmaps memory for each call that it makes, which can take 300 times as long as the call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_SLOTS = 1 << 16  # Of 8 bytes: about 2,000 frames. Pages that no frame reaches take no memory.


def call_with_room(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Call `function` with its frames in one block.

    This frame claims a stack of `_SLOTS`. CPython rounds its block up to a power of two, which leaves as much again.
    """
    return function(*args, **kwargs)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_SLOTS)
