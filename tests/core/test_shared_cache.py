"""Many ranks race for many entries, through the real exchange and node caches. The ranks are threads."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch.distributed import TCPStore

from compile_once.core.cache.node_cache import Entry, NodeCache
from compile_once.core.distributed.store import RankInfo, StoreClient, StoreConnection
from compile_once.core.entries import EntryKey, EntryKind
from compile_once.core.exchange.claims import Neighbours
from rig.exchange import Member

RANKS, NODES = 24, 6
KINDS = (EntryKind.KERNEL, EntryKind.LAUNCHER, EntryKind.WINNER)
KEYS = [EntryKey(f"entry{number}", "an entry", kind) for number, kind in zip(range(30), itertools.cycle(KINDS))]


@pytest.mark.any_stack
@pytest.mark.parametrize(("seed", "large_job"), [(0, RANKS), (1, 0)])
def test_each_entry_is_built_at_most_once_and_all_ranks_end_with_the_same_winners(
    tmp_path, monkeypatch, seed, large_job
):
    monkeypatch.setattr("compile_once.core.distributed.store.LARGE_JOB", large_job)
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dice, warm = random.Random(seed), set()
    for node in range(NODES):
        (root := tmp_path / str(node)).mkdir()
        for key in dice.sample(KEYS, 4) if node < 3 else ():
            NodeCache(root, root / ".staging").install(key.name, {"file": f"from node {node}".encode()})
            warm.add(key.name)
    together, built = threading.Barrier(RANKS, timeout=200), []

    def work(rank):
        dice, root = random.Random(seed * RANKS + rank), tmp_path / str(rank % NODES)
        member = Member(StoreClient(RankInfo("127.0.0.1", server.port, rank, RANKS), 100), root)
        together.wait()
        got = {}
        for key in dice.sample(KEYS, len(KEYS)) if rank % 2 else KEYS:
            outcome = (dice.random() < 0.3 and member.cache.try_claim(key, member.scope)) or member.get_or_claim(key)
            while not isinstance(outcome, Entry):
                time.sleep(dice.random() / 100)
                if dice.random() < 0.2:
                    outcome.abandon()
                    outcome = member.get_or_claim(key)
                else:
                    built.append(key.name)
                    outcome = outcome.publish({"file": dice.randbytes(dice.choice([10, 130_000]))})
            got[key] = outcome.files["file"]
        together.wait()
        member.leave()
        return got, member.stats.counts()

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(work, range(RANKS)))
    assert Counter(built) == {key.name: 1 for key in KEYS if key.name not in warm}
    for key in KEYS:
        if key.kind is EntryKind.WINNER or key.name not in warm:
            assert len({got[key] for got, _ in results}) == 1
    assert not any(counts.get("fallbacks") or counts.get("damaged") or counts["busy"] for _, counts in results)


@pytest.fixture
def slow_store(monkeypatch):
    """A real store. Counts the requests about entries, and holds each one up for as long as `pause` takes."""
    store = SimpleNamespace(requests=Counter(), pause=lambda: None)
    store.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def counted(request):
        def call(connection, key, *rest, **named):
            if "entry/" in str(key) or "blob/" in str(key):
                store.requests[request.__name__] += 1
                store.pause()
            return request(connection, key, *rest, **named)

        return call

    for name in ("compare_set", "read", "has_all"):
        monkeypatch.setattr(StoreConnection, name, counted(getattr(StoreConnection, name)))
    return store


def join(store, rank, world_size, root):
    return Member(StoreClient(RankInfo("127.0.0.1", store.server.port, rank, world_size), 100), root)


@pytest.mark.any_stack
def test_a_claim_ends_with_the_call_that_builds_and_a_peer_then_gets_the_entry(tmp_path, slow_store):
    first, other = (join(slow_store, rank, 2, tmp_path / str(rank)) for rank in range(2))
    with pytest.raises(ZeroDivisionError):
        first.cache.get_or_build(KEYS[0], lambda: 1 / 0)
    assert other.cache.get_or_build(KEYS[0], lambda: {"file": b"binary"}).files["file"] == b"binary"
    assert first.cache.get_or_build(KEYS[0], lambda: 1 / 0).files["file"] == b"binary"
    assert not other.stats.counts().get("fallbacks")
    for member in (other, first):
        member.leave()


@pytest.mark.parametrize("world_size", [16, 16_000])
def test_in_a_large_job_a_node_asks_a_slow_store_for_an_entry_through_one_rank(tmp_path, slow_store, world_size):
    first = join(slow_store, 0, world_size, tmp_path / "first")
    node = [join(slow_store, rank, world_size, tmp_path / "other") for rank in range(8, 16)]
    first.get_or_claim(KEYS[0]).publish({"file": b"binary"})
    slow_store.requests.clear()
    slow_store.pause = lambda: time.sleep(0.6)  # Longer than the head start of a node's first rank.
    with ThreadPoolExecutor(len(node)) as pool:
        assert {got.files["file"] for got in pool.map(lambda each: each.get_or_claim(KEYS[0]), node)} == {b"binary"}
    looks, chunks = slow_store.requests["compare_set"], slow_store.requests["read"]
    for member in (*node, first):
        member.leave()
    assert chunks == 1 and (looks <= 3 if world_size > 16 else looks >= 8)


def test_a_neighbour_that_freezes_with_the_nodes_lock_keeps_no_rank_from_the_store(tmp_path, slow_store):
    first, other = (join(slow_store, rank, 100, tmp_path / str(rank)) for rank in (0, 8))
    first.session.claims.publish("kernel", b"binary")
    publication = first.session.claims.find("kernel", "a kernel")
    with other.node.write_lock("kernel"):
        neighbours = Neighbours(
            lambda: False, lambda: NodeCache(tmp_path / "8", tmp_path).write_lock("kernel", wait=False)
        )
        assert other.session.claims.acquire("kernel", "a kernel", neighbours=neighbours) == publication
    for member in (other, first):
        member.leave()


@pytest.mark.parametrize("known", [0, 100])
def test_in_a_large_job_a_backlog_of_offers_costs_one_request_unless_it_is_news(tmp_path, slow_store, known):
    names = [f"kernel{number}" for number in range(100)]
    first, other = (join(slow_store, rank, 1000, tmp_path / str(rank)) for rank in (0, 8))
    for member, offered in ((first, names[:known]), (other, names)):
        slow_store.requests.clear()
        answers = threading.Event()
        member.client.submit(lambda _, answers=answers: answers.wait())
        for name in offered:
            member.session.claims.offer(name)
        answers.set()
        member.client.call(lambda _: None)
    assert slow_store.requests == ({"has_all": 1} if known else {"has_all": 8, "compare_set": 100})
    assert sorted(first.session.claims.new_names()) == sorted(names)
    for member in (other, first):
        member.leave()
