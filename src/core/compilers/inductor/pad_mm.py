"""Makes ranks agree on whether to pad a matrix product, which Inductor decides by timing it as it lowers a graph.

Ranks that decided differently would run different kernels, and could not share them.
"""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...utils.faults import user_code
from .. import device
from ..autotune import results
from ..autotune.results import AutotuneResult, Tuning
from ..context import sharing_context

_NO_TIMINGS = (math.inf, math.inf)  # Inductor gives only its choice: candidate 0 is unpadded, and 1 is padded.


class _ThreadState(threading.local):
    """The padding decision that this thread is in."""

    decide: Callable[[], bool] | None = None


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.PADDING_DECISION, _decide)
    patches.apply(patch_table.PADDING_LOOKUP, _look_up)


def _decide(original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    """Most products need no timing. Only one that does reaches the look-up, which is where its key is known."""
    _thread.decide, context = functools.partial(original, *args, **kwargs), sharing_context()
    try:
        # Triton's driver is first built here. If that or a timing were left to rank 0, it would set the pace for all.
        with device.working_on(args), context.peers.without_grace() if context else contextlib.nullcontext():
            return original(*args, **kwargs)
    finally:
        _thread.decide = None


def _look_up(original: Callable[[str], bool | None], key: str) -> bool | None:
    decide, _thread.decide = _thread.decide, None  # `decide` calls this hook again, and must reach `original`.
    if decide and (context := sharing_context()):
        with context.faults.guard("sharing Inductor's choice of padding", "this rank chooses for itself"):
            if not device.is_capturing():
                tuning = Tuning("a matrix product's padding", 2, ("padding", key, _options()))
                result = results.find(context, tuning) or results.agree(context, tuning, lambda _: _result(decide))
                return bool(result.winner)
    return original(key)


def _result(decide: Callable[[], bool]) -> AutotuneResult:
    with user_code():
        return AutotuneResult(int(decide()), _NO_TIMINGS)


def _options() -> tuple[Any, ...]:
    """The settings that bear on the choice, and are not in Inductor's key."""
    config = sys.modules["torch._inductor.config"]
    return getattr(config, "deterministic", False), config.post_grad_fusion_options.get("shape_padding_multiplier")
