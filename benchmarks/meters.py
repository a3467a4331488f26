"""What one rank measures."""

import contextlib
import gc
import hashlib
import re
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist

_NOT_PROGRAM = re.compile(
    r"(?:^|\s)# .*|'\w\w', 'c\w{51}|(index=|cuda[:_]?|stream\(?|set_device\(|DeviceGuard\()\d+", re.MULTILINE
)


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class FirstStep:
    """From when all ranks are ready to the end of the first step, for a rank and all the processes that it starts."""

    def __init__(self) -> None:
        self.figures = {"wall_s": 0.0, "cpu_s": 0.0}
        self._began_at = 0.0

    def start(self) -> None:
        synchronize()
        dist.barrier()
        self.resume()

    def resume(self) -> None:
        self.figures["cpu_s"] -= _total(lambda process: sum(process.cpu_times()[:4]))
        self.figures["wall_s"] -= time.monotonic()

    def pause(self) -> None:
        self.figures["wall_s"] += time.monotonic()
        self.figures["cpu_s"] += _total(lambda process: sum(process.cpu_times()[:4]))

    def stop(self) -> None:
        synchronize()
        self.pause()
        self._began_at = time.monotonic() - self.figures["wall_s"]
        dist.barrier()  # Reading memory maps takes CPU time that a slower rank would miss.
        self.figures["processes"] = _total(lambda _: 1)
        self.figures["memory_gb"] = _total(lambda process: process.memory_full_info().pss) / 1e9

    def step_until_tuned(self, step: Callable[[], object]) -> None:
        """Go on until no tuner of any rank has a provisional config. Such a tuner's `cache` is no plain dict."""
        tuners, waiting = _tuners(), torch.ones(1)
        while waiting:
            step()
            synchronize()
            dist.all_reduce(waiting.fill_(any(type(tuner.cache) is not dict for tuner in tuners)))
        self.figures["tuned_s"] = time.monotonic() - self._began_at


def _tuners() -> list[Any]:
    from triton.runtime.autotuner import Autotuner

    return [found for found in gc.get_objects() if issubclass(type(found), Autotuner)]


def _total(measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total


def gpu_ms(step: Callable[[], object], steps: int = 20) -> float:
    """The time that the GPU spends in the kernels of one step: the median of three runs."""
    times = []
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                step()
            synchronize()
        times.append(sum(event.device_time_total for event in profile.key_averages()) / steps / 1000)
    return statistics.median(times)


def winners() -> dict[str, str]:
    """The choice of every tuner, read from Triton's and Inductor's own objects."""
    chosen = {f"{each.base_fn.__name__}{key}": str(config) for each in _tuners() for key, config in each.cache.items()}
    for graph in _graphs():
        modules = {module.key: module for module in sys.modules["torch._inductor.codecache"].PyCodeCache.modules}
        for found in vars(modules[graph.cache_key]).values():
            if type(found).__name__ == "CachingAutotuner":
                name = f"{found.fn.__name__}{found.size_hints}{zlib.crc32(found.fn.src.encode())}"
                chosen[name] = str([str(launcher.config) for launcher in found.launchers])
    return chosen


def program() -> str | None:
    """A digest of the code of the graphs that the rank runs, without comments, files' names and the device index."""
    texts = sorted(_NOT_PROGRAM.sub(r"\1", graph.source_code) for graph in _graphs())
    return hashlib.sha256("".join(texts).encode()).hexdigest() if texts else None


def _graphs() -> list[Any]:
    gc.collect()
    kind = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    return [found for found in gc.get_objects() if type(found) is kind and found.current_callable]
