"""Reads where the other threads of this process are."""

import gc
import sys
from types import FrameType

# These can deadlock if a collection starts inside `sys._current_frames` (CPython's gh-106883).
_MUST_NOT_COLLECT = (3, 11) <= sys.version_info < (3, 11, 9)


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by its id."""
    if not (_MUST_NOT_COLLECT and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()
