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

from compile_once.core.cache.node import Entry, NodeCache
from compile_once.core.exchange.link import Keys, Link, Seat
from compile_once.core.items import Item, Kind
from rig.exchange import Member

RANKS, NODES = 24, 6
ITEMS = [Item(f"entry{number}", "an entry", kind) for number, kind in zip(range(30), itertools.cycle(Kind))]


@pytest.mark.parametrize(("seed", "large_job"), [(0, RANKS), (1, 0)])
def test_each_entry_is_built_at_most_once_and_all_ranks_end_with_the_same_winners(
    tmp_path, monkeypatch, seed, large_job
):
    monkeypatch.setattr("compile_once.core.exchange.link.LARGE_JOB", large_job)
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dice, warm = random.Random(seed), set()
    for node in range(NODES):
        (root := tmp_path / str(node)).mkdir()
        for item in dice.sample(ITEMS, 4) if node < 3 else ():
            NodeCache(root, root / ".staging").install(item.name, {"file": f"from node {node}".encode()})
            warm.add(item.name)
    together, built = threading.Barrier(RANKS, timeout=200), []

    def work(rank):
        dice, root = random.Random(seed * RANKS + rank), tmp_path / str(rank % NODES)
        member = Member(Link(Seat("127.0.0.1", server.port, rank, RANKS), 100), root)
        supply = member.supply
        together.wait()
        got = {}
        for item in dice.sample(ITEMS, len(ITEMS)) if rank % 2 else ITEMS:
            outcome = (dice.random() < 0.3 and supply.try_build(item)) or supply.obtain(item)
            while not isinstance(outcome, Entry):
                time.sleep(dice.random() / 100)
                if dice.random() < 0.2:
                    outcome.abandon()
                    outcome = supply.obtain(item)
                else:
                    built.append(item.name)
                    outcome = outcome.finish({"file": dice.randbytes(dice.choice([10, 130_000]))})
            got[item] = outcome.files["file"]
        together.wait()
        member.leave()
        return got, supply.tally.counts()

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(work, range(RANKS)))
    assert Counter(built) == {item.name: 1 for item in ITEMS if item.name not in warm}
    for item in ITEMS:
        if item.kind is Kind.WINNER or item.name not in warm:
            assert len({got[item] for got, _ in results}) == 1
    assert not any(counts.get("fallbacks") or counts.get("damaged") or counts["busy"] for _, counts in results)


@pytest.fixture
def slow_store(monkeypatch):
    """A real store. Counts the requests about entries, and holds each one up for as long as `pause` takes."""
    store = SimpleNamespace(requests=Counter(), pause=lambda: None)
    store.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def counted(request):
        def call(keys, key, *rest, **named):
            if "entry/" in str(key) or "blob/" in str(key):
                store.requests[request.__name__] += 1
                store.pause()
            return request(keys, key, *rest, **named)

        return call

    for name in ("swap", "read", "has_all"):
        monkeypatch.setattr(Keys, name, counted(getattr(Keys, name)))
    return store


def join(store, rank, world_size, root):
    return Member(Link(Seat("127.0.0.1", store.server.port, rank, world_size), 100), root)


@pytest.mark.parametrize("world_size", [16, 16_000])
def test_in_a_large_job_a_node_asks_a_slow_store_for_an_entry_through_one_rank(tmp_path, slow_store, world_size):
    first = join(slow_store, 0, world_size, tmp_path / "first")
    node = [join(slow_store, rank, world_size, tmp_path / "other") for rank in range(8, 16)]
    first.supply.obtain(ITEMS[0]).finish({"file": b"binary"})
    slow_store.requests.clear()
    slow_store.pause = lambda: time.sleep(0.6)  # Longer than the head start of a node's first rank.
    with ThreadPoolExecutor(len(node)) as pool:
        assert {entry.files["file"] for entry in pool.map(lambda each: each.supply.obtain(ITEMS[0]), node)} == {
            b"binary"
        }
    looks, chunks = slow_store.requests["swap"], slow_store.requests["read"]
    for member in (*node, first):
        member.leave()
    assert chunks == 1 and (looks <= 3 if world_size > 16 else looks >= 8)


def test_a_neighbour_that_freezes_with_the_turn_keeps_no_rank_from_the_store(tmp_path, slow_store):
    first, other = (join(slow_store, rank, 100, tmp_path / str(rank)) for rank in (0, 8))
    publication = first.session.claims.publish("kernel", b"binary")
    with other.supply.cache.writing("kernel"):
        turn = lambda: other.supply.cache.try_writing("kernel")
        assert other.session.claims.acquire("kernel", "a kernel", arrived=lambda: False, turn=turn) == publication
    for member in (other, first):
        member.leave()


@pytest.mark.parametrize("known", [0, 100])
def test_in_a_large_job_a_backlog_of_offers_costs_one_request_unless_it_is_news(tmp_path, slow_store, known):
    names = [f"kernel{number}" for number in range(100)]
    first, other = (join(slow_store, rank, 1000, tmp_path / str(rank)) for rank in (0, 8))
    for member, offered in ((first, names[:known]), (other, names)):
        slow_store.requests.clear()
        answers = threading.Event()
        member.link.submit(lambda _, answers=answers: answers.wait())
        for name in offered:
            member.session.claims.offer(name)
        answers.set()
        member.link.call(lambda _: None)
    assert slow_store.requests == ({"has_all": 1} if known else {"has_all": 8, "swap": 100})
    assert sorted(first.session.claims.new_names()) == sorted(names)
    for member in (other, first):
        member.leave()
