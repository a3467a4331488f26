"""What is needed from `torch.distributed`: where its store is, when that changes, and its groups' timeouts."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from ..patches import Patches
from .link import Seat

_C10D = "torch.distributed.distributed_c10d"
_GLOO_STRETCHES_SINCE = "2.11"  # torch compares its version as a version, not as text.


def guess_rank() -> int:
    """For use before there is a process group. Lightning's launcher sets only the last two."""
    numbers = [int(text) for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK") if (text := _digits(name))]
    return max(numbers, default=0)


def launcher_seat() -> Seat | None:
    """The store of torchrun's agent, which exists before `init_process_group` and outlives restarts."""
    port, rank, world_size = map(_digits, ("MASTER_PORT", "RANK", "WORLD_SIZE"))
    host = os.environ.get("MASTER_ADDR")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and host and port and rank and world_size:
        return Seat(host, int(port), int(rank), int(world_size))
    return None


def group_size() -> int:
    c10d = _initialised()
    return int(c10d.get_world_size()) if c10d else 1


def group_rank() -> int | None:
    c10d = _initialised()
    return int(c10d.get_rank()) if c10d else None


def group_seat() -> Seat | None:
    """The default group's store, if it is one that another client can connect to."""
    if not (c10d := _initialised()):
        return None
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return Seat(store.host, store.port, c10d.get_rank(), c10d.get_world_size()) if hasattr(store, "port") else None


def watch(patches: Patches, *, on_init: Callable[[], None], on_destroy: Callable[[], None]) -> None:
    """Call back once the default group exists, and just before it and its store are destroyed."""

    def update(original: Callable[[Any], None], group: Any) -> None:
        if group is None:
            on_destroy()
        original(group)
        if group is not None:
            on_init()

    import torch.distributed

    if torch.distributed.is_available():
        patches.around(sys.modules[_C10D], "_update_default_pg", update)


class Timeouts:
    """Stretches the timeouts of collectives while kernels compile.

    It holds no reference to a group, which would keep a destroyed one's store, and its port, in use.
    """

    def __init__(self) -> None:
        self._stretched: dict[str, float] = {}

    def shortest_s(self) -> float | None:
        """As the user set it."""
        return min((self._stretched.get(key, seconds) for key, _, seconds in _backends()), default=None)

    @contextlib.contextmanager
    def stretched(self, seconds: float) -> Iterator[float | None]:
        """Gives the shortest timeout that torch does not let us stretch, if there is one."""
        outer = set(self._stretched)
        try:
            yield self._stretch(seconds)
        finally:
            restore = {key: self._stretched.pop(key) for key in self._stretched.keys() - outer}
            for key, backend, _ in _backends():
                if key in restore:
                    backend._set_default_timeout(timedelta(seconds=restore[key]))

    def _stretch(self, seconds: float) -> float | None:
        fixed = []
        for key, backend, before in _backends():
            if before < seconds and _can_stretch(backend):
                backend._set_default_timeout(timedelta(seconds=seconds))
                self._stretched[key] = before
            elif before < seconds:
                fixed.append(before)
        return min(fixed, default=None)


def _can_stretch(backend: Any) -> bool:
    import torch

    # Older gloo accepts the call and reads the value back, but goes on using the old one.
    is_old_gloo = "Gloo" in type(backend).__name__ and torch.__version__ < _GLOO_STRETCHES_SINCE
    return hasattr(backend, "_set_default_timeout") and not is_old_gloo


def _backends() -> Iterator[tuple[str, Any, float]]:
    c10d = _initialised()
    for group in list(c10d._world.pg_map) if c10d else ():
        for device in group._device_types:
            try:
                backend = group._get_backend(device)
            except RuntimeError:  # A group of another package may list a device that it has no backend for.
                continue
            if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
                yield f"{id(group)}/{device}", backend, timeout.total_seconds()


def _initialised() -> Any:
    c10d = sys.modules.get(_C10D)
    return c10d if c10d and c10d.is_initialized() else None


def _digits(variable: str) -> str | None:
    text = os.environ.get(variable, "").strip()
    return text if text.isdecimal() else None
