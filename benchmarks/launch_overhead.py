"""Measures the host's time to launch a known kernel, with and without compile-once, and the store traffic meanwhile.

The two alternate in one process. Timings this short are noisy, so the function calls of a launch are counted too.

torchrun --standalone --nproc-per-node 2 benchmarks/launch_overhead.py
"""

import logging
import os
import statistics
import struct
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from socket import AF_INET6, IPPROTO_TCP, SOCK_STREAM, TCP_INFO, fromfd

import psutil
import torch
import torch.distributed as dist

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / "examples")]

import compile_once
import meters

ROUNDS = 60
BATCHES = 10
LAUNCHES = 100
_SEGMENTS_OUT = 136  # The offset of tcpi_segs_out in Linux's struct tcp_info.


def packets_to_store() -> int:
    """As the kernel counts them, on every connection of this process to the store."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == int(os.environ["MASTER_PORT"]):
            with fromfd(connection.fd, AF_INET6, SOCK_STREAM) as duplicate:
                total += struct.unpack_from("I", duplicate.getsockopt(IPPROTO_TCP, TCP_INFO, 256), _SEGMENTS_OUT)[0]
    return total


def microseconds(launch: Callable[[], object]) -> float:
    meters.synchronize()
    started = time.perf_counter()
    for _ in range(LAUNCHES):
        launch()
    return (time.perf_counter() - started) / LAUNCHES * 1e6


def calls(launch: Callable[[], object]) -> int:
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    launch()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def measure() -> None:
    from toy_model import ON_GPU, kernels

    x, out = (torch.ones(64, 64, device="cuda" if ON_GPU else "cpu") for _ in range(2))
    launches = {
        "plain": lambda: kernels.relu[(1,)](x, out, out, 256, TRAINING=False, BLOCK=256),
        "tuned": lambda: kernels.matmul[(1, 1)](x, x, out, 64, 64, 64),
    }
    times, counts, packets = defaultdict(list), {}, 0
    for library in (True, False) * ROUNDS:
        with compile_once.activate(disable=not library) as job:
            with job.barrier("warm"):
                for launch in launches.values():
                    launch()
            dist.barrier()
            if dist.get_rank() == 0:
                time.sleep(0.05)  # The barrier's last messages are acknowledged.
                before = packets_to_store()
                for name, launch in launches.items():
                    times[name, library] += [microseconds(launch) for _ in range(BATCHES)]
                    counts[name, library] = calls(launch)
                packets += packets_to_store() - before
            dist.barrier()
    if dist.get_rank() == 0:
        for name in launches:
            for which, pick in (("fastest", min), ("median", statistics.median)):
                stock, ours = (pick(times[name, library]) for library in (False, True))
                print(f"{name}, {which} batch: stock {stock:.2f} us, compile-once {ours:.2f} us, {ours / stock:.3f}x")
            print(f"{name}, function calls: stock {counts[name, False]}, compile-once {counts[name, True]}")
        print(f"packets to the store during {2 * ROUNDS * BATCHES * LAUNCHES} launches with compile-once: {packets}")


if __name__ == "__main__":
    logging.getLogger("compile_once").setLevel("WARNING")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        dist.init_process_group("gloo")
        measure()
        dist.destroy_process_group()
