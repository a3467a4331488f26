"""`compile-once shm`, in a `/dev/shm` of its own."""

import contextlib
import io
import json
import mmap
import os
import subprocess
from pathlib import Path

import pytest

from compile_once.cli.main import main
from compile_once.core.doctor import folders
from rig.namespaces import needs_mounts, private_mounts

pytestmark = [pytest.mark.any_stack, needs_mounts]


def shm(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["shm", *words]) == 0
    return json.loads(printed.getvalue()) if "--json" in words else printed.getvalue()


def test_clean_removes_only_what_is_proven_unused_and_a_dry_run_nothing(cluster):
    def scenario(rank):
        private_mounts()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
        assert shm("list") == "no streaming segments\n"
        dead, staying = (
            ["000000_barrier", "000000_locals"],
            ["000001_barrier", "000001_locals", "000002_locals", "other"],
        )
        for name in dead + staying:
            Path("/dev/shm", name).write_bytes(bytes(1024))
        os.chown("/dev/shm/000002_locals", 12345, 12345)
        with open("/dev/shm/000001_locals", "r+b") as file, mmap.mmap(file.fileno(), 0):
            assert [each["use"] for each in shm("list", "--json")["datasets"]] == ["unused", "in use", "unknown"]
            assert shm("list").splitlines()[1].split() == ["000000", "2", "2", "KiB", "unused"]
            small, stale = folders.check_shared_memory()
            assert "free of 64 MiB" in small.text and "--shm-size" in small.cure
            assert stale.text.startswith("2 segments") and "shm clean" in stale.cure

            assert shm("clean", "--dry-run").endswith("would remove 2 segments; 3 kept\n")
            assert sorted(os.listdir("/dev/shm")) == dead + staying
            assert shm("clean", "--json")["removed"] == [f"/dev/shm/{name}" for name in dead]
            assert sorted(os.listdir("/dev/shm")) == staying

    cluster.run(scenario)
