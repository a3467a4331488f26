"""A stand-in for Triton's GPU driver, so that the examples run on any machine.

Kernels are really compiled, for a real target. Only loading and launching them does nothing.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton

TRITON = tuple(int(part) for part in triton.__version__.split(".")[:2])


class StandInDriver:
    def __init__(self, backend: str = "cuda", arch: int | str = 90) -> None:
        self.backend, self.arch = backend, arch

    @property
    def utils(self) -> Any:
        return SimpleNamespace(
            load_binary=self.load_binary,
            unload_module=lambda module: None,
            get_device_properties=self.get_device_properties,
        )

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(self.backend, self.arch, 32 if self.backend == "cuda" else 64)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 227 << 10, "multiprocessor_count": 132}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, ...]:
        handles_registers_spills = (1, 1, 32, 0)
        return (*handles_registers_spills, 1024) if TRITON >= (3, 4) else handles_registers_spills

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *args: None

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return self.time

    def time(self, launch: Callable[[], object], quantiles: Sequence[float], **_: Any) -> list[float]:
        launch()
        return [1.0] * len(quantiles)


def install(driver: StandInDriver | None = None) -> None:
    driver = driver or StandInDriver()
    triton.runtime.driver.set_active(driver)
    if TRITON < (3, 2):  # Its autotuner does not ask the driver for a timer.
        triton.runtime.autotuner.do_bench = driver.time
