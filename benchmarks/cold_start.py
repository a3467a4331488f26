"""Measures the time to the end of the first training step, with and without compile-once.

A run is WORKLOAD:MODE:RANKS, from fresh cache folders. With `:warm` after it, it reuses those of the last run of the
same workload, mode and size; in the mode `archive`, only its archive. With no runs given, the whole suite runs: over
an hour on one GPU and 16 cores.

Rank N has `cuda:N`. On a machine with too few GPUs, a preloaded library shows the first as many.
"""

import argparse
import contextlib
import json
import logging
import math
import multiprocessing
import multiprocessing.connection
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent / "examples"), str(HERE.parent / "tests")]
os.environ.update(OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1", GLOO_SOCKET_IFNAME="lo")

import torch

import compile_log
import one_rank
import summary
from rig import several_devices
from workloads import WORKLOADS

_BASELINES = ("stock", "once", "per-rank", "rank0-first")
SUITE = [
    *("gla:stock:1", "gla:stock:1:warm", "gla:once:8", "gla:warmup:8", "gla:warmup:1"),
    *("gla:background:8", "gla:background:1", "deltanet:stock:1", "deltanet:once:8", "deltanet:warmup:8"),
    *(f"{workload}:{mode}:1" for workload in ("matmul", "attention") for mode in ("full-timing", "once")),
    *("gla:warmup:1:warm", "retention:stock:1", "retention:once:8", "retention:warmup:8"),
    *(f"{workload}:{mode}:8" for workload in ("gpt2", "liger") for mode in _BASELINES * 3),
    *("gpt2:stock:8:warm", "gpt2:once:8:warm") * 3,
    *("llama:stock:8", "llama:once:8", "llama:stock:8:warm", "llama:once:8:warm") * 3,
    *("llama-ddp:stock:8", "llama-ddp:once:8") * 3,
    *(f"{workload}:{run}" for workload in ("llama-tuned", "resnet", "resnet-fp32") for run in ("stock:1", "once:8")),
    *("gla:archive:8", "gla:archive:8:warm", "gpt2:archive:8", *["gpt2:archive:8:warm"] * 3),
]


class Run(NamedTuple):
    workload: str
    mode: str
    ranks: int
    warm: bool

    @classmethod
    def parse(cls, text: str) -> "Run":
        workload, mode, ranks, *rest = [*text.split(":"), "", ""][: max(3, text.count(":") + 1)]
        is_sized = ranks.isdecimal() and 0 < int(ranks) <= 64
        if workload not in WORKLOADS or mode not in one_rank.MODES or not is_sized or rest not in ([], ["warm"]):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not WORKLOAD:MODE:RANKS[:warm], as in gla:once:8. "
                f"Workloads: {', '.join(WORKLOADS)}. Modes: {', '.join(one_rank.MODES)}. Ranks: 1 to 64."
            )
        return cls(workload, mode, int(ranks), bool(rest))


def measure(run: Run, caches: Path, *, profile: bool, timeout_s: float) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        for rank in range(run.ranks):
            cache = caches / str(rank if one_rank.MODES[run.mode].folder_per_rank else 0)
            variables = {"RANK": rank, "NODE_RANK": 0, "LOCAL_RANK": rank, "WORLD_SIZE": run.ranks}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, compile_log.VARIABLE: folder / "compiles"}
            variables |= {"TRITON_CACHE_DIR": cache / "triton", "TORCHINDUCTOR_CACHE_DIR": cache / "inductor"}
            variables["CUDA_CACHE_PATH"] = cache / "cuda"  # For the attention kernels that cuDNN compiles.
            if one_rank.MODES[run.mode].archived:
                variables["COMPILE_ONCE_ARCHIVE"] = caches / "archive"
                shutil.rmtree(cache, ignore_errors=True)
            text = {name: str(value) for name, value in variables.items()}
            arguments = (run.workload, run.mode, rank, text, folder / str(rank), profile)
            processes.append(multiprocessing.get_context("fork").Process(target=one_rank.main, args=arguments))
        _run_to_end(processes, timeout_s)
        ranks = [json.loads((folder / str(rank)).read_text()) for rank in range(run.ranks)]
        compiles = compile_log.read(folder / "compiles")
    keys = {key for rank in ranks for key in rank["winners"]}
    choices = {key: [rank["winners"].get(key) for rank in ranks] for key in keys}
    split = {key: chosen for key, chosen in choices.items() if len(set(chosen)) > 1}
    logging.getLogger("compile_once").debug("winners that differ by rank: %s", split)
    return run._asdict() | {
        "wall_s": max(rank["wall_s"] for rank in ranks),
        **({"tuned_s": max(rank["tuned_s"] for rank in ranks)} if "tuned_s" in ranks[0] else {}),
        **{name: sum(rank[name] for rank in ranks) for name in ("cpu_s", "processes", "memory_gb")},
        "compiles": len(compiles),
        "distinct": len({each.key for each in compiles}),
        "tuning_keys": len(keys),
        "split_keys": len(split),
        "programs": len({rank["program"] for rank in ranks}) if ranks[0]["program"] else None,
        "losses": sorted({rank["loss"] for rank in ranks}),
        "step_ms": ranks[0].get("step_ms"),
    }


def _is_profiled(run: Run, earlier: list[Run]) -> bool:
    """A later step takes seconds to profile, and depends only on how the winners were chosen."""
    return not run.warm and run not in earlier and not one_rank.MODES[run.mode].folder_per_rank


def _run_to_end(processes: list[Any], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    try:
        for process in processes:
            process.start()
        while alive := [process.sentinel for process in processes if process.exitcode is None]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"it did not end within {timeout_s:g} s")
            multiprocessing.connection.wait(alive, 0.1)
            if any(process.exitcode for process in processes):
                raise RuntimeError(f"a rank failed: exit codes {[process.exitcode for process in processes]}")
    finally:
        for process in filter(lambda each: each.pid, processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # It may not have its own group yet.
            process.join()


def preload(runs: list[Run]) -> None:
    """Ranks are forked from this process, so imports, which are not measured, are paid for once."""
    import torch._dynamo  # noqa: F401

    if any(run.workload.startswith(("gpt2", "liger", "llama")) for run in runs):
        from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric", "lightning_utilities"):
        logging.getLogger(name).setLevel(logging.ERROR)


def machine() -> dict[str, Any]:
    versions = {}
    for package in ("torch", "triton", "lightning", "fla-core", "liger-kernel", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = os.popen("nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null").readline().strip()
    return {"gpu": gpu, "cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), **versions}


def _run_again_with(devices: int) -> int:
    if "TEST_DEVICES" in os.environ:
        raise SystemExit(f"{os.environ['LD_PRELOAD']} did not show the GPU as {devices} devices. It needs CUDA 13.")
    with tempfile.TemporaryDirectory() as folder:
        variables = several_devices.build(Path(folder), devices)
        return subprocess.run([sys.executable, *sys.argv], env=os.environ | variables, check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Run.parse, default=list(map(Run.parse, SUITE)))
    parser.add_argument("--results", type=Path, help="a JSON-lines file to which each run is added")
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds after which a run is given up")
    parser.add_argument("--verbose", action="store_true", help="log where each tuning spends its time")
    options = parser.parse_args()
    if options.verbose:
        logging.getLogger("compile_once").setLevel(logging.DEBUG)
        logging.getLogger("compile_once").addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for number, run in enumerate(options.runs):
        if run.warm and run._replace(warm=False) not in options.runs[:number]:
            parser.error(f"a warm run needs {run.workload}:{run.mode}:{run.ranks} before it, to fill its folders")
    if 0 < torch.cuda.device_count() < (devices := max(run.ranks for run in options.runs)):
        return _run_again_with(devices)
    preload(options.runs)
    rows, caches, failures = [], {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for number, run in enumerate(options.runs):
            if not run.warm:
                caches[run[:3]] = Path(scratch, str(number))
            try:
                profile = _is_profiled(run, options.runs[:number])
                row = measure(run, caches[run[:3]], profile=profile, timeout_s=options.timeout)
            except RuntimeError as error:
                failures.append(f"{run}: {error}")
                continue
            rows.append(row | {"machine": machine()})
            print(json.dumps(row), flush=True)
            if options.results:
                with options.results.open("a") as results:
                    results.write(json.dumps(rows[-1]) + "\n")
    failures += summary.broken_promises(rows)
    print(summary.tables(rows), *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
