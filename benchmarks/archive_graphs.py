"""What it costs to archive many graphs, and to start from them. It needs no GPU: the graphs are matrix products.

A job meets new graphs one by one, and writes to the archive after each, as evaluations on new shapes do. A second job
then loads them all into an empty cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import compile_once


def one_job(folder: Path, graphs: int) -> None:
    import torch
    from torch._dynamo.utils import counters

    archive, uploaded = folder / "archive", []

    def note_upload(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and str(arguments[1]).startswith(f"{archive}/"):
            uploaded.append(os.path.getsize(arguments[0]))

    sys.addaudithook(note_upload)
    torch.compile(lambda x: x.t() @ x)(torch.ones(1, 1))  # Imports are not measured.
    counters.clear()
    with tempfile.TemporaryDirectory() as cache, compile_once.activate(cache_dir=cache, archive=archive) as job:
        started, on_this_thread, on_all = time.perf_counter(), time.thread_time(), time.process_time()
        for size in range(2, 2 + graphs):
            torch._dynamo.reset_code_caches()
            with job.step("eval", size, first=True):
                torch.compile(lambda x: x @ x, dynamic=False)(torch.ones(size, size))
        job.close()
        figures = {
            "s": time.perf_counter() - started,
            "CPU s of other threads": time.process_time() - on_all - (time.thread_time() - on_this_thread),
            "lowered": counters["inductor"]["fxgraph_cache_miss"],
            "MB uploaded": sum(uploaded) / 1e6,
            "MB kept": sum(path.stat().st_size for path in archive.rglob("*") if path.is_file()) / 1e6,
        }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return one_job(arguments.one, arguments.graphs[0])
    for graphs in arguments.graphs:
        with tempfile.TemporaryDirectory() as folder:
            variables = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/imports", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            for job in ("first job", "new node"):
                command = [sys.executable, __file__, "--one", folder, f"--graphs={graphs}"]
                output = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
                print(f"{graphs} graphs, {job}: {output.stdout.strip()}", flush=True)
    return None


if __name__ == "__main__":
    main()
