"""Many ranks race for many entries, through the real exchange and node caches. The ranks are threads."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from compile_once.core.cache.node import Entry, NodeCache
from compile_once.core.exchange.link import Link, Seat
from compile_once.core.supply import Item, Kind
from rig.exchange import Member

RANKS, NODES = 24, 6
ITEMS = [Item(f"entry{number}", "an entry", kind) for number, kind in zip(range(30), itertools.cycle(Kind))]


@pytest.mark.parametrize("seed", range(2))
def test_each_entry_is_built_at_most_once_and_all_ranks_end_with_the_same_winners(tmp_path, seed):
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
