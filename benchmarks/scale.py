"""Drives the real exchange against a real TCPStore, with many simulated ranks. It needs no GPU.

A rank is a thread with its own session and connection, and a node is eight of them with one cache folder. A compile is
a pause, and a kernel is random bytes. Requests and bytes are counted at each client; the rest is read off the server.
Winners and graphs take the steps that the compilers' hooks take.
"""

import argparse
import contextlib
import functools
import json
import logging
import math
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
from torch.distributed import TCPStore

from compile_once.core.cache import node_cache
from compile_once.core.cache.usage import Usage
from compile_once.core.distributed import barrier, store
from compile_once.core.distributed.barrier import Barrier
from compile_once.core.entries import EntryKey, EntryKind, Files, Peers, SharedCache, State
from compile_once.core.entries.kinds import GRAPH, Home
from compile_once.core.entries.places import KernelFolder
from compile_once.core.exchange import mirror
from compile_once.core.exchange.claims import Claims
from compile_once.core.exchange.session import Session
from compile_once.core.exchange.wait_policy import WaitPolicy
from compile_once.core.recorder.stats import Stats
from compile_once.core.utils import polls
from compile_once.core.utils.faults import Faults

RANKS_PER_NODE = 8
RANKS_PER_PROCESS = 64
RANKS_IN_REAL_TIME = 64
WORKERS = 16  # Inductor's, which by default only rank 0 starts.
TUNERS = 4
GRAPHS = 4
GRAPH_BYTES = 300_000
LOWER_S = 2.0
COMPILE_S = 0.3
KERNEL_BYTES = 30_000
TIMEOUT_S = 3000.0
FORK = multiprocessing.get_context("fork")

slowdown = 1.0


@dataclass(frozen=True)
class Plan:
    ranks: int
    kernels: int
    store_bytes: int
    port: int
    folder: Path

    def keys(self, kind: str) -> list[EntryKey]:
        """A third each are eager kernels, Inductor's kernels and autotune candidates."""
        return [EntryKey(f"{kind}-{number}", kind, EntryKind.KERNEL) for number in range(self.kernels // 3)]

    @property
    def entries_per_node(self) -> int:
        """Of a tuner's candidates a node needs only the winning one, and the result."""
        return 2 * len(self.keys("")) + 2 * TUNERS + GRAPHS


class Meter:
    """Wraps torch's client, and counts for the rank that it belongs to."""

    counts: Counter[tuple[int, str]] = Counter()  # noqa: RUF012
    lock = threading.Lock()

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            reply = getattr(self._store, name)(*arguments)
            parts = [part[0] if isinstance(part, list) else part for part in (*arguments, reply)]
            with self.lock:
                self.counts[self._rank, "requests"] += name != "set_timeout"
                self.counts[self._rank, "bytes"] += sum(len(part) for part in parts if isinstance(part, str | bytes))
                if name == "compare_set" and arguments[0].startswith("blob/") and arguments[0].endswith("/0"):
                    self.counts[self._rank // RANKS_PER_NODE, arguments[0][:69]] += 1
            return reply

        return call

    @classmethod
    def install(cls) -> None:
        original = store.StoreConnection.__init__

        def connect(connection: Any, rank_info: store.RankInfo, *rest: Any) -> None:
            original(connection, rank_info, *rest)
            connection._prefixed = cls(connection._prefixed, rank_info.rank)
            connection._send_compare_set = connection._prefixed.compare_set

        store.StoreConnection.__init__ = connect


def cache_for(root: Path, run: str, claims: Claims, stats: Stats) -> tuple[SharedCache, Peers]:
    (root / run).mkdir(parents=True, exist_ok=True)
    member: Any = SimpleNamespace(claims=lambda: claims, wait_timeout_s=lambda: TIMEOUT_S)
    peers = Peers(member, stats, faults := Faults(strict=True))
    folder = KernelFolder(root, root / run, stats, Usage(root, root / run))
    cache = SharedCache(folder, peers, stats, faults)
    cache.places[Home.GRAPHS].node = folder  # Inductor's folder takes only real graphs.
    return cache, peers


def compile_kernel(key: EntryKey) -> Files:
    time.sleep(COMPILE_S * slowdown)
    return {"binary": random.Random(key.name).randbytes(KERNEL_BYTES)}


def need(cache: SharedCache, keys: Iterable[EntryKey]) -> None:
    for key in keys:
        cache.get_or_build(key, functools.partial(compile_kernel, key))


def tune(cache: SharedCache, peers: Peers, name: str, candidates: list[EntryKey]) -> None:
    agreed, stored = (EntryKey(name, "winner", kind) for kind in (EntryKind.AGREEMENT, EntryKind.WINNER))

    def time_candidates() -> Files:
        need(cache, candidates)
        return {"winner.json": b"0" * 2000}

    result = cache.get(agreed) or cache.get(stored)
    if not result:
        helps = peers.should_help(name)
        while helps and (taken := peers.count(f"tasks-{name}")) <= len(candidates):
            with contextlib.ExitStack() as scope:
                if build := cache.try_claim(candidates[taken - 1], scope):
                    build.publish(compile_kernel(build.key))
        result = cache.get_or_build(agreed, time_candidates)
    cache.replace(stored, result.files)
    need(cache, candidates[:1])


def lower(cache: SharedCache, peers: Peers, name: str) -> None:
    key = EntryKey(name, "graph", EntryKind.GRAPH)

    def generate_code() -> Files:
        time.sleep(LOWER_S * slowdown)
        return {"graph": random.Random(name).randbytes(GRAPH_BYTES)}

    with contextlib.ExitStack() as scope:
        if build := cache.try_claim(key, scope):
            files = generate_code()
            peers.count(name, 0)
            build.publish(files)
            return
    if cache.states([key]) == [State.CLAIMED]:
        peers.is_among_first(name, 1)
    with peers.without_grace():
        cache.get_or_build(key, generate_code)


def one_rank(plan: Plan, rank: int, together: Any) -> Counter[str]:
    root, stats = plan.folder / str(rank // RANKS_PER_NODE), Stats()
    client = store.StoreClient(store.RankInfo("127.0.0.1", plan.port, rank, plan.ranks), TIMEOUT_S)
    # Ranks that share a CPU must not take a slow peer for dead.
    wait_policy = WaitPolicy(TIMEOUT_S, lambda: TIMEOUT_S)
    session = Session(
        client,
        node_id=root.name,
        cpu_pool_id="",
        stack="",
        wait_policy=wait_policy,
        store_bytes=plan.store_bytes,
        run_dir=root / f".rank{rank}",
    )
    cache, peers = cache_for(root, f".rank{rank}", session.claims, stats)
    session.serve_node(lambda _: [], cache.encoded)
    together.wait()
    step_barrier = Barrier(client, "step")

    for graph in range(GRAPHS):
        lower(cache, peers, f"{GRAPH}{graph}")
    need(cache, plan.keys("eager"))

    def worker(number: int) -> Claims:
        claims = session.session_info().connect("", 0, plan.store_bytes)
        need(cache_for(root, f".worker{number}", claims, stats)[0], plan.keys("inductor")[number::WORKERS])
        return claims

    with ThreadPoolExecutor(WORKERS) as pool:
        workers = list(pool.map(worker, range(WORKERS if rank == 0 else 0)))
    need(cache, plan.keys("inductor"))
    for tuner in range(TUNERS):
        tune(cache, peers, f"winner-{tuner}", plan.keys("candidate")[tuner::TUNERS])

    session.post_figures(stats.counts())
    assert step_barrier.leave(TIMEOUT_S) is None
    session.all_figures()  # As when every rank prints the report.
    together.wait()
    together.wait()  # The parent reads the server's figures in between.
    session.close()
    for claims in workers:
        claims.client.close()
    return Counter(stats.counts())


def slow_the_clock(factor: float) -> None:
    """One core cannot run a thousand ranks in real time. So builds and the pauses between polls are made longer alike.

    Otherwise a build would take ten times its time while nodes polled at their real rate.
    """
    global slowdown
    slowdown = factor
    store.POLLS_PER_S /= factor
    store._LONGEST_NODE_INTERVAL_S *= factor
    store._WAKE_CHECK_S *= factor
    mirror._STALE_S *= factor
    node_cache._POLL_S *= factor
    node_cache._WRITE_POLL_S *= factor**2  # The lock's holder is slow as well, and polling it is costly.
    polls.time = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: time.sleep(seconds * factor))


def some_ranks(plan: Plan, ranks: range, processes: Any, results: Any) -> None:
    barrier.ABSENT_TIMEOUT_S = node_cache.WRITE_LOCK_S = TIMEOUT_S
    slow_the_clock(max(1, plan.ranks / RANKS_IN_REAL_TIME))
    Meter.install()
    together = threading.Barrier(len(ranks), action=processes.wait)

    def run(rank: int) -> Counter[str]:
        try:
            return one_rank(plan, rank, together)
        except Exception:
            processes.abort()  # The parent then fails too, and takes the other processes with it.
            logging.exception("rank %d failed", rank)
            os._exit(1)

    with ThreadPoolExecutor(len(ranks)) as pool:
        all_stats = list(pool.map(run, ranks))
    results.put((Meter.counts, sum(all_stats, Counter())))


def serve(ports: Any) -> None:
    ports.put((server := TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)).port)
    threading.Event().wait()
    del server


def measure(ranks: int, kernels: int, store_mb: float) -> dict[str, Any]:
    # Rank 0, for which all wait, does not have to compete for a GIL.
    shares = [range(1), *(range(at, min(at + RANKS_PER_PROCESS, ranks)) for at in range(1, ranks, RANKS_PER_PROCESS))]
    results, together = FORK.Queue(), FORK.Barrier(len(shares) + 1, timeout=3600)
    (host := FORK.Process(target=serve, args=(results,), daemon=True)).start()
    port, server, cpus = results.get(), psutil.Process(host.pid), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        plan = Plan(ranks, kernels, int(store_mb * 1e6), port, Path(folder))
        children = [
            FORK.Process(target=some_ranks, args=(plan, share, together, results), daemon=True) for share in shares
        ]
        other = TCPStore("127.0.0.1", port, wait_for_workers=False)
        idle_rss, idle_sockets = server.memory_info().rss, len(server.net_connections())
        os.sched_setaffinity(0, cpus[1:] or cpus)
        for process in children:
            process.start()
        # The store and its other client get a core to themselves, as they would on a real host.
        for thread in (0, *(thread.id for thread in server.threads())):
            os.sched_setaffinity(thread, cpus[:1])
        together.wait()
        started, cpu_s = time.monotonic(), sum(server.cpu_times()[:2])
        latencies, peak_rss = [], 0
        while together.n_waiting < len(children) and all(process.is_alive() for process in children):
            before = time.perf_counter()
            other.check(["heartbeat"])
            latencies.append(1e3 * (time.perf_counter() - before))
            peak_rss = max(peak_rss, server.memory_info().rss)
            time.sleep(0.02 * max(1, ranks / RANKS_IN_REAL_TIME))  # Its requests count in the store's CPU time too.
        together.wait()
        seconds, cpu_s = time.monotonic() - started, sum(server.cpu_times()[:2]) - cpu_s
        connections = len(server.net_connections()) - idle_sockets
        held = sum(len(key) + len(other.compare_set(key, "?", "?")) for key in other.list_keys())
        together.wait()
        counts, stats = (sum(each, Counter()) for each in zip(*(results.get() for _ in children), strict=True))
        for process in children:
            process.join()
    host.kill()
    os.sched_setaffinity(0, cpus)
    nodes = math.ceil(ranks / RANKS_PER_NODE)
    total = lambda what: sum(count for (_, kind), count in counts.items() if kind == what)  # noqa: E731
    return {
        "ranks": ranks,
        "store limit MB": store_mb,
        "compiles": stats["compiled"],
        "graphs lowered": stats["lowered"],
        "tunings": stats["tuned"],
        "fallbacks": stats["fallbacks"],
        "connections per rank": round(connections / ranks, 2),
        "requests per rank": round(total("requests") / ranks),
        "requests per entry and node": round(total("requests") / plan.entries_per_node / nodes, 2),
        "kB per rank": round(total("bytes") / ranks / 1e3),
        "most fetches of an entry by a node": max((n for (_, kind), n in counts.items() if "/" in kind), default=0),
        "held in the store MB": round(held / 1e6, 1),
        "growth of the store's process MB": round((peak_rss - idle_rss) / 1e6, 1),
        "store CPU s": round(cpu_s, 1),
        "the same, times 16,384 / ranks": round(cpu_s * 16_384 / ranks),
        "other client median ms": round(statistics.median(latencies), 2),
        "other client p99 ms": round(statistics.quantiles(latencies, n=100)[-1], 2),
        "wall s": round(seconds),
    }


def cost_when_busy(clients: int = 64, requests: int = 1000) -> dict[str, Any]:
    """The store's CPU time to send one kernel, while requests keep coming. An idle store takes more."""
    ports = FORK.Queue()
    (host := FORK.Process(target=serve, args=(ports,), daemon=True)).start()
    port, server, cpus = ports.get(), psutil.Process(host.pid), sorted(os.sched_getaffinity(0))
    for thread in server.threads():
        os.sched_setaffinity(thread.id, cpus[:1])
    os.sched_setaffinity(0, cpus[1:] or cpus)
    connections = [store.StoreConnection(store.RankInfo("127.0.0.1", port, 0, 1), TIMEOUT_S) for _ in range(clients)]
    for number in range(300):
        connections[0].set(str(number), random.randbytes(KERNEL_BYTES))

    def fetch(connection: store.StoreConnection) -> None:
        for _ in range(requests):
            connection.read(str(random.randrange(300)))

    started, cpu_s = time.monotonic(), sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(fetch, connections))
    seconds, cpu_s = time.monotonic() - started, sum(server.cpu_times()[:2]) - cpu_s
    host.kill()
    os.sched_setaffinity(0, cpus)
    return {
        "requests a second": round(clients * requests / seconds),
        "us a request": round(1e6 * cpu_s / clients / requests),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[8, 128, 1024])
    parser.add_argument("--kernels", type=int, default=300)
    parser.add_argument("--store-limit-mb", type=float, default=512)
    arguments = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch looks up a name for each connection, even on loopback.
    logging.getLogger("compile_once").setLevel(logging.WARNING)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for ranks in arguments.ranks:
        print(json.dumps(measure(ranks, arguments.kernels, arguments.store_limit_mb)), flush=True)
    print(json.dumps(cost_when_busy()))


if __name__ == "__main__":
    main()
