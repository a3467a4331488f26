"""The guard on shared memory, against the real mosaicml-streaming. Each test has a /dev/shm of its own."""

import os
import subprocess
import tempfile

import pytest

import compile_once
from rig.namespaces import needs_mounts, private_mounts
from rig.stack import needs_streaming

pytestmark = [needs_streaming, needs_mounts]
SAMPLES = 40


@pytest.fixture
def cluster(cluster):
    from streaming import MDSWriter

    with MDSWriter(out=str(cluster.folder / "remote"), columns={"id": "int"}) as writer:
        for number in range(SAMPLES):
            writer.write({"id": number})
    (cluster.folder / "shm").mkdir()
    return cluster


def enter(rank):
    private_mounts()
    subprocess.run(["mount", "--bind", rank.folder / "shm", "/dev/shm"], check=True)


def dataset(rank, local):
    from streaming import StreamingDataset

    return StreamingDataset(remote=str(rank.folder / "remote"), local=str(rank.folder / local), batch_size=1)


def ids(samples):
    return sorted(sample["id"] for sample in samples)


def segments():
    return {name: os.stat(f"/dev/shm/{name}").st_ino for name in os.listdir("/dev/shm")}


def leak(cluster):
    def killed(rank):
        enter(rank)
        kept = dataset(rank, "rerun")  # noqa: F841
        os.killpg(0, 9)

    with pytest.raises(AssertionError, match="-9"):
        cluster.run(killed)


def beside_a_live_job(job):
    """Rank 0 is a stock job in the middle of its second epoch. The others run `job`."""

    def scenario(rank):
        enter(rank)
        if rank.index:
            rank.wait_for("reading")
            try:
                return job(rank)
            finally:
                rank.signal(f"done {rank.index}")
        before = segments()
        ids(data := dataset(rank, "live"))
        epoch = iter(data)
        first, mine = next(epoch), segments().items() - before.items()
        rank.signal("reading")
        for index in range(1, rank.world):
            rank.wait_for(f"done {index}")
        return mine <= segments().items() and ids([first, *epoch]) == list(range(SAMPLES)) and data.next_epoch == 2

    return scenario


@pytest.mark.parametrize("library", [False, True])
def test_a_rerun_after_a_kill_starts(cluster, library):
    leak(cluster)

    def rerun(rank):
        with compile_once.activate(disable=not library):
            try:
                return len(ids(dataset(rank, "rerun")))
            except ValueError as error:
                return str(error)[:22]

    def after_the_live_job_started(rank):
        # A stock job maps every segment that it finds, so the leak has to be hidden while the live one starts.
        for path in (rank.folder / "leaked").iterdir():
            path.rename(rank.folder / "shm" / path.name.replace("000000", "000001"))
        return rerun(rank)

    (cluster.folder / "shm").rename(cluster.folder / "leaked")
    (cluster.folder / "shm").mkdir()
    outcome = cluster.run(beside_a_live_job(after_the_live_job_started), ranks=2)
    assert outcome.values == [True, SAMPLES if library else "Reused local directory"]
    assert ("removed 6 streaming shared-memory segments" in outcome.log) == library


@pytest.mark.parametrize("library", [False, True])
def test_jobs_that_start_together_do_not_collide(cluster, library):
    def start(rank):
        from streaming.base.shared import prefix

        pack = prefix._pack_locals

        def between_picking_and_creating(*args):
            rank.signal(f"picked {rank.index}")
            if not library:  # With the library the other job cannot get here until this one has gone on.
                rank.wait_for(f"picked {3 - rank.index}")
            return pack(*args)

        prefix._pack_locals = between_picking_and_creating
        with compile_once.activate(disable=not library):
            rank.signal(f"ready {rank.index}")
            rank.wait_for(f"ready {3 - rank.index}")
            try:
                return len(ids(dataset(rank, f"job{rank.index}")))
            except FileExistsError:
                return 0

    live, *counts = cluster.run(beside_a_live_job(start), ranks=3)
    assert live and sorted(counts) == [SAMPLES * library, SAMPLES]


@pytest.mark.parametrize("library", [False, True])
def test_streamings_own_cleaner_spares_a_live_job(cluster, library):
    def clean(rank):
        from streaming.base.util import clean_stale_shared_memory

        with compile_once.activate(disable=not library):
            clean_stale_shared_memory()

    assert cluster.run(beside_a_live_job(clean), ranks=2)[0] == library


def test_a_live_jobs_folder_is_still_refused(cluster):
    def reuse(rank):
        tempfile.tempdir = str(rank.run)  # Streaming checks a job's folder only if it does not see its lock files.
        with compile_once.activate(), pytest.raises(ValueError, match="Reused local directory"):
            dataset(rank, "live")

    assert cluster.run(beside_a_live_job(reuse), ranks=2)[0]


def test_another_users_segments_stay(cluster):
    leak(cluster)
    os.chown(cluster.folder / "shm" / "000000_barrier", 12345, 12345)

    def scenario(rank):
        enter(rank)
        before = segments()
        with compile_once.activate():
            return len(ids(dataset(rank, "other"))), before.items() <= segments().items()

    assert cluster.run(scenario)[0] == (SAMPLES, True)


def test_the_ranks_of_a_node_share_one_prefix_and_split_the_data_as_stock_does(cluster):
    def scenario(rank, library):
        enter(rank)
        rank.export_variables()
        with compile_once.activate(disable=not library):
            rank.init_group()
            data = dataset(rank, f"local-{library}")
            samples = [sample["id"] for sample in data]
            rank.meet("read")
        return samples

    stock = cluster.run(lambda rank: scenario(rank, False), ranks=2)
    assert sorted(stock[0] + stock[1]) == list(range(SAMPLES))
    assert cluster.run(lambda rank: scenario(rank, True), ranks=2).values == stock.values


@pytest.mark.parametrize("active_rank", [0, 1])
def test_a_node_on_which_only_one_rank_has_the_library_splits_the_data(cluster, active_rank):
    def scenario(rank):
        enter(rank)
        rank.export_variables()
        with compile_once.activate(disable=rank.index != active_rank):
            rank.init_group()
            samples = ids(data := dataset(rank, "local"))  # noqa: F841
            rank.meet("read")
        return samples

    leak(cluster)  # So that the leader's prefix is not the first.
    first, second = cluster.run(scenario, ranks=2, env={"COMPILE_ONCE_STRICT": "0"}, timeout_s=60)
    assert sorted(first + second) == list(range(SAMPLES))


def test_missing_rank_variables_are_named_and_the_job_starts(cluster):
    def scenario(rank):
        from streaming import StreamingDataset

        from compile_once.callbacks.lightning import CompileOnce

        enter(rank)
        os.environ["LOCAL_RANK"] = str(rank.index)
        CompileOnce()
        rank.init_group()
        return len(StreamingDataset(local=str(rank.folder / "remote"), batch_size=1))

    outcome = cluster.run(scenario, ranks=2)
    assert outcome.values == [SAMPLES] * 2
    assert "these are not set: RANK, WORLD_SIZE, LOCAL_WORLD_SIZE" in outcome.warnings[0]
