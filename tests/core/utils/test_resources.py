import os

import pytest

from compile_once.core.utils import resources

pytestmark = pytest.mark.any_stack
GIB = 1 << 30


@pytest.mark.parametrize(
    ("own", "files", "slots"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "250000 100000"}, 3),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 6 * GIB}, 2),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": f"inactive_file {5 * GIB}"}, 5),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 8 * GIB}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 7 * GIB, "memory/a/memory.usage_in_bytes": GIB}, 6),
    ],
)
def test_compiles_stay_within_the_control_groups_limits(tmp_path, monkeypatch, own, files, slots):
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 500 * GIB}))
    assert resources.compile_slots() == slots
