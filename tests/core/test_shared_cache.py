"""Many ranks race for many entries, through the real exchange and node caches. The ranks are threads."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from compile_once.core.cache.node_cache import Entry, NodeCache
from compile_once.core.distributed.store import RankInfo, StoreClient
from compile_once.core.entries import EntryKey, EntryKind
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


@pytest.mark.any_stack
def test_a_claim_ends_with_the_call_that_builds_and_a_peer_then_gets_the_entry(tmp_path):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = (StoreClient(RankInfo("127.0.0.1", server.port, rank, 2), 100) for rank in range(2))
    first, other = (Member(client, tmp_path / str(client.rank)) for client in clients)
    with pytest.raises(ZeroDivisionError):
        first.cache.get_or_build(KEYS[0], lambda: 1 / 0)
    assert other.cache.get_or_build(KEYS[0], lambda: {"file": b"binary"}).files["file"] == b"binary"
    assert first.cache.get_or_build(KEYS[0], lambda: 1 / 0).files["file"] == b"binary"
    assert not other.stats.counts().get("fallbacks")
    for member in (other, first):
        member.leave()
