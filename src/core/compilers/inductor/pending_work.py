"""Finds out whether the rank's GPU has work pending, such as a receive, without waiting for that work.

Loading a kernel and timing one both wait for all of the GPU's work. A rank that held a claim then, and expected data
from a rank that waits for that claim, would deadlock with it.
"""

import functools
import sys
from collections.abc import Callable

from ...utils import gpus, threads
from ...utils.signals import suppress
from .. import device

IDLE_WAIT_S = 0.5

_probe: threads.Task | None = None


def is_gpu_idle() -> bool:
    """Waits briefly. Only a synchronisation sees NCCL's own streams, so one runs on a thread that may stay behind."""
    global _probe
    if device.is_capturing():
        return False
    if device.is_cuda():
        synchronize = functools.partial(gpus.synchronize, device.cuda_index())
    elif sys.modules["torch._inductor.config"].cpu_backend == "triton":
        synchronize = functools.partial(device.synchronize)
    else:
        return True
    if not _probe or _probe.has_ended:
        _probe = threads.run("synchronize", functools.partial(_run, synchronize))
    return _probe.wait(IDLE_WAIT_S)


def _run(synchronize: Callable[[], None]) -> None:
    with suppress(Exception):  # An earlier kernel's fault reaches the program at its own next call.
        synchronize()
