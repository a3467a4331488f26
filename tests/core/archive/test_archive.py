"""Jobs on new nodes start warm from the archive."""

import math
import os
import re
import shutil
import signal
import sys
import threading
import time

import psutil
import pytest

import compile_once
from compile_once.cli.main import main
from compile_once.core.archive import eviction
from compile_once.core.archive.storage import open_storage
from rig import kernels, programs, servers
from rig.namespaces import mounted
from rig.ranks import wait_until
from rig.stack import needs_triton_3

any_stack = pytest.mark.any_stack


def on_new_nodes(cluster, scenario, ranks=1, nodes=1, **options):
    for folder in [*cluster.folder.glob("node*"), cluster.folder / "tmp"]:
        shutil.rmtree(folder, ignore_errors=True)
    return cluster.run(scenario, ranks, nodes, **options)


def launching(*tags, tuned=False, **settings):
    """With several ranks, the last also has a kernel of its own, as a pipeline stage has."""

    def scenario(rank):
        threads = threading.active_count()
        rank.gpu.real_launchers = tuned
        with compile_once.activate(**{"archive": rank.folder / "archive", "leader_grace_s": 0.2} | settings) as job:
            if rank.world > 1:
                rank.init_group()
            with job.barrier("step"):
                kernels.launch(*tags, *[99] * (0 < rank.index == rank.world - 1))
                winner = tuned and kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128, 256))))
        return job.report().total, winner, len(rank.gpu.timed), threading.active_count() - threads

    return scenario


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_second_job_on_new_nodes_compiles_links_and_tunes_nothing(cluster):
    first = cluster.run(launching(0, 1, tuned=True), ranks=4, nodes=2)
    first.assert_compiled_once(6)
    written = files_in(cluster.folder / "archive")
    assert first.links and 1 <= len(written) <= 3

    second = on_new_nodes(cluster, launching(0, 1, tuned=True), ranks=4, nodes=2)
    assert not second.compiles and not second.links and not first.warnings + second.warnings
    assert {(winner, timed, threads) for _, winner, timed, threads in second} == {(first[0][1], 0, 0)}
    assert second[0][0].restored == 4  # Each is read once for the job, and the losing candidates not at all.
    assert second[0][0].saved_s > 0
    assert files_in(cluster.folder / "archive") == written


@any_stack
def test_the_archive_defaults_to_where_the_cache_was_and_can_be_turned_off(cluster):
    """The mount table is stood in for."""

    def scenario(**settings):
        def run(rank):
            os.environ["TRITON_CACHE_DIR"] = str(rank.folder / "home/.triton/cache")
            psutil.disk_partitions = mounted((rank.folder / "home", "nfs"))
            return launching(0, **settings)(rank)

        return run

    cluster.run(scenario(archive="off"))
    assert {path.name for path in (cluster.folder / "home").rglob("*") if path.is_file()} == {"created"}
    # The node is warm by now. What a job uses is archived, whoever built it.
    outcome = cluster.run(scenario(archive=None))
    private = cluster.folder / f"home/.triton/cache/compile-once-{os.getuid()}"
    assert f"the archive is {private / 'archive'}" in outcome.log and private.stat().st_mode & 0o777 == 0o700
    assert not on_new_nodes(cluster, scenario(archive=None)).compiles


@any_stack
def test_a_copied_archive_hits_and_read_only_leaves_it_untouched(cluster):
    cluster.run(launching(0))
    shutil.move(cluster.folder / "archive", copy := cluster.folder / "a copy; *")
    state = lambda: [(path, path.stat().st_mtime_ns) for path in copy.rglob("*")]
    before = state()
    assert len(on_new_nodes(cluster, launching(0, 1, archive=copy, archive_read_only=True)).compiles) == 1
    assert state() == before


@any_stack
def test_a_read_only_archive_that_does_not_exist_is_named(cluster):
    (warning,) = cluster.run(launching(0, archive_read_only=True)).warnings
    assert f"{cluster.folder / 'archive'} failed" in warning and "there is no such folder" in warning
    (cluster.folder / "archive").mkdir()
    assert not cluster.run(launching(1, archive_read_only=True)).warnings


@any_stack
@servers.needs_s3
def test_a_bucket_or_a_folder_in_one_that_does_not_exist_is_named(cluster):
    def scenario(rank):
        for tag, url in enumerate(urls := ("s3://kernals/team", "s3://kernals", "s3://kernels/taem", "s3://kernels")):
            launching(tag, archive=url, archive_read_only=True)(rank)
        return [main(["cache", "verify", "--archive", url]) for url in urls]

    with servers.s3(cluster.folder / "server") as (_, variables):
        outcome = cluster.run(scenario, env=variables)
    assert [re.search(r"no such (\w+)", line)[1] for line in outcome.warnings] == ["bucket", "bucket", "folder"]
    assert outcome[0] == [2, 2, 0, 0] and "the archive s3://kernels/taem does not exist" in outcome.output


@any_stack
def test_many_kernels_and_barriers_add_a_few_files_and_a_killed_job_keeps_them(cluster):
    def scenario(library):
        def run(rank):
            with compile_once.activate(archive=rank.folder / "archive", disable=not library) as job:
                for tag in range(12):
                    with job.barrier("step"):
                        kernels.launch(tag)
                if library:
                    task = job._activation._background._writer._task
                    wait_until(lambda: time.monotonic() < task.due_at < math.inf)
                    os.kill(os.getpid(), signal.SIGKILL)

        return run

    cluster.run(scenario(False))
    assert len(files_in(cluster.folder / "node0")) > 60
    with pytest.raises(AssertionError, match="-9"):
        on_new_nodes(cluster, scenario(True))
    assert 1 <= len(files_in(cluster.folder / "archive")) <= 3
    assert not on_new_nodes(cluster, launching(*range(12))).compiles


@any_stack
@pytest.mark.parametrize(("how", "lost"), [("half-written", 2), ("one bit flipped", 1)])
def test_a_damaged_pack_is_skipped_and_made_good(cluster, how, lost):
    cluster.run(launching(0, 1))
    (pack,) = files_in(cluster.folder / "archive")
    data = pack.read_bytes()
    pack.write_bytes(data[: len(data) // 2] if lost == 2 else data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])
    outcome = on_new_nodes(cluster, launching(0, 1))
    (warning,) = outcome.warnings
    assert len(outcome.compiles) == lost and outcome[0][0].damaged == 1 and pack.name in warning
    assert not on_new_nodes(cluster, launching(0, 1)).compiles


@any_stack
@pytest.mark.parametrize("how", ["writable", "owned"])
def test_a_pack_that_another_user_could_have_written_takes_an_opt_in(cluster, how):
    if how == "owned" and os.geteuid():
        pytest.skip("giving a file away takes root")
    cluster.run(lambda rank: (os.umask(0), launching(0)(rank)))
    (pack,) = files_in(cluster.folder / "archive")
    assert not pack.stat().st_mode & 0o022
    pack.chmod(0o664) if how == "writable" else os.chown(pack, 4242, 4242)
    refused = on_new_nodes(cluster, launching(0, archive_read_only=True))
    assert refused.compiles and "archive_trust_others=True" in refused.warnings[0]
    assert not on_new_nodes(cluster, launching(0, archive_trust_others=True)).compiles


@any_stack
def test_a_job_prunes_the_least_recently_used_packs_but_none_in_use(cluster):
    packs = []
    for tag in range(3):
        cluster.run(launching(tag))
        packs += set(files_in(cluster.folder / "archive")) - set(packs)
        os.utime(packs[-1], (tag, tag))
    # There is room for three, and the oldest is used again.
    on_new_nodes(cluster, launching(0, 3, archive_limit_gb=3.5 * packs[0].stat().st_size / 1e9))
    assert [pack.exists() for pack in packs] == [True, False, True]
    eviction.prune(open_storage(str(cluster.folder / "archive")), 0)
    assert not on_new_nodes(cluster, launching(0, 3)).compiles and not packs[2].exists()


@any_stack
def test_an_archive_that_hangs_is_waited_for_once_in_the_job_and_does_not_hold_the_exit(cluster):
    """Every call on the archive blocks for ever, as on a hard mount whose server has gone."""

    def scenario(rank):
        from compile_once.core.archive import storage

        calls = []
        storage._FileStorage.list = lambda _, folder: (calls.append(folder), threading.Event().wait())
        with compile_once.activate(archive=rank.folder / "archive", archive_timeout_s=1, leader_grace_s=0) as job:
            rank.init_group()
            if rank.index:
                rank.wait_for("given up")
            with job.barrier("step"):
                kernels.launch(rank.index, 2)
                rank.signal("given up")
        return calls

    outcome = cluster.run(scenario, ranks=2, nodes=2, env={"LOCAL_RANK": "1"})
    outcome.assert_compiled_once(3)
    assert not outcome[1]
    reading, writing = outcome.warnings
    assert "used up archive_timeout_s=1" in reading and "did not take this rank's latest work" in writing


@any_stack
@pytest.mark.parametrize("error", ["ESTALE", "ENOENT", "EBUSY"])
def test_errors_of_a_network_mount_fail_no_job(cluster, error):
    """Every third call on a path under the mount fails. `make test-nfs` has the real thing."""

    def scenario(library):
        def run(rank):
            import errno
            import itertools

            turns, home = itertools.count(rank.index), str(rank.folder / "home")

            def inject(event, arguments):
                is_a_call = event in ("open", "os.rename", "os.scandir", "os.remove")
                if is_a_call and str(arguments[0]).startswith(home) and next(turns) % 3 == 2:
                    raise OSError(getattr(errno, error), os.strerror(getattr(errno, error)))

            os.environ["TRITON_CACHE_DIR"] = f"{home}/triton"
            psutil.disk_partitions = mounted((home, "nfs"))
            sys.addaudithook(inject)
            try:
                launching(0, 1, archive=None, disable=not library)(rank)
            except OSError:
                return "failed"
            return len(rank.gpu.loaded)

        return run

    assert cluster.run(scenario(False))[0] == "failed"
    for _ in range(2):
        assert on_new_nodes(cluster, scenario(True), ranks=2, nodes=2).values == [2, 3]


@any_stack
@servers.needs_s3
def test_new_nodes_start_warm_from_s3(cluster):
    on_s3 = {"archive": "s3://kernels/team a", "tuned": True}
    with servers.s3(cluster.folder / "server") as (server, variables):
        first = cluster.run(launching(0, **on_s3), ranks=2, nodes=2, env=variables)
        objects = lambda: sorted(path.parent.name for path in cluster.folder.glob("server/data/kernels/**/xl.meta"))
        written = objects()
        second = on_new_nodes(cluster, launching(0, **on_s3), ranks=2, nodes=2, env=variables)
        assert first.compiles and not second.compiles and not second[0][2] and not first.warnings + second.warnings
        assert 2 <= len(written) <= 6 and objects() == written

        # A job that never closes writes as the interpreter ends.
        program = "import compile_once, rig.driver, rig.kernels as k; rig.driver.Gpu(0).install(); "
        program += "compile_once.activate(); k.launch(5)"
        variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "COMPILE_ONCE_ARCHIVE": on_s3["archive"]}
        assert "warning" not in programs.run(cluster, sys.executable, "-c", program, env=variables)
        assert not on_new_nodes(cluster, launching(5, archive=None), env=variables).compiles

        typo = on_new_nodes(cluster, launching(0, archive="s3://kernals/team"), env=variables)
        assert "s3://kernals/team failed" in typo.warnings[0] and not (cluster.folder / "server/data/kernals").exists()

        server.send_signal(signal.SIGSTOP)
        frozen = on_new_nodes(cluster, launching(0, archive=None, archive_timeout_s=1), env=variables)
        assert len(frozen.compiles) == 1 and len(frozen.warnings) == 2


@needs_triton_3
@servers.needs_redis
def test_tritons_redis_cache_keeps_working_beside_the_archive(cluster):
    def job(*tags, **settings):
        def scenario(rank):
            if knobs := sys.modules.get("triton.knobs"):  # Triton 3.7's backend looks for its settings here, in vain.
                type(knobs.cache).redis = knobs.redis
            return launching(*tags, **settings)(rank)

        return scenario

    with servers.redis(cluster.folder) as port:
        variables = {
            "TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager",
            "TRITON_REMOTE_CACHE_BACKEND": "triton.runtime.cache:RedisRemoteCacheBackend",
            "TRITON_REDIS_HOST": "127.0.0.1",
            "TRITON_REDIS_PORT": str(port),
        }
        cluster.run(job(0, disable=True), env=variables)
        ours = on_new_nodes(cluster, job(0, 1), ranks=3, nodes=1, env=variables)
        ours.assert_compiled_once(2)
        assert not ours.warnings
        assert not on_new_nodes(cluster, job(0, 1, 99, disable=True), env=variables).compiles
