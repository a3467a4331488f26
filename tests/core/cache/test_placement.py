"""Folders as containers and schedulers leave them, and the caches of other compilers."""

import errno
import os
import pwd
import resource
import socket
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import psutil
import pytest
import torch

import compile_once
from compile_once.core.cache import placement
from compile_once.core.compilers import locations
from compile_once.core.errors import CompileOnceError
from compile_once.core.guards import jit_caches
from compile_once.core.patches import Patches
from compile_once.core.settings import Settings
from compile_once.core.utils.faults import Faults
from rig import kernels
from rig.namespaces import mount, mounted, needs_mounts, private_mounts, tmpfs
from rig.programs import ROOT
from rig.stack import TRITON

any_stack = pytest.mark.any_stack
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as another user, which takes root")

STRANGER = 54321
MOVABLE = [cache for cache in jit_caches.CACHES if not cache.holds_downloads]
NAMED = {cache.name: cache for cache in jit_caches.CACHES}


def at_home(rank, home=None, bases=None):
    """Every cache has its default place, and the folders that one may move to are the test's own."""
    names = [cache.variable for cache in jit_caches.CACHES]
    for name in (*names, "TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    os.environ["HOME"] = str(home := home or rank.folder / "home")
    placement.local_bases = lambda: [str(base) for base in bases or [rank.folder / "tmp"]]
    as_if_triton_were_imported_now()
    return home


def as_if_triton_were_imported_now():
    if knobs := sys.modules.get("triton.knobs"):
        knobs.cache.home_dir = os.path.expanduser("~/")


def with_every_compiler():
    """Those whose caches are in `TMPDIR` have them in the home folder too."""
    os.environ["TMPDIR"] = os.environ["HOME"]
    torch.version.cuda = torch.version.hip = "1.0"
    for name in {cache.needs for cache in jit_caches.CACHES} - {"torch", "cuda", "hip"}:
        sys.modules[name] = ModuleType(name)


def moved(**settings):
    with Patches() as patches:
        return jit_caches.install(Settings(**settings), patches, Faults(strict=True))


def without_passwd_entry():
    def unknown(uid):
        raise KeyError(f"getpwuid(): uid not found: {uid}")

    pwd.getpwuid = unknown
    for name in ("HOME", "USER", "LOGNAME", "LNAME", "USERNAME"):
        os.environ.pop(name, None)
    as_if_triton_were_imported_now()


def launch(**settings):
    with compile_once.activate(**settings):
        kernels.launch(0)
        return Path(os.environ["TRITON_CACHE_DIR"])


def test_a_user_with_no_home_and_no_passwd_entry_gets_working_caches(cluster):
    def scenario(rank):
        at_home(rank)
        without_passwd_entry()
        with compile_once.activate():
            kernels.launch(0)
            torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
            return [Path(os.environ[name]) for name in ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")]

    outcome = cluster.run(scenario)
    assert all(folder.is_relative_to(cluster.folder / "tmp") for folder in outcome[0])
    assert len(outcome.warnings) == 2 and all("does not have" in line for line in outcome.warnings)
    assert not list(cluster.folder.rglob("~"))


@needs_mounts
def test_a_job_runs_on_a_read_only_root_with_home_at_the_root_and_a_missing_tmpdir(cluster):
    def scenario(library):
        def run(rank):
            private_mounts()
            mount("--bind", rank.folder, rank.folder)
            os.chdir(rank.run)
            mount("-o", "remount,bind,ro", "/")
            at_home(rank, "/", bases=[rank.folder / "gone", rank.folder / "tmp"])
            if TRITON >= (3, 0):  # Older ones cannot run ptxas then.
                os.environ["TMPDIR"] = str(rank.folder / "gone")
            try:
                return launch(disable=not library)
            except OSError as error:
                return error.errno

        return run

    if os.path.ismount(tempfile.gettempdir()):
        pytest.skip("the temporary folder is not on the root file system")
    assert cluster.run(scenario(False))[0] == errno.EROFS
    outcome = cluster.run(scenario(True))
    assert outcome[0].is_relative_to(cluster.folder / "tmp") and len(outcome.compiles) == 1
    assert all("Read-only file system" in line for line in outcome.warnings) and outcome.warnings


@any_stack
def test_kernels_are_shared_if_the_disk_has_no_room_for_the_folder_of_stocks_cache(cluster):
    def fill(event, arguments):
        if event == "os.mkdir" and str(arguments[0]).endswith(".stock"):
            raise OSError(errno.ENOSPC, "No space left on device")

    def scenario(rank):
        sys.addaudithook(fill)
        with compile_once.activate(cache_dir=rank.folder / f"cache{rank.node}", strict=False):
            rank.init_group()
            kernels.launch(0)
            rank.meet("launched")

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert len(outcome.compiles) == 1 and not outcome.warnings


def test_no_writable_temporary_folder_is_a_reason_and_not_an_error(monkeypatch):
    def none_usable():
        raise FileNotFoundError(errno.ENOENT, "No usable temporary directory found")

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "gettempdir", none_usable)
    assert locations.inductor_cache_dir().parent == Path("/tmp")


@any_stack
@needs_mounts
def test_each_kind_of_bad_temporary_folder_is_passed_over_and_named(cluster):
    def scenario(rank):
        private_mounts()
        bases = {name: rank.folder / name for name in ("gone", "on nfs", "no exec", "no inodes", "shm", "taken")}
        tmpfs(bases["no exec"], "noexec")
        tmpfs(bases["no inodes"], "nr_inodes=3")
        tmpfs(bases["shm"], "size=64m")
        bases["on nfs"].mkdir()
        (planted := bases["taken"] / placement.private_name()).mkdir(parents=True)
        os.chown(planted, STRANGER, STRANGER)
        placement.SHM = str(bases["shm"])
        psutil.disk_partitions = mounted((bases["on nfs"], "nfs"))
        at_home(rank, bases=bases.values())
        with pytest.raises(CompileOnceError, match="set cache_dir") as refusal:
            placement.local_folder("triton")
        tmpfs(cramped := rank.folder / "cramped", "size=1m")
        tmpfs(roomy := rank.folder / "roomy", "size=1g")
        at_home(rank, bases=[*bases.values(), cramped, roomy])
        return str(refusal.value), placement.local_folder("triton"), os.listdir(bases["on nfs"])

    refusal, chosen, on_nfs = cluster.run(scenario)[0]
    reasons = "gone does not exist", "on nfs is on nfs", "noexec", "No space left", "only 64 MiB", "another user"
    assert all(reason in refusal for reason in reasons)
    assert chosen.is_relative_to(cluster.folder / "roomy") and not on_nfs


@any_stack
def test_a_cache_moves_to_the_schedulers_folder_first_and_to_shared_memory_last(monkeypatch):
    environment = {"TMPDIR": "", "SLURM_TMPDIR": "/scratch/job", "HOME": "/home/me"}
    monkeypatch.setattr(os, "environ", environment)
    assert placement.local_bases() == ["/scratch/job", "/tmp", "/var/tmp", "/home/me/.cache", "/dev/shm"]


@any_stack
@needs_mounts
def test_with_no_local_folder_each_host_gets_its_own_on_the_mount(cluster):
    def scenario(rank):
        private_mounts()
        tmpfs(rank.folder / "tmp", "noexec")
        psutil.disk_partitions = mounted((at_home(rank), "nfs"))
        socket.gethostname = lambda: f"node{rank.node}"
        return launch()

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert all(f"host-node{node}" in folder.parts for node, folder in enumerate(outcome))
    assert outcome.warnings and all("no local folder is usable" in line for line in outcome.warnings)


@any_stack
def test_a_limit_on_the_user_is_found_and_named(cluster):
    """A limit on file sizes stands in for a quota: both let a folder be made, and then cut a write short."""

    def scenario(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        return placement.create_and_probe(rank.cache, private=True)

    assert cluster.run(scenario)[0] == "cannot be written (File too large)"


@any_stack
@needs_root
def test_another_users_inductor_folder_is_left_although_it_can_be_written(cluster):
    cluster.folder.chmod(0o777)
    for name, owner, subfolder in [("torchinductor_x", STRANGER + 1, None), ("image", 0, "fxgraph"), ("team", 1, "a")]:
        (cluster.folder / name / (subfolder or "")).mkdir(mode=0o755, parents=True)
        (cluster.folder / name).chmod(0o777)
        os.chown(cluster.folder / name, owner, owner)

    def scenario(rank):
        rank.run.chmod(0o777)
        os.setuid(STRANGER)
        with pytest.raises(PermissionError):
            (rank.folder / "image" / "fxgraph" / "ab").mkdir()
        return [
            placement.create_and_probe(rank.folder / name, private=False)
            for name in ("torchinductor_x", "image", "team")
        ]

    planted, built_by_root, shared_on_purpose = cluster.run(scenario)[0]
    assert f"uid {STRANGER + 1}" in planted and "fxgraph/" in built_by_root and shared_on_purpose is None


@any_stack
@needs_mounts
@pytest.mark.parametrize("stale_mtab", [False, True])
def test_real_mounts_are_told_apart_through_spaces_binds_overlays_and_hiding(cluster, stale_mtab):
    """ramfs plays the network file system."""

    def scenario(rank):
        private_mounts()
        placement._NETWORK_TYPES = ("ramfs",)
        os.chdir(rank.folder)
        for point in ("my home\t\\", "hidden/below"):
            mount("-t", "ramfs", "ramfs", point)
        mount("--bind", "my home\t\\", "bound")
        tmpfs("hidden")
        for layer in ("hidden/upper", "hidden/work"):
            os.mkdir(layer)
        mount("-t", "overlay", "-o", "lowerdir=bound,upperdir=hidden/upper,workdir=hidden/work", "overlay", "root")
        if stale_mtab:
            tmpfs("/etc")
            Path("/etc/mtab").write_text("/dev/sda / ext4 rw 0 0\n")
        points = "my home\t\\", "bound", "my home", "hidden/below", "root"
        assert placement.create_and_probe(rank.folder / "root" / "cache", private=True) is None
        return [placement.network_type(rank.folder / point / "cache") for point in points]

    assert cluster.run(scenario)[0] == ["ramfs", "ramfs", None, None, None]


@any_stack
def test_a_containers_own_image_is_not_a_network_file_system(tmp_path, monkeypatch):
    for kind in ("fuse.squashfuse_ll", "fuse.fuse-overlayfs", "fuse.fuse2fs", "fuseblk"):
        monkeypatch.setattr(psutil, "disk_partitions", mounted((tmp_path, kind)))
        assert placement.network_type(tmp_path) is None


def test_the_extensions_folder_is_the_one_that_torch_uses(cluster):
    def scenario(rank):
        from torch.utils import cpp_extension

        at_home(rank)
        for variables in ({}, {"XDG_CACHE_HOME": str(rank.cache)}, {"TORCH_EXTENSIONS_DIR": str(rank.run)}):
            os.environ.update(variables)
            folder = Path(cpp_extension._get_build_directory("name", False))
            assert jit_caches.EXTENSIONS.folder in folder.parents[:2]

    cluster.run(scenario)


@any_stack
def test_usable_caches_stay_and_looking_at_them_leaves_no_trace(cluster):
    def scenario(rank):
        (home := at_home(rank)).mkdir()
        assert "CuPy" not in [cache.name for cache in jit_caches.installed()] or "cupy" in sys.modules
        with_every_compiler()
        before = dict(os.environ), home.stat().st_mtime_ns
        assert all(cache.folder.is_relative_to(home) for cache in jit_caches.installed())
        assert len(jit_caches.installed()) == len(jit_caches.CACHES) and not moved(move_jit_caches=True)
        assert (dict(os.environ), home.stat().st_mtime_ns) == before

    cluster.run(scenario)
    assert not list((cluster.folder / "home").iterdir()) and not list((cluster.folder / "tmp").iterdir())


@any_stack
def test_a_variable_that_is_not_one_absolute_path_is_left_alone(cluster):
    def scenario(rank):
        (home := at_home(rank)).mkdir()
        os.chdir(home)
        with_every_compiler()
        psutil.disk_partitions = mounted((home, "nfs4"))
        found = {}
        for value in (f"{home}/a:{home}/b", f"{home}/a,b", f"{home}/$USER", "~/a", "off", "", os.devnull, f"{home}/a"):
            os.environ.update({cache.variable: value for cache in MOVABLE})
            found[value] = len(moved(move_jit_caches=True))
        return list(found.values())

    assert cluster.run(scenario)[0] == [1] + [0] * 6 + [len(MOVABLE)]  # TileLang's variable is a list.


@any_stack
def test_caches_leave_a_network_mount_only_when_asked_and_downloads_never(cluster):
    def scenario(rank):
        (home := at_home(rank)).mkdir()
        with_every_compiler()
        psutil.disk_partitions = mounted((home, "nfs4"))
        tempfile.TemporaryFile = lambda dir, probe=tempfile.TemporaryFile, **options: (
            pytest.fail("wrote to the mount") if dir.is_relative_to(home) else probe(dir=dir, **options)
        )
        return moved(), moved(move_jit_caches=True)

    outcome = cluster.run(scenario)
    unasked, asked = outcome[0]
    assert not unasked and not outcome.warnings
    assert list(asked) == [cache.name for cache in MOVABLE]
    assert len({found.folder for found in asked.values()}) == len(MOVABLE)
    assert all(found.folder.is_dir() and torch.__version__ in str(found.folder) for found in asked.values())


@any_stack
def test_with_cache_dir_and_move_jit_caches_every_cache_is_under_one_root_and_downloads_stay(cluster):
    def scenario(rank):
        (home := at_home(rank)).mkdir()
        with_every_compiler()
        os.environ["TILELANG_CACHE_DIR"] = f"{home}/own:{home}/team"
        with compile_once.activate(cache_dir=rank.cache, move_jit_caches=True):
            folders = [cache.folder for cache in jit_caches.CACHES]
            folders += [Path(os.environ[name]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]
            assert all(folder.is_relative_to(rank.cache) for folder in folders)
            assert os.environ["TILELANG_CACHE_DIR"].endswith(f":{home}/own:{home}/team")
            assert os.environ["FLASHINFER_CUBIN_DIR"] == f"{home}/.cache/flashinfer/cubins"
        assert "FLASHINFER_CUBIN_DIR" not in os.environ and not any(home.iterdir())

    cluster.run(scenario)


@any_stack
@needs_mounts
@pytest.mark.parametrize("network", [False, True])
def test_only_the_caches_that_a_fault_of_the_home_folder_stops_are_moved(cluster, network):
    def scenario(rank):
        private_mounts()
        tmpfs(home := at_home(rank), "noexec,size=1m")
        with_every_compiler()
        if network:
            psutil.disk_partitions = mounted((home, "nfs"))
        on_noexec = list(moved())
        for name in ("DeepGEMM", "torch.utils.cpp_extension"):
            NAMED[name].folder.mkdir(parents=True)
            (NAMED[name].folder / "built into the image").touch()
        (home / "ballast").write_bytes(bytes(1 << 20))
        when_full = list(moved())
        mount("-o", "remount,ro", home)
        return on_noexec, when_full, list(moved())

    outcome = cluster.run(scenario)
    on_noexec, when_full, read_only = outcome[0]
    assert on_noexec == [cache.name for cache in MOVABLE if cache.holds_code]
    assert when_full == [cache.name for cache in MOVABLE]
    assert read_only == [cache.name for cache in MOVABLE if cache.name != "DeepGEMM"]
    assert all(why in line for why, line in zip(("noexec", "No space", "Read-only"), outcome.warnings, strict=True))


@any_stack
def test_a_moved_cache_is_announced_given_back_and_harmless_to_a_child_on_another_node(cluster):
    def parent(rank):
        psutil.disk_partitions = mounted((at_home(rank), "nfs"))
        with compile_once.activate(move_jit_caches=True):
            inherited = os.environ["TORCH_EXTENSIONS_DIR"]
        assert "TORCH_EXTENSIONS_DIR" not in os.environ
        return inherited

    first = cluster.run(parent)
    assert f"cpp_extension's cache is {first[0]}, as " in first.logs[0][0]

    def child(rank):
        rank.cache.mkdir(exist_ok=True)
        at_home(rank, bases=[rank.cache] if rank.index else None)
        os.environ["TORCH_EXTENSIONS_DIR"] = first[0]
        with compile_once.activate():
            return Path(os.environ["TORCH_EXTENSIONS_DIR"])

    second = cluster.run(child, ranks=2, nodes=2)
    assert second[0] == Path(first[0]) and not second.warnings
    assert second[1].is_relative_to(cluster.folder / "node1") and second[1].is_dir()


@any_stack
def test_the_manuals_table_of_other_caches_is_the_codes():
    def row(cache):
        traits = {"code": cache.holds_code, "written on a hit": cache.writes_on_hit, "downloads": cache.holds_downloads}
        notes = ", ".join(trait for trait, has in traits.items() if has) or "-"
        return f"| {cache.name} | `{cache.variable}` | `{cache.default}` | {notes} |\n"

    assert f"---|\n{''.join(map(row, jit_caches.CACHES))}\n" in (ROOT / "docs/reference/places.md").read_text()
