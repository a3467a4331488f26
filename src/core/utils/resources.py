"""The CPUs and memory that this process may use, which in a container are fewer than the machine has."""

import hashlib
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from .files import read_if_possible
from .signals import suppress

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
BYTES_PER_COMPILE = 1 << 30


def compile_slots() -> int:
    """How many compiles may run at once, for all ranks together that share this process's CPUs."""
    return max(1, min(usable_cpus(), free_memory() // BYTES_PER_COMPILE))


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        sizes = _numbers(folder, "memory.max", "memory.current")
        sizes = sizes or _numbers(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")
        if sizes:
            free = min(free, sizes[0] - sizes[1] + _page_cache(folder))
    return max(free, 0)


def host_id() -> str:
    """Differs between machines, even where all containers have the same host name."""
    return f"{socket.gethostname()}/{_read(Path('/proc/sys/kernel/random/boot_id'))}"


def cpu_pool_id() -> str:
    """Equal for ranks that compete for the same CPUs."""
    return hashlib.sha256(f"{host_id()}/{sorted(os.sched_getaffinity(0))}".encode()).hexdigest()[:16]


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, any of which may set a limit. Covers v1 and v2."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / part for part in (own, *own.parents))


def _page_cache(folder: Path) -> int:
    """Memory that the kernel frees on demand. In a job that reads data it grows to fill the whole limit."""
    stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The integers in some files, or none if a file is missing or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for name in files for word in (folder / name).read_text().split()]
    return []


def _read(path: Path) -> str:
    return os.fsdecode(read_if_possible(path) or b"").strip()
