"""The lock of `torch.utils.cpp_extension.load`. Builds are real; a compiler wrapper holds one up and counts them."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import compile_once
from compile_once.core.guards import build_lock, extensions
from rig.namespaces import mount, mounted, needs_mounts, private_mounts, tmpfs
from rig.ranks import wait_until
from rig.stack import TORCH

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
pytestmark = pytest.mark.skipif(not shutil.which("ninja", path=PATH), reason="needs ninja")
needs_baton = pytest.mark.skipif(TORCH >= (2, 14), reason="this torch's lock ends with its process")

COMPILER = """#!/bin/sh
case " $* " in *" -c "*)
    echo "$PWD" >> "$HOME/builds"
    if [ -n "$HOLD" ]; then
        echo $$ > "$HOME/compiler" && touch "$HOLD/signal-building"
        while [ -d "$HOLD" ] && [ ! -e "$HOLD/signal-go" ]; do sleep 0.05; done
    fi
esac
exec g++ "$@"
"""


@pytest.fixture
def run(cluster):
    (compiler := cluster.folder / "c++").write_text(COMPILER)
    compiler.chmod(0o755)
    (cluster.folder / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    env = {"HOME": str(cluster.folder), "TORCH_EXTENSIONS_DIR": str(cluster.folder / "extensions"), "PATH": PATH}
    env |= {"CXX": str(compiler), "TORCH_DONT_CHECK_COMPILER_ABI": "1"}
    return lambda scenario, **options: cluster.run(scenario, env=env, **options)


def load(rank, hold=False):
    """Gives the folder that the extension was loaded from."""
    from torch.utils import cpp_extension

    os.environ["HOLD"] = str(rank.run) if hold else ""
    cpp_extension.load("answer", [str(rank.folder / "answer.cpp")], is_python_module=False)
    (library,) = {each.path for each in psutil.Process().memory_maps() if "/answer" in each.path}
    assert ctypes.CDLL(library).answer() == 42
    return Path(library).parent


def usual(place):
    return place.folder / "extensions" / "answer"


def builds(cluster):
    return [Path(line) for line in (cluster.folder / "builds").read_text().splitlines()]


def on_nfs(rank):
    psutil.disk_partitions = mounted((rank.folder / "extensions", "nfs"))


def build_and_hold(rank, library):
    (rank.run / "builder").write_text(str(os.getpid()))
    with compile_once.activate(disable=not library):
        return load(rank, hold=True)


def kill_builder(rank, tools=True):
    rank.wait_for("building")
    builder = psutil.Process(int((rank.run / "builder").read_text()))
    for process in [builder, *(builder.children(recursive=True) if tools else ())]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):  # Its parent can reap it at any moment.
        wait_until(lambda: builder.status() == psutil.STATUS_ZOMBIE)


def after_polls(count, action):
    """Call `action` once a waiter has looked at the lock that often."""
    extensions.POLL_S, look, looks = 0.01, build_lock.BuildLock.builder_state, []

    def counting(*args, **kwargs):
        looks.append(look(*args, **kwargs))
        if len(looks) == count:
            action()
        return looks[-1]

    build_lock.BuildLock.builder_state = counting
    return looks


@needs_baton
def test_a_killed_builders_lock_blocks_stock_and_not_us(cluster, run):
    class StillWaiting(Exception):
        pass

    def stock(rank):
        from torch.utils import file_baton

        if rank.index == 0:
            return build_and_hold(rank, library=False)
        kill_builder(rank)
        naps = iter(range(1000))

        def sleep(seconds):
            if next(naps, None) is None:
                raise StillWaiting

        file_baton.time = SimpleNamespace(time=time.time, sleep=sleep)
        with pytest.raises(StillWaiting):
            load(rank)
        wait_until(extensions.stale_locks)
        return extensions.stale_locks()

    def ours(rank):
        from torch.utils.cpp_extension import load as _  # noqa: F401  (Scripts import it before they activate.)

        with compile_once.activate():
            rank.meet("ready")
            return load(rank)

    stale = run(stock, ranks=2, may_die=[0])[1]
    assert stale == [usual(cluster) / "lock"]
    outcome = run(ours, ranks=2)
    assert outcome.values == [usual(cluster)] * 2 and builds(cluster) == [usual(cluster)] * 2
    (warning,) = outcome.warnings
    assert "left by a build that was killed" in warning and not stale[0].exists()


@needs_baton
@pytest.mark.parametrize(("library", "network"), [(False, False), (False, True), (True, True)])
def test_a_live_builder_is_waited_for(cluster, run, library, network):
    def scenario(rank):
        if network:
            on_nfs(rank)
        if rank.index == 0:
            return build_and_hold(rank, library)
        rank.wait_for("building")
        assert not extensions.stale_locks()
        looks = after_polls(10, lambda: rank.signal("go"))
        with compile_once.activate():
            return load(rank), looks[0].name

    outcome = run(scenario, ranks=2)
    assert outcome.values == [usual(cluster), (usual(cluster), "UNKNOWN" if network and not library else "ALIVE")]
    assert builds(cluster) == [usual(cluster)] and not outcome.warnings


@needs_baton
def test_a_builder_of_ours_that_dies_on_nfs_is_replaced_once_its_compiler_has_ended(cluster, run):
    def scenario(rank):
        on_nfs(rank)
        if rank.index == 0:
            return build_and_hold(rank, library=True)
        kill_builder(rank, tools=False)
        looks = after_polls(10, lambda: rank.signal("go"))
        with compile_once.activate():
            return load(rank), {look.name for look in looks[:10]}

    outcome = run(scenario, ranks=2, may_die=[0])
    assert outcome[1] == (usual(cluster), {"ALIVE"})
    assert not (usual(cluster) / "lock").exists()


@needs_baton
def test_a_frozen_builder_keeps_its_lock_and_blocks_no_one(cluster, run):
    def scenario(rank):
        if rank.index == 0:
            return build_and_hold(rank, library=True)
        rank.wait_for("building")
        builder = int((rank.run / "builder").read_text())
        os.kill(builder, signal.SIGSTOP)
        extensions.QUIET_S = 0.1
        with compile_once.activate():
            folder = load(rank)
        assert (usual(rank) / "lock").exists()
        os.kill(builder, signal.SIGCONT)
        rank.signal("go")
        return folder

    outcome = run(scenario, ranks=2)
    assert outcome[0] == usual(cluster) and outcome[1].is_relative_to(cluster.folder / "tmp")


@needs_baton
def test_a_build_directory_that_the_program_names_gets_the_library_however_slow_its_builder(cluster, run):
    (folder := cluster.folder / "build").mkdir()
    (folder / "lock").touch()
    os.utime(folder / "lock", (1, 1))

    def scenario(rank):
        from torch.utils import cpp_extension

        psutil.disk_partitions = mounted((folder, "nfs"))
        os.environ["COMPILE_ONCE_STRICT"] = "0"
        after_polls(2, lambda: (folder / "lock").unlink(missing_ok=True))
        with compile_once.activate():
            cpp_extension.load(
                "answer", [str(rank.folder / "answer.cpp")], build_directory=str(folder), is_python_module=False
            )
        return ctypes.CDLL(str(folder / "answer.so")).answer()

    outcome = run(scenario)
    assert outcome[0] == 42 and len(outcome.warnings) == 1 and "delete that lock" in outcome.log


@needs_baton
def test_an_old_lock_from_another_node_is_left_and_a_node_builds_once_elsewhere(cluster, run):
    usual(cluster).mkdir(parents=True)
    (lock := usual(cluster) / "lock").touch()
    os.utime(lock, (1, 1))

    def scenario(rank):
        on_nfs(rank)
        assert extensions.stale_locks() == [lock]
        with compile_once.activate():
            return load(rank), load(rank)

    outcome = run(scenario, ranks=2)
    (elsewhere,) = builds(cluster)
    assert outcome.values == [(elsewhere, elsewhere)] * 2 and elsewhere.is_relative_to(cluster.folder / "tmp")
    assert lock.stat().st_mtime == 1
    assert len(outcome.warnings) == 2 and all(str(lock) in line for line in outcome.warnings)


@pytest.mark.any_stack
@needs_mounts
def test_a_stock_lock_is_judged_in_a_container_and_never_on_a_host_that_serves_nfs(cluster):
    def scenario(rank):
        from torch.utils.file_baton import FileBaton

        private_mounts()
        tmpfs("layers")
        for layer in ("lower", "upper", "work"):
            os.mkdir(f"layers/{layer}")
        mount("-t", "overlay", "-o", "lowerdir=layers/lower,upperdir=layers/upper,workdir=layers/work", "image", "root")
        lock, baton = build_lock.BuildLock(rank.run / "root"), FileBaton("root/lock")
        assert baton.try_acquire()
        states = [lock.builder_state()]
        os.close(baton.fd)
        states.append(lock.builder_state())
        tmpfs("/proc/fs")
        os.mkdir("/proc/fs/nfsd")
        Path("/proc/fs/nfsd/threads").write_text("8\n")
        return [state.name for state in (*states, lock.builder_state())]

    assert cluster.run(scenario)[0] == ["ALIVE", "DEAD", "UNKNOWN"]


@pytest.mark.any_stack
def test_a_builder_of_ours_shows_life_to_other_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(build_lock, "TOUCH_S", 0.01)
    lock = build_lock.BuildLock(tmp_path)
    assert lock.create()
    os.utime(lock.path, (1, 1))
    wait_until(lambda: lock.path.stat().st_mtime > 1)
    lock.release()
    assert not list(tmp_path.iterdir())


@needs_baton
def test_torchs_own_errors_arrive_unchanged_and_leave_no_lock(cluster, run):
    (cluster.folder / "answer.cpp").write_text("not C++")

    def scenario(rank):
        from torch.utils import cpp_extension

        originals = cpp_extension.FileBaton, cpp_extension._jit_compile
        with compile_once.activate():
            with pytest.raises(RuntimeError, match="Error building extension 'answer'"):
                load(rank)
            with pytest.raises(FileNotFoundError, match="missing/lock"):
                cpp_extension.load("other", [str(rank.folder / "answer.cpp")], build_directory="missing")
        return originals == (cpp_extension.FileBaton, cpp_extension._jit_compile)

    assert run(scenario)[0] and not (usual(cluster) / "lock").exists()


def when_waiting(rank):
    """Let the builder go on once this rank has found its lock."""
    if TORCH < (2, 14):
        after_polls(1, lambda: rank.signal(f"waiting-{rank.index}"))
    else:
        rank.signal(f"waiting-{rank.index}")


def behind_a_builder(action, library=True):
    """Rank 0 builds, and is held up until the others wait for it. Each rank gives what `action(rank)` does."""

    def scenario(rank):
        def drop_buffer():
            for index in range(1, rank.world):
                rank.wait_for(f"waiting-{index}")
            rank.signal("go")

        if rank.index:
            rank.wait_for("building")
            when_waiting(rank)
        else:
            threading.Thread(target=drop_buffer).start()
        with compile_once.activate(disable=not (library or rank.index)):
            return action(rank)

    return scenario


@pytest.mark.parametrize(("library", "built_before"), [(True, False), (True, True), (False, True)])
def test_a_failed_build_reaches_its_waiters_and_none_loads_the_old_library(cluster, run, library, built_before):
    def fail(rank):
        with pytest.raises(RuntimeError, match=r"(?s)Error building extension 'answer'.*a slip of the pen"):
            load(rank, hold=rank.index == 0)
        return [each.path for each in psutil.Process().memory_maps() if "/answer" in each.path]

    if built_before:
        run(load)
        (cluster.folder / "builds").unlink()
    (cluster.folder / "answer.cpp").write_text("#error a slip of the pen")
    assert run(behind_a_builder(fail, library), ranks=3).values == [[]] * 3
    if library and TORCH < (2, 14):
        assert builds(cluster) == [usual(cluster)]


@needs_baton
def test_a_second_try_after_a_failed_build_does_not_load_the_old_library(cluster, run):
    def scenario(rank):
        with compile_once.activate():
            for _ in range(2):
                with pytest.raises(RuntimeError, match="Error building extension 'answer'"):
                    load(rank)

    run(load)
    (cluster.folder / "answer.cpp").write_text("not C++")
    run(scenario)
    assert len(builds(cluster)) == 3


@needs_baton
@pytest.mark.parametrize("how", ["has no ninja", "builds other sources"])
def test_a_waiter_builds_if_the_builder_did_not_build_what_it_needs(cluster, run, how):
    (cluster.folder / "other.cpp").write_text('extern "C" int answer() { return 7; }')

    def action(rank):
        from torch.utils import cpp_extension

        def no_ninja():
            rank.signal("building")
            rank.wait_for("go")
            raise RuntimeError("Ninja is required")

        if rank.index:
            return load(rank)
        os.environ["HOLD"] = str(rank.run)
        if how == "has no ninja":
            cpp_extension.verify_ninja_availability = no_ninja
        source = rank.folder / ("answer.cpp" if how == "has no ninja" else "other.cpp")
        with contextlib.suppress(RuntimeError, OSError):
            cpp_extension.load("answer", [str(source)], is_python_module=False)

    assert run(behind_a_builder(action), ranks=2)[1] == usual(cluster)


@needs_baton
def test_waiters_load_a_build_that_succeeded_without_running_ninja(cluster, run):
    def action(rank):
        from torch.utils import cpp_extension

        if rank.index:
            cpp_extension._run_ninja_build = None
        try:
            raise ImportError("it is not installed, so it is built")
        except ImportError:
            return load(rank, hold=rank.index == 0)

    assert run(behind_a_builder(action), ranks=2).values == [usual(cluster)] * 2
