"""In a large job a node asks the store for all its ranks. The store is real, and the few ranks present are threads."""

import fcntl
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.distributed import TCPStore

from compile_once.core.distributed.barrier import Barrier
from compile_once.core.distributed.store import RankInfo, StoreClient, StoreConnection
from compile_once.core.distributed.vote import Vote
from compile_once.core.entries import EntryKey, EntryKind
from compile_once.core.exchange import mirror
from compile_once.core.utils.files import digest_of
from rig.exchange import Member
from rig.ranks import wait_until

pytestmark = pytest.mark.any_stack


class LargeJob:
    def __init__(self, folder):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.folder, self.members, self.requests = folder, [], Counter()

    def join(self, rank, world_size=200, **options):
        client = StoreClient(RankInfo("127.0.0.1", self.server.port, rank, world_size), 100)
        self.members.append(Member(client, self.folder / str(rank // 8), **{"grace_s": 60} | options))
        return self.members[-1]

    def settle(self):
        for member in self.members:
            member.client.call(lambda _: None)


@pytest.fixture
def job(tmp_path, monkeypatch):
    def counted(request):
        def call(connection, key, *rest):
            job.requests[key.partition("/")[0]] += 1
            return request(connection, key, *rest)

        return call

    job = LargeJob(tmp_path)
    for name in ("_compare_set", "add", "set", "append"):
        monkeypatch.setattr(StoreConnection, name, counted(getattr(StoreConnection, name)))
    yield job
    for member in reversed(job.members):
        member.leave()


def keys(count, kind=EntryKind.KERNEL):
    return [EntryKey(f"entry{number}", "an entry", kind) for number in range(count)]


def get(member, key):
    return member.cache.get_or_build(key, lambda: {"file": f"{key.name} from {member.rank}".encode()}).files["file"]


@pytest.mark.parametrize("kind", [EntryKind.KERNEL, EntryKind.AGREEMENT])
def test_a_node_reads_records_in_batches_and_each_payload_once(job, kind):
    first, node = job.join(0, 16_000), [job.join(rank, 16_000) for rank in range(8, 16)]
    built = [get(first, key) for key in keys(100, kind)]
    job.settle()
    job.requests.clear()
    assert [[get(member, key) for key in keys(100, kind)] for member in node] == [built] * 8
    job.settle()
    assert job.requests["blob"] == 100 and job.requests.total() < 150


def test_a_warm_node_offers_each_entry_once_and_only_if_it_is_news(job):
    nodes = [[job.join(rank) for rank in range(first, first + 8)] for first in (8, 16)]
    offers = []
    for node in nodes:
        job.requests.clear()
        for member in node:
            for key in keys(50):
                member.session.claims.offer(key.name)
            job.settle()
        offers.append(job.requests["entry"])
    assert offers[0] >= 50 > offers[1]
    assert sorted(job.join(0).session.claims.new_names()) == sorted(key.name for key in keys(50))


@pytest.mark.parametrize("fault", ["a frozen neighbour", "a deleted folder", "a list that is lost", "a damaged copy"])
def test_a_node_whose_copy_fails_still_gets_each_entry_from_its_builder(job, fault, monkeypatch):
    first, other = job.join(0), job.join(8, grace_s=0.2, timeout_s=2)
    folder = other.client.node_memory.folder
    assert get(first, keys(1)[0]) == get(other, keys(1)[0])
    with open(folder / f"{digest_of(b'position')[:32]}.lock") as lock:
        if fault == "a frozen neighbour":
            fcntl.flock(lock, fcntl.LOCK_EX)
        elif fault == "a list that is lost":
            monkeypatch.setattr(mirror.ChangeList, "add", lambda *_: None)
        elif fault == "a deleted folder":
            shutil.rmtree(folder.parent)
        for key in keys(4):
            built = get(first, key)
            for path in folder.iterdir() if fault == "a damaged copy" else ():
                path.write_bytes(b"\xff{")
            assert get(other, key) == built


def test_progress_that_is_on_no_list_keeps_a_claim_alive(job):
    first, other, (key,) = job.join(0, timeout_s=2), job.join(8, timeout_s=2), keys(1)
    build, never = first.get_or_claim(key), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(get, other, key)
        for _ in range(40):
            never.wait(0.1)
            build.progress()
        build.publish({"file": b"slow"})
        assert received.result() == b"slow"


def test_an_evicted_payload_is_uploaded_again(job):
    first, other = (job.join(rank, store_bytes=200_000) for rank in (8, 16))
    with first.peers.without_grace():
        for number, key in enumerate(keys(16)):
            first.cache.get_or_build(key, lambda number=number: {"file": bytes([number])} | noise(number))
    assert get(other, keys(1)[0]) == b"\0" and not other.stats.counts().get("compiled")


def noise(seed):
    return {"noise": random.Random(seed).randbytes(20_000)}


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 70), st.booleans(), st.booleans()), max_size=4), st.integers(2, 4), st.uuids())
def test_a_node_catches_up_past_deleted_pages_and_writers_that_died(job, bursts, pages, name):
    member = job.members[0] if job.members else job.join(8)
    changes = mirror.ChangeList(str(name), pages * mirror.PAGE_BYTES)
    shutil.rmtree(member.client.node_memory.folder, ignore_errors=True)
    copy = mirror.Mirror(member.client, changes, timeout_s=lambda: 0.3)
    for burst, (lines, has_gap, is_read) in enumerate([*bursts, (1, False, True)]):
        member.client.add(f"{name}/count", int(has_gap))
        for line in range(lines):
            member.client.call(changes.add, f"key{burst}-{line}", '{"state": "done"}')
        if is_read:
            wait_until(lambda key=f"key{burst}-{lines - 1}": member.client.call(copy.read, key), timeout_s=20)


def test_barriers_hold_and_a_node_keeps_nothing_for_each_round(job, monkeypatch):
    monkeypatch.setattr("compile_once.core.distributed.store.LARGE_JOB", 0)
    members = [job.join(rank, world_size=8) for rank in range(8)]

    def pass_barriers(member):
        return {Barrier(member.client, "step").leave(60) for _ in range(30)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(pass_barriers, members)) == [{None}] * 8
    assert len(list(members[1].client.node_memory.folder.iterdir())) == 1


def test_a_rank_is_not_given_up_on_the_word_of_a_count_that_a_neighbour_read_earlier(job, monkeypatch):
    monkeypatch.setattr("compile_once.core.distributed.store.LARGE_JOB", 0)
    monkeypatch.setattr(StoreClient, "node_interval_s", lambda client, waited_s: 2.0)
    first, late = (job.join(rank, world_size=3).client for rank in (1, 2))
    (vote := Vote(first, "0/vote", (1, 2))).cast()
    first.call(vote._poll_for_node, 0.0)
    late_vote = Vote(late, "0/vote", (1, 2))
    job.settle()
    threading.Timer(1.0, late_vote.cast).start()
    assert not vote.wait("vote", timeout_s=60, absent_timeout_s=0.1).missing
