"""The node's caches and the job's store stay within their limits, and what a live job uses stays."""

import os
import random
import re
import sys
import threading
import time

import pytest
from torch.distributed import TCPStore

import compile_once
from compile_once.core.cache import eviction, run_dirs
from compile_once.core.cache.checksums import Checksums
from compile_once.core.cache.node_cache import Entry, NodeCache
from compile_once.core.cache.usage import Usage, estimated_size
from compile_once.core.distributed.store import RankInfo, StoreClient
from compile_once.core.entries import EntryKey, EntryKind
from rig import kernels
from rig.exchange import Member

pytestmark = pytest.mark.any_stack


def launching(*tags, **settings):
    def scenario(rank):
        with compile_once.activate(**settings):
            kernels.launch(*tags)

    return scenario


def test_a_job_evicts_the_least_recently_used_entries(cluster):
    cluster.run(launching(0, 1, 2, 3))
    cluster.run(launching(0))
    (home,) = cluster.folder.glob("node0/triton/*/v1")
    limit_gb = 0.9 * estimated_size(home) / 1e9
    cluster.run(launching(4, cache_limit_gb=limit_gb))
    assert len(cluster.entries()) == 3 and estimated_size(home) < limit_gb * 1e9
    assert not cluster.run(launching(0, 3, 4)).compiles


def test_short_jobs_shrink_a_cache_that_takes_longer_to_list_and_the_training_thread_reads_none_of_it(cluster):
    cluster.run(launching(0))
    root = cluster.entries()[0].parent
    for number in range(2000):
        (root / f"old{number}").mkdir()
    (root.parent / ".usage").write_text("4096\n" * 2000)

    def scenario(rank):
        def slow_disk(event, arguments):
            if event in ("os.listdir", "open") and re.search(r"/old\d|/\.usage", str(arguments[0])):
                readers.add(threading.current_thread().name)
                time.sleep(0.01)

        readers, left = set(), []
        sys.addaudithook(slow_disk)
        for _ in range(3):
            with compile_once.activate(cache_limit_gb=0.004) as job, job.barrier("train"):
                pass
            left.append(len(os.listdir(root)))
        return left, readers

    left, readers = cluster.run(scenario)[0]
    assert 2000 > left[0] > left[1] > left[2] > 1000 and "MainThread" not in readers


def test_what_a_live_job_uses_is_never_evicted_and_a_killed_jobs_is(cluster):
    def scenario(rank):
        if rank.index:
            rank.wait_for("launched")
        with compile_once.activate(cache_limit_gb=1e-9 if rank.index else 1):
            kernels.launch(rank.index)
            if rank.index == 0:
                rank.signal("launched")
                rank.wait_for("never")
        return len(cluster.entries())

    cluster.run(launching(7))
    assert cluster.run(scenario, ranks=2, may_die=[0])[1] == 2
    cluster.run(launching(1, cache_limit_gb=1e-9))
    assert len(cluster.entries()) == 1


def test_an_entry_that_is_pinned_after_it_was_chosen_stays(tmp_path):
    cache_dir = eviction.TritonDir(tmp_path)
    run = run_dirs.create_run_dir(root := cache_dir.root / ("0" * 16))
    for name in "ab":
        NodeCache(root, run.path).install(name, {"file": b"x"})
    chosen = eviction.to_evict(cache_dir, list(cache_dir.items()), 0)
    NodeCache(root, run.path, Usage(cache_dir.root, run.path)).read("a")
    assert len(chosen) == 2 and [item.name for item in eviction.remove(cache_dir, chosen)] == ["b"]
    run.remove()


def test_in_inductors_folder_only_what_we_wrote_is_evicted(tmp_path):
    (tmp_path / "stock.py").write_text("theirs")
    ended, live = Checksums(tmp_path / "private"), Checksums(tmp_path / "private")
    for name in ("old.py", "used.py"):
        ended.put(name, b"ours")
    ended.close()
    assert live.verify("used.py", b"ours")
    eviction.prune(eviction.InductorDir(tmp_path / "private"), 0)
    assert sorted(os.listdir(tmp_path)) == ["private", "stock.py", "used.py"]
    live.close()


class TestTheStore:
    @pytest.fixture
    def members(self, tmp_path):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.clients = clients = [
            StoreClient(RankInfo("127.0.0.1", self.server.port, rank, 2), 60) for rank in range(2)
        ]
        members = [Member(client, tmp_path / str(client.rank), store_bytes=1_000_000) for client in clients]
        yield members
        for member in members:
            member.leave()

    def held(self):
        for client in self.clients:
            client.call(lambda _: None)
        return sum(len(self.server.compare_set(key, "?", "?")) for key in self.server.list_keys())

    def build(self, member, name, size):
        outcome = member.get_or_claim(EntryKey(name, name, EntryKind.KERNEL))
        return outcome if isinstance(outcome, Entry) else outcome.publish({"file": random.Random(name).randbytes(size)})

    def test_a_payload_that_was_let_go_is_served_again_by_its_node(self, members):
        for number in range(20):
            self.build(members[0], str(number), 100_000)
            assert self.held() < 1_000_000
        assert all(len(self.build(members[1], str(number), 0).files["file"]) == 100_000 for number in range(20))
        counts = members[1].stats.counts()
        assert counts["received"] == 20 and not counts.get("damaged") and self.held() < 1_000_000

    def test_ranks_that_meet_ever_new_keys_neither_wait_nor_fill_the_store(self, members):
        members[1].wait_policy.grace_s = 0.05
        keys = []
        for number in range(200):
            for member in members:
                self.build(member, f"{member.rank}-{number}", 20_000 if number % 2 else 5_000)
            keys.append(self.server.num_keys())
        assert max(keys[100:]) <= max(keys[:100]) + 2 and self.held() < 1_000_000
        assert members[1].wait_policy.grace.read() == (1, False)  # It deferred to rank 0 once.

    def test_an_entry_too_large_for_it_is_built_by_each_rank_at_once(self, members):
        for member in members:
            self.build(member, "large", 600_000)
        assert [member.stats.counts()["compiled"] for member in members] == [1, 1] and self.held() < 10_000
