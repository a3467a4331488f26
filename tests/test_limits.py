"""The node's caches and the job's store stay within their limits, and what a live job uses stays."""

import os
import random

import pytest
from torch.distributed import TCPStore

import compile_once
from compile_once.core.cache import eviction, runs
from compile_once.core.cache.node import Entry, NodeCache
from compile_once.core.cache.seals import Seals
from compile_once.core.cache.usage import Usage, estimated_size
from compile_once.core.exchange.link import Link, Seat
from compile_once.core.items import Item, Kind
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
    area = eviction.TritonArea(tmp_path)
    run = runs.start_run(root := area.home / ("0" * 16))
    for name in "ab":
        NodeCache(root, run.path).install(name, {"file": b"x"})
    chosen = eviction.surplus(area, list(area.units()), 0)
    NodeCache(root, run.path, Usage(area.home, run.path)).read("a")
    assert len(chosen) == 2 and [unit.name for unit in eviction.remove(area, chosen)] == ["b"]
    run.remove()


def test_in_inductors_folder_only_what_we_wrote_is_evicted(tmp_path):
    (tmp_path / "stock.py").write_text("theirs")
    ended, live = Seals(tmp_path / "private"), Seals(tmp_path / "private")
    for name in ("old.py", "used.py"):
        ended.put(name, b"ours")
    ended.close()
    assert live.vouches_for("used.py", b"ours")
    eviction.prune(eviction.InductorArea(tmp_path / "private"), 0)
    assert sorted(os.listdir(tmp_path)) == ["private", "stock.py", "used.py"]
    live.close()


class TestTheStore:
    @pytest.fixture
    def members(self, tmp_path):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.links = links = [Link(Seat("127.0.0.1", self.server.port, rank, 2), 60) for rank in range(2)]
        members = [Member(link, tmp_path / str(link.seat.rank), store_bytes=1_000_000) for link in links]
        yield members
        for member in members:
            member.leave()

    def held(self):
        for link in self.links:
            link.call(lambda _: None)
        return sum(len(self.server.compare_set(key, "?", "?")) for key in self.server.list_keys())

    def build(self, member, name, size):
        outcome = member.supply.obtain(Item(name, name, Kind.KERNEL))
        return outcome if isinstance(outcome, Entry) else outcome.finish({"file": random.Random(name).randbytes(size)})

    def test_a_payload_that_was_let_go_is_served_again_by_its_node(self, members):
        for number in range(20):
            self.build(members[0], str(number), 100_000)
            assert self.held() < 1_000_000
        assert all(len(self.build(members[1], str(number), 0).files["file"]) == 100_000 for number in range(20))
        counts = members[1].supply.tally.counts()
        assert counts["received"] == 20 and not counts.get("damaged") and self.held() < 1_000_000

    def test_ranks_that_meet_ever_new_keys_neither_wait_nor_fill_the_store(self, members):
        members[1].patience.grace_s = 0.05
        keys = []
        for number in range(200):
            for member in members:
                self.build(member, f"{member.rank}-{number}", 20_000 if number % 2 else 5_000)
            keys.append(self.server.num_keys())
        assert max(keys[100:]) <= max(keys[:100]) + 2 and self.held() < 1_000_000
        assert members[1].patience.grace.read() == (1, False)  # It deferred to rank 0 once.

    def test_an_entry_too_large_for_it_is_built_by_each_rank_at_once(self, members):
        for member in members:
            self.build(member, "large", 600_000)
        assert [member.supply.tally.counts()["compiled"] for member in members] == [1, 1] and self.held() < 10_000
