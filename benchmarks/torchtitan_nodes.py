"""Measures the first step of unedited torchtitan on real NCCL, with and without compile-once.

Each node is a torchrun with one rank, on cores and cache folders of its own. All share one GPU, which NCCL allows
because each has its own NCCL_HOSTID. The model is DeepSeek-V3's debug model, with flex attention, under FSDP2.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from importlib import util
from pathlib import Path
from typing import Any

MODES = ("stock", "once", "archive")
TRAINING = {
    "model.name": "deepseek_v3",
    "model.flavor": "debugmodel_flex_attn",
    "training.steps": 3,
    "training.local_batch_size": 2,
    "training.seq_len": 1024,
    "lr_scheduler.warmup_steps": 1,
    "activation_checkpoint.mode": "none",
    "metrics.log_freq": 1,
    "debug.seed": 1,
}
LIMIT_S = 300


def write_corpus(folder: Path) -> None:
    """Random sentences over made-up words, and a tokenizer for them, so that nothing is downloaded."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, dice = [f"word{number}" for number in range(2000)], random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "data").mkdir()
    with (folder / "data/data.json").open("w") as rows:
        for _ in range(800):
            print(json.dumps({"text": " ".join(dice.choices(words, k=dice.randint(50, 900)))}), file=rows)


def write_counting_ptxas(folder: Path) -> None:
    """Counts compiles at the assembler, in ranks and workers alike, with no change to the program."""
    spec = util.find_spec("triton")
    assert spec and spec.origin
    real = shlex.quote(str(Path(spec.origin).parent / "backends/nvidia/bin/ptxas"))
    (folder / "ptxas").write_text(f'#!/bin/sh\n[ "$1" = --version ] || echo >> "$0.log"\nexec {real} "$@"\n')
    (folder / "ptxas").chmod(0o755)


def start_node(node: int, mode: str, folder: Path, port: int, options: argparse.Namespace) -> subprocess.Popen[bytes]:
    cores = sorted(os.sched_getaffinity(0))[node * options.cores :][: options.cores]
    own = folder / f"node{node}"
    variables = {
        "NCCL_HOSTID": own.name,
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TRITON_PTXAS_PATH": str(folder / "ptxas"),
        "TRITON_CACHE_DIR": str(own / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor"),
        "CUDA_CACHE_PATH": str(own / "cuda"),
        "HF_HOME": str(own / "datasets"),
    }
    if mode == "archive":
        variables["COMPILE_ONCE_ARCHIVE"] = str(folder / "archive")
    shutil.rmtree(own, ignore_errors=True)
    paths = {"model.hf_assets_path": folder, "training.dataset_path": folder / "data", "job.dump_folder": own / "dump"}
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, "-m", "torch.distributed.run"]
    command += [f"--nnodes={options.nodes}", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [*["-m", "compile_once", "run"] * (mode != "stock"), "-m", "torchtitan.train"]
    command += [f"--{name}={value}" for name, value in (TRAINING | paths).items()]
    command += ["--metrics.disable_color_printing", *["--compile.enable"] * options.compile]
    with (folder / f"log{node}").open("w") as log:
        return subprocess.Popen(command, env=os.environ | variables, cwd=folder, stdout=log, stderr=log)


def measure(mode: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "ptxas.log").write_bytes(b"")
    nodes, deadline = [], time.monotonic() + LIMIT_S
    try:
        nodes += (start_node(node, mode, folder, port, options) for node in range(options.nodes))
        while None in (codes := [node.poll() for node in nodes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        for node in nodes:
            with contextlib.suppress(ProcessLookupError):
                node.send_signal(signal.SIGTERM)  # torchrun then ends its rank.
        for node in nodes:
            node.wait()
    logs = [(folder / f"log{node}").read_text(errors="replace") for node in range(options.nodes)]
    if options.verbose or set(codes) != {0}:
        print(*logs, sep="\n", file=sys.stderr)
    if set(codes) != {0}:
        raise SystemExit(f"the nodes ended with {codes}")
    return {
        "mode": mode,
        "compile": options.compile,
        "wall_s": (_time_of(r"step: +1 ", logs[0]) - _time_of("Training starts", logs[0])).total_seconds(),
        "compiles": len((folder / "ptxas.log").read_bytes()),
        "not_shared": sorted(set(re.findall(r"(?:not shared|traces graphs again), as ([^;\n]*)", logs[0]))),
        "losses": re.findall(r"loss: +(\S+)", logs[0]),
    }


def _time_of(message: str, log: str) -> datetime:
    return datetime.fromisoformat(re.findall(rf"(\d{{4}}-\d\d-\d\d [\d:]+,\d+) .*{message}", log)[0].replace(",", "."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=MODES, help="each starts on new nodes; runs of archive share one")
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--cores", type=int, default=4, help="for each node")
    parser.add_argument("--compile", action="store_true", help="compile every block, and not only flex attention")
    parser.add_argument("--verbose", action="store_true", help="show the nodes' logs")
    options = parser.parse_args()
    if not 0 < options.nodes * options.cores <= (usable := len(os.sched_getaffinity(0))) or options.cores < 1:
        parser.error(f"--nodes {options.nodes} --cores {options.cores}: expected 1 to {usable} cores in all")
    with tempfile.TemporaryDirectory() as name:
        write_corpus(folder := Path(name))
        write_counting_ptxas(folder)
        for mode in options.modes:
            print(json.dumps(measure(mode, folder, options)), flush=True)


if __name__ == "__main__":
    main()
