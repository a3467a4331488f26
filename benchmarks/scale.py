"""Drives the real exchange against a real TCPStore, with many simulated ranks. It needs no GPU.

A rank is a thread with its own session and connection, and a node is eight of them with one cache folder. A compile is
a pause, and a kernel is random bytes. Requests and bytes are counted at each client; the rest is read off the server.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import TCPStore

from compile_once.core.cache import node
from compile_once.core.cache.node import Entry
from compile_once.core.cache.usage import Usage
from compile_once.core.exchange import barrier
from compile_once.core.exchange import link as links
from compile_once.core.exchange.barrier import Visit
from compile_once.core.exchange.claims import Claims
from compile_once.core.exchange.patience import Patience
from compile_once.core.exchange.session import Session
from compile_once.core.faults import Faults
from compile_once.core.items import JOB_ONLY, Item, Kind
from compile_once.core.supply import JobSupply, Supply
from compile_once.core.tally import Tally

RANKS_PER_NODE = 8
RANKS_PER_PROCESS = 64
WORKERS = 16  # Inductor's, which by default only rank 0 starts.
TUNERS = 4
COMPILE_S = 0.3
KERNEL_BYTES = 30_000
PATIENCE_S = 3000.0
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Plan:
    ranks: int
    kernels: int
    store_bytes: int
    port: int
    folder: Path

    def items(self, kind: str) -> list[Item]:
        """A third each are eager kernels, Inductor's kernels and autotune candidates."""
        return [Item(f"{kind}-{number}", kind, Kind.KERNEL) for number in range(self.kernels // 3)]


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
        stock = links.Keys.__init__

        def connect(keys: Any, seat: links.Seat, *rest: Any) -> None:
            stock(keys, seat, *rest)
            keys._client = cls(keys._client, seat.rank)
            keys._send_compare_set = keys._client.compare_set

        def polls(link: links.Link, *wake: Any) -> Iterator[float]:
            for number, now in enumerate(stock_polls(link, *wake)):
                with cls.lock:
                    cls.counts[link.seat.rank, "polls"] += number > 0
                yield now

        stock_polls = links.Link.polls
        links.Keys.__init__, links.Link.polls = connect, polls


def supply_for(root: Path, run: str, claims: Claims, tally: Tally, kind: type[Supply] = Supply) -> Supply:
    (root / run).mkdir(parents=True)
    parts = {"faults": Faults(strict=True), "for_peers": dict, "since": 0, "usage": Usage(root, root / run)}
    return kind(root, root / run, tally=tally, peers=lambda: claims, wait_timeout_s=lambda: PATIENCE_S, **parts)


def settle(item: Item, outcome: Any) -> None:
    if outcome and not isinstance(outcome, Entry):
        time.sleep(COMPILE_S)
        outcome.finish({"binary": random.Random(item.name).randbytes(KERNEL_BYTES)})


def one_rank(plan: Plan, rank: int, together: Any) -> Counter[str]:
    root, tally = plan.folder / str(rank // RANKS_PER_NODE), Tally()
    link = links.Link(links.Seat("127.0.0.1", plan.port, rank, plan.ranks), PATIENCE_S)
    patience = Patience(PATIENCE_S, lambda: PATIENCE_S)  # Ranks that share a CPU must not take a slow peer for dead.
    session = Session(
        link, node_id=root.name, cpu_pool_id="", stack="", patience=patience, store_bytes=plan.store_bytes
    )
    supply = supply_for(root, f".rank{rank}", session.claims, tally)
    session.serve_node(list, supply.encoded)
    together.wait()
    visit = Visit(link, "step")

    for item in plan.items("eager"):
        settle(item, supply.obtain(item))

    def worker(number: int) -> Claims:
        claims = session.worker_pass().connect("", 0, plan.store_bytes)
        own = supply_for(root, f".worker{number}", claims, tally)
        for item in plan.items("inductor")[number::WORKERS]:
            settle(item, own.obtain(item))
        return claims

    with ThreadPoolExecutor(WORKERS) as pool:
        workers = list(pool.map(worker, range(WORKERS if rank == 0 else 0)))
    for item in plan.items("inductor"):
        settle(item, supply.obtain(item))

    agreements = supply_for(root / f".rank{rank}", "agreements", session.claims, tally, JobSupply)
    for tuner in range(TUNERS):
        candidates = plan.items("candidate")[tuner::TUNERS]
        agreed, stored = (Item(f"{prefix}{tuner}", "winner", Kind.WINNER) for prefix in (JOB_ONLY, "winner-"))
        if not (verdict := agreements.find(agreed) or supply.find(stored)):
            for item in candidates if supply.enlist(agreed) else ():
                settle(item, supply.try_build(item))
            if not isinstance(verdict := agreements.obtain(agreed), Entry):
                for item in candidates:
                    settle(item, supply.obtain(item))
                verdict = verdict.finish({"winner.json": b"0" * 2000})
        supply.replace(stored, verdict.files)
        settle(candidates[0], supply.obtain(candidates[0]))

    session.post_figures(tally.counts())
    assert visit.leave(PATIENCE_S) is None
    session.all_figures()  # As when every rank prints the report.
    together.wait()
    together.wait()  # The parent reads the server's figures in between.
    session.stop_serving()
    for claims in (*workers, session.claims):
        claims.link.close()
    return Counter(tally.counts())


def some_ranks(plan: Plan, ranks: range, processes: Any, results: Any) -> None:
    barrier.ABSENT_S = node.WRITE_LOCK_S = PATIENCE_S
    # A thousand threads that look at their node's disk as often as a rank does would leave no CPU for anything else.
    node._POLL_S = links._GLANCE_S = max(links._GLANCE_S, plan.ranks / 2000)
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
        tallies = list(pool.map(run, ranks))
    results.put((Meter.counts, sum(tallies, Counter())))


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
        crowd = [
            FORK.Process(target=some_ranks, args=(plan, share, together, results), daemon=True) for share in shares
        ]
        other = TCPStore("127.0.0.1", port, wait_for_workers=False)
        idle_rss, idle_sockets = server.memory_info().rss, len(server.net_connections())
        os.sched_setaffinity(0, cpus[1:] or cpus)
        for process in crowd:
            process.start()
        # The store and its other client get a core to themselves, as they would on a real host.
        for thread in (0, *(thread.id for thread in server.threads())):
            os.sched_setaffinity(thread, cpus[:1])
        together.wait()
        started, cpu_s = time.monotonic(), sum(server.cpu_times()[:2])
        latencies, peak_rss = [], 0
        while together.n_waiting < len(crowd) and all(process.is_alive() for process in crowd):
            before = time.perf_counter()
            other.check(["heartbeat"])
            latencies.append(1e3 * (time.perf_counter() - before))
            peak_rss = max(peak_rss, server.memory_info().rss)
            time.sleep(0.02)
        together.wait()
        seconds, cpu_s = time.monotonic() - started, sum(server.cpu_times()[:2]) - cpu_s
        connections = len(server.net_connections()) - idle_sockets
        held = sum(len(key) + len(other.compare_set(key, "?", "?")) for key in other.list_keys())
        together.wait()
        counts, tally = (sum(each, Counter()) for each in zip(*(results.get() for _ in crowd), strict=True))
        for process in crowd:
            process.join()
    host.kill()
    os.sched_setaffinity(0, cpus)
    total = lambda what: sum(count for (_, kind), count in counts.items() if kind == what)  # noqa: E731
    return {
        "ranks": ranks,
        "store limit MB": store_mb,
        "compiles": tally["compiled"],
        "fallbacks": tally["fallbacks"],
        "connections per rank": round(connections / ranks, 2),
        "requests per rank": round(total("requests") / ranks),
        "repeated polls per rank": round(total("polls") / ranks),
        "kB per rank": round(total("bytes") / ranks / 1e3),
        "most fetches of an entry by a node": max((n for (_, kind), n in counts.items() if "/" in kind), default=0),
        "held in the store MB": round(held / 1e6, 1),
        "growth of the store's process MB": round((peak_rss - idle_rss) / 1e6, 1),
        "store CPU s": round(cpu_s, 1),
        "other client median ms": round(statistics.median(latencies), 2),
        "other client p99 ms": round(statistics.quantiles(latencies, n=100)[-1], 2),
        "wall s": round(seconds),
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


if __name__ == "__main__":
    main()
