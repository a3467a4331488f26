"""Measures what a 100 MB kernel costs the rank that compiles and publishes it, beside stock. It needs no GPU.

The compiler's last stage is replaced by one that returns the bytes. The store is in this process, as under torchrun.
"""

import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import triton
import triton.language as tl
from torch.distributed import TCPStore
from triton.backends.compiler import GPUTarget

import compile_once
from compile_once.core import activation  # noqa: F401 (Imports are not measured.)

MEGABYTES, RUNS = 100, 5
FORK = multiprocessing.get_context("fork")


@triton.jit
def put(x):  # noqa: ANN001, ANN201
    tl.store(x, 1)


def compile_one(megabyte: bytes, count: int) -> None:
    Path(os.environ["TRITON_CACHE_DIR"], "piece").write_bytes(megabyte)

    def binary(_: Any, metadata: dict[str, Any]) -> bytes:
        metadata.update(name="put", shared=0)
        return Path(os.environ["TRITON_CACHE_DIR"], "piece").read_bytes() * count

    def add_stages(_: Any, stages: dict[str, Any], *rest: Any) -> None:
        stages.update(ttir=lambda module, metadata: module, cubin=binary)

    triton.backends.backends["nvidia"].compiler.add_stages = add_stages
    triton.compile(triton.compiler.ASTSource(put, {"x": "*fp32"}), GPUTarget("cuda", 90, 32), {"num_warps": count % 3})


def owner(megabyte: bytes, is_stock: bool, port: int, results: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", WORLD_SIZE="2")
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # The default. Triton 3.9 warns where it is unset.
        compile_once.activate(disable=is_stock, strict=True)
        compile_one(b"small", 2)
        cpu_s, resident = time.process_time(), psutil.Process().memory_info().rss
        compile_one(megabyte, MEGABYTES)
        results.put((time.process_time() - cpu_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident))


def measure(megabyte: bytes, *, is_stock: bool) -> str:
    results, rows = FORK.SimpleQueue(), []
    for _ in range(RUNS):
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        process = FORK.Process(target=owner, args=(megabyte, is_stock, store.port, results))
        process.start()
        process.join()
        assert process.exitcode == 0
        rows.append(results.get())
    cpu_s, peak = map(statistics.median, zip(*rows, strict=True))
    return f"{cpu_s:.2f} | {peak / 1e6:.0f}"


def main() -> None:
    dice = random.Random(0)
    words = [dice.randbytes(8) for _ in range(500)]
    contents = {"Random bytes": dice.randbytes(10**6), "Like code": b"".join(dice.choices(words, k=10**6 // 8))}
    print("| Content | Stock, CPU s | Its peak, MB | compile-once, CPU s | Its peak, MB |\n|---|--:|--:|--:|--:|")
    for name, megabyte in contents.items():
        print(f"| {name} | {measure(megabyte, is_stock=True)} | {measure(megabyte, is_stock=False)} |")


if __name__ == "__main__":
    main()
