"""What is needed from `torch.distributed`: where its store is, when that changes, and its groups' timeouts."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from .. import patch_table
from ..patches import Patches
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.signals import suppress
from . import launcher
from .store import RankInfo

_GLOO_STRETCHES_SINCE = "2.9"  # torch compares its version as a version, not as text.


def group_size() -> int:
    c10d = _initialised()
    return int(c10d.get_world_size()) if c10d else 1


def group_rank() -> int | None:
    c10d = _initialised()
    return int(c10d.get_rank()) if c10d else None


def own_rank() -> int:
    """By the process group or, before there is one, by the launcher."""
    rank = group_rank()
    return launcher.guess_rank() if rank is None else rank


def has_peers() -> bool:
    """Whether there are other ranks, by the process group or by the launcher."""
    return max(group_size(), launcher.expected_world_size()) > 1


def layout() -> object:
    """This rank's place in the job: its number, and the name and members of each group that it is in."""
    if not (c10d := _initialised()):
        return None
    groups = [(name, list(c10d._world.pg_group_ranks.get(group, ()))) for group, name in c10d._world.pg_names.items()]
    return c10d.get_rank(), groups


def default_store_info() -> RankInfo | None:
    """The default group's store, if it is one that another client can connect to."""
    if not (c10d := _initialised()):
        return None
    store = _default_store(c10d)
    return RankInfo(store.host, store.port, c10d.get_rank(), c10d.get_world_size()) if hasattr(store, "port") else None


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
        patches.apply(patch_table.PROCESS_GROUP, update)


class _Timeout(NamedTuple):
    """One of torch's timeouts, which `read` returns in seconds. `write` is `None` where it would have no effect."""

    key: str
    read: Callable[[], float]
    write: Callable[[timedelta], object] | None
    backend: Any = None


class _Stretch(NamedTuple):
    """A timeout before and after it was stretched."""

    from_s: float
    to_s: float


class CollectiveTimeouts:
    """Raises ("stretches") the timeouts of collectives while kernels compile, and restores them afterwards.

    It holds no reference to a group, which would keep a destroyed one's store, and its port, in use.
    """

    def __init__(self) -> None:
        self._stretched: dict[str, _Stretch] = {}
        self._extended_at: dict[str, int] = {}
        self._unreadable: set[str] = set()
        self._stretch_to_s: float | None = None  # While a block is open.

    def shortest_s(self) -> float | None:
        """The shortest timeout as the user set it, before any stretching."""
        return min((self._user_timeout_s(timeout) for _, timeout in _of_backends() if timeout), default=None)

    @contextlib.contextmanager
    def stretched(self, seconds: float) -> Iterator[float | None]:
        """Yields the shortest timeout that torch does not let us stretch, if there is one."""
        outer, outer_s = set(self._stretched), self._stretch_to_s
        try:
            self._stretch_to_s = seconds
            fixed = [timeout.read() for timeout in self._readable() if not self._stretch(timeout, seconds)]
            yield min(fixed, default=None)
        finally:
            self._stretch_to_s = outer_s
            own = {key: self._stretched.pop(key) for key in self._stretched.keys() - outer}
            for timeout in self._readable() if own else ():
                # One that the program has set in the meantime is kept.
                if timeout.write and (stretch := own.get(timeout.key)) and timeout.read() == stretch.to_s:
                    timeout.write(timedelta(seconds=stretch.from_s))
                    self._extend_once(timeout, stretch.to_s - stretch.from_s)

    def watch_new_groups(self, patches: Patches, faults: Faults) -> None:
        """Also stretch the timeouts of a group that is made while a block is open."""

        def register(original: Callable[[str, Any], None], name: str, group: Any) -> None:
            original(name, group)
            with faults.guard("stretching a new group's timeout", "it stays as it is"):
                for _, timeout in _of_backends():
                    if timeout and self._stretch_to_s and timeout.key.startswith(f"{id(group)}/"):
                        self._stretch(timeout, self._stretch_to_s)

        patches.apply(patch_table.NEW_GROUP, register)

    def _extend_once(self, timeout: _Timeout, seconds: float) -> None:
        """NCCL's calls return at once, so a rank can leave a scope and queue more while a peer still compiles in it.

        From torch 2.5, NCCL can add to the timeout of all that is queued until the next collective has finished.
        """
        with suppress(AttributeError, RuntimeError):
            # Extensions add up, and a group that has been idle still has its last one.
            if (issued := timeout.backend._get_sequence_number_for_group()) != self._extended_at.get(timeout.key):
                timeout.backend._add_ephemeral_timeout(timedelta(seconds=seconds))
                self._extended_at[timeout.key] = issued

    def _user_timeout_s(self, timeout: _Timeout) -> float:
        now_s, stretch = timeout.read(), self._stretched.get(timeout.key)
        return stretch.from_s if stretch and now_s == stretch.to_s else now_s

    def _stretch(self, timeout: _Timeout, seconds: float) -> bool:
        """Whether it is long enough now. A backend that cannot change it raises, or ignores the call."""
        if (before_s := timeout.read()) >= seconds - 0.001:  # torch keeps whole milliseconds.
            return True
        if timeout.write:
            with suppress(RuntimeError):
                timeout.write(timedelta(seconds=seconds))
        if (after_s := timeout.read()) != before_s:
            self._stretched[timeout.key] = _Stretch(before_s, after_s)
        return after_s != before_s

    def _readable(self) -> Iterator[_Timeout]:
        for name, timeout in _of_backends():
            if timeout:
                yield timeout
            elif name not in self._unreadable:
                self._unreadable.add(name)
                log.warning(
                    "cannot read the timeout of the process group backend %r, so it is not stretched while kernels "
                    "compile. If a collective times out, raise init_process_group(timeout=...).",
                    name,
                )
        if c10d := _initialised():
            # NCCL connects in a group's first collective, where ranks wait for each other under the store's timeout.
            store = _default_store(c10d)
            yield _Timeout(f"{id(c10d.group.WORLD)}/store", lambda: store.timeout.total_seconds(), store.set_timeout)


def _of_backends() -> Iterator[tuple[str, _Timeout | None]]:
    """The name of each backend of each group, and its timeout if that can be read."""
    c10d = _initialised()
    for group, (name, _) in list(c10d._world.pg_map.items()) if c10d else ():
        if name == "fake":  # It waits for no one. A device mesh has one for each dimension that is not in use.
            continue
        backends = {}
        for device in group._device_types:
            # A group of another package may list a device that it has no backend for, or have no backend at all.
            with suppress(RuntimeError):
                backends[f"{id(group)}/{device}"] = group._get_backend(device)
        for key, backend in backends.items():
            yield str(name), _of_backend(key, backend)
        if not backends:
            yield str(name), None


def _of_backend(key: str, backend: Any) -> _Timeout | None:
    import torch

    inner = getattr(backend, "wrapped_pg", backend)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL checks each collective through a second group, whose timeout is out of reach.
    is_wrapped = inner is not backend
    # Older gloo accepts the call and reads the value back, but goes on using the old one.
    is_old_gloo = "Gloo" in type(inner).__name__ and torch.__version__ < _GLOO_STRETCHES_SINCE
    # Not `dist.set_timeout`: it sets all backends of a group alike, so their own values could not be restored.
    write = getattr(inner, "set_timeout", None) or getattr(inner, "_set_default_timeout", None)
    write = None if is_wrapped or is_old_gloo else write
    timeout = _Timeout(key, lambda: inner.options._timeout.total_seconds(), write, inner)
    try:
        timeout.read()
    except (AttributeError, RuntimeError):
        return None
    return timeout


def _default_store(c10d: Any) -> Any:
    """The default group's store, without its `PrefixStore` wrappers."""
    group = c10d.group.WORLD
    # `shrink_group` makes a group the default before it lists it.
    store = c10d._get_default_store() if group in c10d._world.pg_map else group.get_group_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _initialised() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if c10d and c10d.is_initialized() else None
