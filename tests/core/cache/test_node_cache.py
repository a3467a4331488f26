"""Where caches are put, and what happens to damaged ones."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

import compile_once
from compile_once.core.cache import placement
from compile_once.core.cache.node_cache import NodeCache
from rig import kernels
from rig.damage import DAMAGE, damage
from rig.namespaces import mounted, needs_mounts, private_mounts


def launching(prepare=lambda rank: None, **settings):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(**settings) as job:
            kernels.launch(0)
            folders = [Path(os.environ[name]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]
        return folders, job.report().total, os.environ["TMPDIR"]

    return scenario


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "kind", ["nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "cifs", "smb3", "fuse", "fuse.gcsfuse"]
)
def test_network_file_systems_are_recognised_through_links(tmp_path, monkeypatch, kind):
    (tmp_path / "link").symlink_to(tmp_path / "net")
    mounts = (tmp_path / "net", "autofs"), (tmp_path / "net", kind), (tmp_path / "net/local", "xfs")
    monkeypatch.setattr(psutil, "disk_partitions", mounted(*mounts))
    assert placement.network_type(tmp_path / "link/not/yet/made") == kind
    assert placement.network_type(tmp_path / "net/local/cache") is None
    assert placement.network_type(tmp_path / "network") is None


def test_a_local_cache_stays_in_a_private_subfolder_and_ignores_its_stock_neighbours(cluster):
    cluster.run(launching(disable=True))
    outcome = cluster.run(launching())
    (tritons, inductors), _, _ = outcome[0]
    home = cluster.folder / "node0" / "triton" / f"compile-once-{os.getuid()}"
    assert tritons == home.parent and cluster.entries()[0].is_relative_to(home)
    assert home.stat().st_mode & 0o777 == 0o700
    assert inductors == cluster.folder / "node0" / "inductor"
    assert len(outcome.compiles) == 1


def test_live_caches_are_never_on_a_network_mount(cluster):
    """The mount table is stood in for."""

    def on_nfs(rank):
        psutil.disk_partitions = mounted((rank.cache, "nfs4"))

    outcome = cluster.run(launching(on_nfs))
    folders, _, temporary = outcome[0]
    assert all(folder.is_relative_to(cluster.folder / "tmp" / f"compile-once-{os.getuid()}") for folder in folders)
    assert temporary == str(cluster.folder / "tmp")
    on_the_mount = [path for path in (cluster.folder / "node0").rglob("*") if path.is_file()]
    assert [path.suffix for path in on_the_mount if not path.name.endswith("created")] == [".pack"]
    assert "is on a network file system (nfs4)" in outcome.logs[0][0] and not outcome.warnings


def test_cache_dir_overrides_both_folders(cluster):
    folders, _, _ = cluster.run(launching(cache_dir=cluster.folder / "my cache; $"))[0]
    assert all(folder.is_relative_to(cluster.folder / "my cache; $") for folder in folders)


@needs_mounts
@pytest.mark.parametrize(
    ("options", "reason"), [("ro", "Read-only"), ("noexec", "noexec"), ("size=4k", "No space left on device")]
)
def test_an_unusable_folder_is_left_and_the_reason_given(cluster, options, reason):
    def scenario(library):
        def run(rank):
            rank.gpu.real_launchers = True
            rank.cache.mkdir(exist_ok=True)
            private_mounts()
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", rank.cache], check=True)
            try:
                return launching(disable=not library)(rank)[1].compiled
            except (OSError, ImportError):
                return "failed"

        return run

    assert cluster.run(scenario(False))[0] == "failed"
    outcome = cluster.run(scenario(True))
    assert outcome[0] == 1
    assert len(outcome.warnings) == 2 and all(reason in line for line in outcome.warnings)


@pytest.mark.any_stack
def test_a_private_folder_that_someone_else_planted_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "local_bases", lambda: [str(tmp_path)])
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / placement.private_name()).symlink_to(tmp_path)
    found = placement.place(tmp_path / "shared", "triton", private=True)
    assert found.folder == tmp_path / placement.private_name() / "triton"
    assert "a link or belongs to another user" in found.reason


def test_a_job_outlives_a_disk_that_fills(cluster):
    def scenario(rank):
        from compile_once.core.cache import placement

        placement.local_bases = lambda: [os.environ["TMPDIR"]]
        with compile_once.activate():
            write = Path.write_bytes

            def full(path, data):
                if path.is_relative_to(rank.cache):
                    raise OSError(errno.ENOSPC, "No space left on device")
                return write(path, data)

            Path.write_bytes = full
            kernels.launch(0, 1)
        return rank.gpu.loaded

    outcome = cluster.run(scenario)
    (warning,) = outcome.warnings
    assert len(outcome[0]) == 2 and "No space left on device" in warning


def test_a_moved_cache_hits_from_its_new_place(cluster):
    cluster.run(launching(cache_dir=cluster.folder / "old"))
    shutil.move(cluster.folder / "old", cluster.folder / "new")
    assert not cluster.run(launching(cache_dir=cluster.folder / "new")).compiles


@pytest.mark.any_stack
@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", ["a.cubin", "a.json", "compile-once.manifest"])
def test_any_damage_to_any_file_is_found_and_repaired(tmp_path, file, how):
    cache, files = (
        NodeCache(tmp_path, tmp_path / ".staging"),
        {"a.cubin": b"some machine code", "a.json": b"{ metadata }"},
    )
    damage(cache.install("key", files).folder / file, how)
    assert cache.read_intact("key") is None
    cache.install("key", files)
    assert cache.install("key", {"a.cubin": b"an intact entry is never replaced"}).files == files
    assert not list((tmp_path / ".staging").iterdir())


def test_damaged_kernels_launchers_and_winners_are_rebuilt_and_counted(cluster):
    def scenario(library):
        def run(rank):
            rank.gpu.real_launchers = True
            with compile_once.activate(disable=not library) as job:
                kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            return job.report().total.damaged

        return run

    for library in (False, True):
        cluster.run(scenario(library))
    count = len(cluster.entries())
    for pattern in ("*.cubin", "*.so", "winner.json"):
        for path in (cluster.folder / "node0").rglob(pattern):
            damage(path, "emptied")
    assert cluster.run(scenario(True))[0] == count
    assert cluster.run(scenario(True))[0] == 0


def test_a_killed_jobs_leftovers_are_removed_and_a_live_ones_are_not(cluster):
    def killed(rank):
        compile_once.activate()
        os.kill(os.getpid(), 9)

    def two_jobs(rank):
        if rank.index:
            rank.wait_for("active")
        with compile_once.activate():
            rank.signal("active")
            rank.meet("both")
            runs = [path for path in rank.cache.glob("triton/*/v1/*/.runs/*") if path.is_dir()]
            rank.meet("counted")
        return len(runs)

    with pytest.raises(AssertionError, match="-9"):
        cluster.run(killed)
    assert cluster.run(two_jobs, ranks=2).values == [2, 2]
    assert not list(cluster.folder.glob("node0/triton/*/v1/*/.runs/*"))
