"""Measures fla's TileLang kernels and FlashAttention-4 on 4 ranks and 2 nodes, beside stock. It needs no GPU.

    .venvs/kernels/bin/python benchmarks/other_compilers.py [tilelang] [flash_attention]

Each rank is a process, and each node a set of empty cache folders. Kernels are compiled for sm_90a, and not launched.
A measurement runs from when all ranks have imported everything, until each has its kernels. CPU time includes children.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS, NODES, RUNS = 4, 2, 3
FOR_HOPPER = {
    "TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_90a"}',
    "CUTE_DSL_ARCH": "sm_90a",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
}


def tilelang() -> Callable[[], object]:
    """The backward kernel of gated DeltaNet, and the two of hyper-connections."""
    from fla.ops.common.backends.tilelang import _build_chunk_bwd_dqkwg_kernel
    from fla.ops.hc.tilelang import hc_pre_bwd_kernel, hc_pre_fwd_kernel

    def compile_all() -> None:
        sizes = {"B": 2, "H": 16, "HV": 16, "K": 128, "V": 128, "BT": 64, "BK": 64, "BV": 64, "NK": 2}
        switches = {"USE_G": True, "USE_DW": True, "STATE_V_FIRST": False, "IS_VARLEN": False}
        _build_chunk_bwd_dqkwg_kernel(**sizes, **switches, hD1=128, hD2=128, dtype_str="bfloat16", num_warps=4)
        for kernel in (hc_pre_fwd_kernel, hc_pre_bwd_kernel):
            kernel(4096, 4, 2048, "bfloat16", "float32", 1024)

    return compile_all


def flash_attention() -> Callable[[], object]:
    """The four kernels of a causal forward and backward pass, with heads of 128 in bf16."""
    import torch
    from flash_attn.cute import interface

    with (fake := torch._subclasses.FakeTensorMode()):
        q, k, v = (torch.empty(2, 2048, 16, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3))

    def compile_all() -> None:
        with fake:
            out, lse = interface._flash_attn_fwd(q, k, v, causal=True, return_lse=True)[:2]
            interface._flash_attn_bwd(q, k, v, out, torch.empty_like(out), lse, 128**-0.5, causal=True)

    return compile_all


WORKLOADS = {each.__name__: each for each in (tilelang, flash_attention)}


def run_rank(workload: str, result: str) -> None:
    import torch.distributed as dist

    import compile_once

    with compile_once.activate(strict=True):
        compile_all = WORKLOADS[workload]()
        dist.init_process_group("gloo")
        dist.barrier()
        cpu_s, started = sum(os.times()[:4]), time.monotonic()
        compile_all()
        Path(result).write_text(json.dumps([sum(os.times()[:4]) - cpu_s, time.monotonic() - started]))
        dist.barrier()


def run_job(workload: str, settings: dict[str, str]) -> tuple[float, float]:
    """On new nodes. Returns the CPU seconds of all ranks, and the wall seconds of the slowest."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        results, ranks = [Path(folder, f"result{rank}") for rank in range(RANKS)], []
        for rank, result in enumerate(results):
            (node := Path(folder, f"node{rank * NODES // RANKS}")).mkdir(exist_ok=True)
            env = {"PATH": os.environ["PATH"], "HOME": str(node), "TMPDIR": str(node), "GLOO_SOCKET_IFNAME": "lo"}
            env |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            command = [sys.executable, __file__, "--rank", workload, str(result)]
            with (node / f"log{rank}").open("w") as log:
                ranks.append(subprocess.Popen(command, env=env | FOR_HOPPER | settings, stdout=log, stderr=log))
        if any([rank.wait() for rank in ranks]):  # noqa: C419 (Every rank is waited for.)
            sys.exit("".join(log.read_text() for log in Path(folder).glob("*/log*")))
        cpu_s, wall_s = zip(*(json.loads(result.read_text()) for result in results), strict=True)
    return sum(cpu_s), max(wall_s)


def main(workloads: list[str]) -> None:
    for workload in workloads or WORKLOADS:
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as archive:
                modes = {"COMPILE_ONCE_DISABLE": "1"}, *[{"COMPILE_ONCE_ARCHIVE": archive}] * 2
                runs.append([run_job(workload, settings) for settings in modes])
        for name, results in zip(("stock", "cold", "new nodes"), zip(*runs, strict=True), strict=True):
            cpu_s, wall_s = map(statistics.median, zip(*results, strict=True))
            print(f"{workload}, {name}: {cpu_s:.1f} CPU s, {wall_s:.1f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(*sys.argv[2:])
    else:
        main(sys.argv[1:])
