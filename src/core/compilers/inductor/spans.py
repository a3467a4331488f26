"""Tells the report when torch traces, lowers or compiles, including with compilers that the library does not share.

As our outermost wrappers of that work, these also give its frames room.
"""

import functools
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...recorder.stats import Stats
from ...recorder.timeline import Part
from ...utils.call_stack import call_with_room


def install(patches: Patches, stats: Stats) -> None:
    def within(part: Part, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with stats.span(part):
            return call_with_room(original, *args, **kwargs)

    patches.apply(patch_table.TRACING_SPAN, functools.partial(within, "tracing_s"))
    patches.apply(patch_table.LOWERING_SPAN, functools.partial(within, "lowering_s"))
    patches.apply(patch_table.COMPILING_SPAN, functools.partial(within, "compiling_s"))
