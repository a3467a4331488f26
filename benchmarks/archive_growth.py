"""Start-up from an archive, as other jobs fill it. It needs no GPU: kernels are real, and the launch is stood in for.

Each run is a new process with an empty cache. It is timed from `activate()` until its last kernel is loaded.
What grows is the listing of pack names, which pruning holds to 1,000.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import compile_once
from compile_once.core.archive.formats.kernels import PackIndex, PackWriter
from compile_once.core.archive.storage import open_storage
from compile_once.core.cache import entry

ENTRIES_OF_A_JOB = 300
ENTRY_BYTES = 10_000


def one_job(archive: str, kernels: int, trace: bool) -> None:
    import torch
    import triton
    import triton.language as tl

    import no_gpu

    @triton.jit
    def fill(x, VALUE: tl.constexpr):  # noqa: ANN001, ANN202
        tl.store(x + tl.arange(0, 32), VALUE)

    no_gpu.install()
    with tempfile.TemporaryDirectory() as folder:
        with compile_once.activate(cache_dir=f"{folder}/primer", archive="off"):
            fill[(1,)](torch.ones(32), VALUE=-1)  # Triton's own start-up would hide the archive's share.
        if trace:
            tracemalloc.start()
        started = time.perf_counter()
        with compile_once.activate(cache_dir=f"{folder}/new", archive=archive, strict=True) as job:
            for value in range(kernels):
                fill[(1,)](torch.ones(32), VALUE=value)
            seconds, heap = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps({"s": seconds, "heap MB": heap / 1e6, "RSS MB": rss, "compiled": job.report().total.compiled}))


def add_other_jobs(archive: str, jobs: range) -> None:
    """Of the same stack, which is the hard case: other stacks are in other folders."""
    storage = open_storage(archive)
    (stack,) = storage.list("v1")
    for job in jobs:
        collection, dice = PackIndex(storage, stack.name, print), random.Random(job)
        names = [dice.randbytes(26).hex() for _ in range(ENTRIES_OF_A_JOB)]
        with tempfile.TemporaryDirectory() as scratch:
            entries = ((name, entry.encode(name, {"binary": dice.randbytes(ENTRY_BYTES)})) for name in names)
            PackWriter(collection, Path(scratch)).add(entries)
            collection.update_catalogue(Path(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", help="an empty folder or URL; by default a temporary folder")
    parser.add_argument("--jobs", type=int, nargs="+", default=[2, 20, 200], help="how many other jobs have written")
    parser.add_argument("--kernels", type=int, default=40)
    parser.add_argument("--one", choices=["timed", "traced"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return one_job(arguments.archive, arguments.kernels, arguments.one == "traced")
    with tempfile.TemporaryDirectory() as folder:
        archive = arguments.archive or folder

        def run(how: str) -> dict[str, float]:
            command = [sys.executable, __file__, "--one", how, "--archive", archive, f"--kernels={arguments.kernels}"]
            return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

        print(f"empty archive: {run('timed')}", flush=True)
        for before, jobs in zip([0, *arguments.jobs], arguments.jobs, strict=False):
            add_other_jobs(archive, range(before, jobs))
            runs = [run("timed") for _ in range(5)]
            figures = {name: statistics.median(each[name] for each in runs) for name in ("s", "RSS MB", "compiled")}
            print(f"{jobs} other jobs: {figures | {'heap MB': run('traced')['heap MB']}}", flush=True)
    return None


if __name__ == "__main__":
    main()
