"""Tells the report when torch traces, lowers or compiles, including with compilers that the library does not share."""

import functools
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...recorder.stats import Stats
from ...recorder.timeline import Part


def install(patches: Patches, stats: Stats) -> None:
    def within(part: Part, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with stats.span(part):
            return original(*args, **kwargs)

    patches.apply(patch_table.TRACING_SPAN, functools.partial(within, "tracing_s"))
    patches.apply(patch_table.LOWERING_SPAN, functools.partial(within, "lowering_s"))
    patches.apply(patch_table.COMPILING_SPAN, functools.partial(within, "compiling_s"))
