"""Runs in the guest: stock and the library, on each version of NFS, for each target, eagerly and through Inductor."""

import functools
import itertools
import json
import os
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR")

import torch
import triton

from . import job, listing, nodes, work
from .plan import MODES, NODES, PASSED, Jobs

_NFS_FAULT = re.compile(rf"Stale file handle|Device or resource busy|No such file or directory(?=: '{nodes.MOUNT})")
_LIVE_FILES = (".cubin", ".hsaco", ".py", ".so")

_homes = (nodes.MOUNT / f"home{number}" for number in itertools.count())


@dataclass
class Cell:
    name: tuple
    jobs: Jobs
    stock_faults: Counter = field(default_factory=Counter)
    library_failures: int = 0
    from_archive: int = 0
    surprises: int = 0

    def row(self):
        stock = f"{self.stock_faults.total()} of {self.jobs.stock}"
        library = f"{self.library_failures} of {self.jobs.library}"
        return f"| {' | '.join([*self.name, stock, library, str(self.from_archive)])} |"


def run_stock(cell, run):
    """Only a fault of the file system counts. Any other means that this rig is broken."""
    home = next(_homes)
    errors = [result.error for result in run(home, disable=True) if result.error]
    if fault := _NFS_FAULT.search("".join(errors)):
        cell.stock_faults[fault.group()] += 1
        if cell.stock_faults[fault.group()] == 1:
            print("stock:", *fault.string[: fault.end()].splitlines()[-6:], sep="\n    ")
    elif errors:
        cell.surprises += 1
        print("stock failed, and not by a fault of NFS:", *errors, sep="\n")
    elif not live_files(home):
        cell.surprises += 1
        print("stock did not keep its cache on the mount")


def live_files(home):
    """As the server sees them."""
    return [path for path in (nodes.EXPORT / home.name).rglob("*") if path.suffix in _LIVE_FILES]


def run_library(cell, run, keys):
    """Jobs come in pairs: a cold one, then one on emptied nodes that has only the first one's archive."""
    for number in range(cell.jobs.library):
        is_cold = number % 2 == 0
        if is_cold:
            home = next(_homes)
            settings = {"archive": str(home / "archive")} if number % 4 else {}
        results = run(home, **settings)
        if problems := list(find_problems(results, keys if is_cold else (), home)):
            cell.library_failures += 1
            print(f"the library's job {number} failed, with settings {settings}:", *problems, sep="\n")
        cell.from_archive += not is_cold


def find_problems(results, keys, home):
    for rank, result in enumerate(results):
        yield from (f"rank {rank}: {text}" for text in [result.error, *result.warnings] if text)
    compiled = Counter(key for result in results for key in result.compiled)
    if compiled != Counter(keys):
        yield f"{compiled.total()} compiles of {len(compiled)} kernels, where {len(keys)} were each due once"
    if not results[0].loaded or any(not result.loaded or result.loaded - results[0].loaded for result in results):
        yield f"the ranks loaded different binaries: {[len(result.loaded) for result in results]}"
    if live := live_files(home):
        yield f"files of a live cache are on the mount, such as {live[0]}"


def run_cell(ranks, version, target, mode, jobs, keys):
    cell, started = Cell((f"v{version}", target, mode), jobs), time.monotonic()
    run = functools.partial(ranks.run, target, mode)
    for _ in range(jobs.stock):
        run_stock(cell, run)
    halfway = time.monotonic()
    run_library(cell, run, keys)
    print(cell.row(), f"{len(keys)} kernels; {halfway - started:.0f} s and {time.monotonic() - halfway:.0f} s")
    return cell


def main(versions, targets, modes, jobs):
    print(f"Linux {os.uname().release}, torch {torch.__version__}, Triton {triton.__version__}, {NODES} nodes")
    work.install()
    cases = list(itertools.product(targets, modes))
    keys = work.rehearse(cases, nodes.LOCAL / "rehearsal")
    cells, stale, ranks = [], [], job.Ranks()
    try:
        for version in versions:
            nodes.mount_everywhere(version)
            stale += listing.find_problems(version)
            for target, mode in cases:
                counts = Jobs(jobs, jobs) if jobs else MODES[mode]
                cells.append(run_cell(ranks, version, target, mode, counts, keys[target, mode]))
    finally:
        ranks.stop()
    print("\n| NFS | Target | Kernels | Stock: failed jobs | compile-once: failed jobs | Jobs from the archive |")
    print("|---|---|---|---|---|---|", *sorted(cell.row() for cell in cells), sep="\n")
    faults = sum((cell.stock_faults for cell in cells), Counter())
    failures = sum(cell.library_failures for cell in cells)
    print(f"\nStock: {faults.total()} of {sum(cell.jobs.stock for cell in cells)} jobs failed: {dict(faults)}")
    print(f"compile-once: {failures} of {sum(cell.jobs.library for cell in cells)} jobs failed", *stale, sep="\n")
    if not faults:
        print("Stock never failed, so this run shows nothing. Run more jobs, on NFSv3.")
    elif not failures and not stale and not any(cell.surprises for cell in cells):
        print(PASSED)


main(**json.loads(sys.argv[1]))
