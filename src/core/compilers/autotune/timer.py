"""Times autotune candidates on the GPU in a way that a busy host cannot bias.

Triton's timer records an event, launches, and records another. If the host stalls in between, the GPU idles, and the
stall is counted as the kernel's time. Here the GPU first spins for a moment, and a sample counts only if all three
were queued before the GPU reached the first.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.testing

from .. import device

Bench = Callable[..., Any]

_FLUSH_BYTES = 256 << 20  # As in Triton's timer: more than any L2 cache holds.
_FIRST_SPIN_CYCLES = 300_000
_MAX_SPIN_CYCLES = 20_000_000
_BRIEF_SAMPLES = 3
_FULL_SAMPLES = 40
_FULL_BUDGET_MS = 100.0
_ROUNDS = 8


@dataclass(frozen=True)
class Timers:
    """A quick timer for all candidates and an accurate one for the best few."""

    brief: Bench
    full: Bench
    tolerates_load: bool


def timers_for(bench: Bench) -> Timers:
    if bench is triton.testing.do_bench and device.is_cuda() and hasattr(torch.cuda, "_sleep"):
        timer = GatedTimer()
        brief, full = (functools.partial(timer, limit=limit) for limit in (_BRIEF_SAMPLES, _FULL_SAMPLES))
        return Timers(brief, full, tolerates_load=True)
    return Timers(functools.partial(bench, warmup=1, rep=4), bench, tolerates_load=False)


class GatedTimer:
    """A replacement for `do_bench` that discards the samples in which the GPU waited for the host."""

    def __init__(self) -> None:
        self._flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def __call__(self, launch: Callable[[], object], quantiles: Sequence[float], limit: int) -> list[float]:
        launch()
        spin, wanted = _FIRST_SPIN_CYCLES, _BRIEF_SAMPLES
        clean: list[float] = []
        stalled: list[float] = []
        for _ in range(_ROUNDS):
            samples = [self._sample(launch, spin) for _ in range(wanted - len(clean))]
            samples[-1][1].synchronize()
            for start, end, was_queued in samples:
                (clean if was_queued else stalled).append(start.elapsed_time(end))
            if sum(was_queued for *_, was_queued in samples) < 0.7 * len(samples):
                spin = min(3 * spin, _MAX_SPIN_CYCLES)
            if clean:
                wanted = max(_BRIEF_SAMPLES, min(limit, int(_FULL_BUDGET_MS / max(min(clean), 1e-3))))
            if len(clean) >= wanted:
                break
        # A launch that synchronises never gives a clean sample. Stalls only add time, so the least is used.
        times = sorted(clean) or [min(stalled)]
        return [times[round(quantile * (len(times) - 1))] for quantile in quantiles]

    def _sample(self, launch: Callable[[], object], spin: int) -> tuple[Any, Any, bool]:
        cuda: Any = torch.cuda
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        cuda._sleep(spin)
        self._flush.zero_()
        start.record()
        launch()
        end.record()
        return start, end, not start.query()
