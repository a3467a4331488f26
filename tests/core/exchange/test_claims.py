"""The claim protocol, as properties, on a real store."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import TCPStore

from compile_once.core.distributed import blobs, compare_set
from compile_once.core.distributed.store import PROTOCOL, RankInfo, StoreClient
from compile_once.core.entries import Peers
from compile_once.core.errors import DamagedEntryError
from compile_once.core.exchange.claims import Claims, Lease
from compile_once.core.exchange.records import Record, State
from compile_once.core.exchange.session import SessionInfo
from compile_once.core.exchange.wait_policy import GRACE, GraceState, WaitPolicy
from compile_once.core.recorder.stats import Stats
from compile_once.core.utils.faults import Faults

RANKS = 4
MOVES = ("claim", "renew", "release", "publish", "restart")
_names = (f"entry-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def clients():
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [StoreClient(RankInfo("127.0.0.1", server.port, rank, RANKS), 60) for rank in range(RANKS)]
    yield clients
    for client in clients:
        client.close()


def published(claims, name, data):
    earlier = claims.publish(name, data)
    return claims.download(earlier) if earlier else data


def claims_on(client, attempt=0, timeout_s=60.0):
    node = Record(State.OFFERED, client.rank, attempt, f"node{client.rank}")
    return Claims(client, stack="s", own_node=node, wait_policy=WaitPolicy(0, lambda: timeout_s))


def peers_on(client):
    member = SimpleNamespace(claims=lambda: claims_on(client), wait_timeout_s=lambda: 60)
    return Peers(member, Stats(), Faults(strict=True))


@given(st.lists(st.tuples(st.integers(0, RANKS - 1), st.sampled_from(MOVES))))
def test_one_lease_at_a_time_and_the_first_publication_stands(clients, moves):
    name, attempt, leases, first = next(_names), 0, {}, None
    for rank, move in moves:
        claims = claims_on(clients[rank], attempt)
        if move == "claim":
            lease = claims.try_acquire(name)
            assert bool(lease) == (not leases and first is None)
            leases |= {rank: lease} if lease else {}
        elif move == "renew" and rank in leases:
            leases[rank].renewed_at = -1e9
            claims.renew(leases[rank])
        elif move == "release" and rank in leases:
            claims.release(leases.pop(rank))
        elif move == "publish":
            first = first or f"from {rank}".encode()
            assert published(claims, name, f"from {rank}".encode()) == first
        elif move == "restart":
            attempt, leases = attempt + 1, {}
        clients[rank].call(lambda _: None)
    found = claims_on(clients[0], attempt).find(name, "a kernel")
    assert (found and claims_on(clients[0]).download(found)) == first


@pytest.mark.any_stack
@settings(max_examples=40)
@given(st.lists(st.sampled_from(["builds", "builds", "fails", "gives_up", "dies"]), min_size=RANKS, max_size=RANKS))
def test_whatever_owners_do_every_wait_ends_and_all_get_the_same_bytes(clients, conduct):
    name, start, builders = next(_names), threading.Barrier(RANKS), []

    def work(rank):
        claims = claims_on(clients[rank], timeout_s=0.2 if "dies" in conduct else 60)
        start.wait()
        outcome = claims.acquire(name, "a kernel")
        if isinstance(outcome, Lease):
            if conduct[rank] != "builds":
                if conduct[rank] != "dies":
                    claims.release(outcome, "an error" if conduct[rank] == "fails" else None)
                return None
            builders.append(rank)
            return published(claims, name, bytes([rank]))
        return claims.download(outcome)

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(work, range(RANKS)))
    assert all(result for result, does in zip(results, conduct, strict=True) if does == "builds")
    assert len(set(results) - {None}) <= 1
    assert len(builders) <= 1 or {"fails", "dies"} & set(conduct)


@given(st.text() | st.from_regex(r'\{"state": "(done|claimed|x)", "(rank|size|x)": .{0,30}\}'))
def test_any_value_in_the_store_can_be_read(text):
    assert isinstance(Record.parse(text, attempt=0).state, State)


@pytest.mark.parametrize("size", [1, 59_999, 60_000, 60_001, 65_536, 9 << 20])
def test_payloads_of_awkward_sizes_arrive(clients, size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    blobs.upload(clients[0], data, blobs.digest_of_head(data))
    assert blobs.download(clients[1], blobs.digest_of_head(data), size) == data


def test_a_last_chunk_that_looks_like_a_missing_one_arrives(clients):
    data = bytes(blobs.CHUNK_BYTES) + clients[0].call(lambda store: store.read("missing"))
    blobs.upload(clients[0], data, blobs.digest_of_head(data))
    assert blobs.download(clients[1], blobs.digest_of_head(data), len(data)) == data


def test_a_payload_that_is_damaged_or_too_large_is_refused(clients):
    blobs.upload(clients[0], b"kernel", blobs.digest_of_head(b"kernel"))
    clients[0].call(lambda store: store.set(f"blob/{blobs.digest_of_head(b'kernel')}/0", b"kernal"))
    for size, message in [(6, "checksum"), (1 << 40, "past the limit"), (blobs.MAX_BYTES, "checksum")]:
        with pytest.raises(DamagedEntryError, match=message):
            blobs.download(clients[1], blobs.digest_of_head(b"kernel"), size)


def test_our_own_compare_set_acts_on_the_same_keys_as_torchs_client(clients):
    send = compare_set.CompareSet("127.0.0.1", clients[0].rank_info.port, f"compile_once/{PROTOCOL}", 60)
    assert [send("wire", old, new) for old, new in [("", "a"), ("", "b"), ("a", "é")]] == [
        b"a",
        b"a",
        "é".encode(),
    ]
    assert clients[0].call(lambda store: store.read("wire")) == "é".encode()


def test_no_call_touches_the_heap_without_the_gil():
    """Python's debug allocator aborts on that, as it does in the `compare_set` of torch 2.3."""
    program = """if True:
        from torch.distributed import TCPStore
        from compile_once.core.distributed.store import RankInfo, StoreConnection
        server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store = StoreConnection(RankInfo("127.0.0.1", server.port, 0, 1), 60)
        store.append("key", store.compare_set("key", "", "first"))
        print(store.peek("key"), store.read("key"), store.await_value("key"), store.add("n", 2), store.delete("key"))
    """
    printed = subprocess.check_output([sys.executable, "-X", "dev", "-c", program], text=True)
    assert printed.split() == ["firstfirst", "b'firstfirst'", "b'firstfirst'", "2", "None"]


def test_in_a_large_job_few_ranks_help_with_a_tuning_and_only_rank_0_polls_often(clients):
    port = clients[0].rank_info.port
    first, other = (StoreClient(RankInfo("127.0.0.1", port, rank, 16_000), 60) for rank in (0, 1))
    assert [peers_on(other).should_help("tuning") for _ in range(70)] == [True] * 64 + [False] * 6
    assert all(peers_on(clients[1]).should_help("tuning") for _ in range(70))
    wake_checks = []
    for client in (first, other):
        polls = client.polls(wake=lambda: wake_checks.append(client.rank) or len(wake_checks) == 3)  # noqa: B023
        next(polls), next(polls)
        client.close()
    assert other.poll_interval_s == 4 and wake_checks == [1, 1, 1]


def test_a_worker_that_ends_a_tuning_does_not_bring_back_the_grace_that_its_rank_has_suspended(clients, tmp_path):
    rank = WaitPolicy(60, lambda: 60, GraceState(tmp_path / GRACE))
    info = SessionInfo(clients[1].rank_info, 0, str(Record(State.OFFERED, 1, 0, "node1")), 60)
    worker = info.connect("s", 60, 1 << 20, tmp_path)
    other_worker = WaitPolicy(60, lambda: 60, GraceState(tmp_path / GRACE))
    with rank.without_grace():
        with worker.without_grace():
            pass
        waits_meanwhile = other_worker.should_wait_for_leader(0)
    worker.client.close()
    assert (waits_meanwhile, other_worker.should_wait_for_leader(0)) == (False, True)
