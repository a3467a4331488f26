"""Runs seeded schedules, and then kills or freezes each role at each step of one job."""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rig.driver import build_libcuda

from . import job, schedule


def attempt(reference, plan, name):
    started = time.monotonic()
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            figures, failure = job.run(plan, reference, name), None
        except AssertionError:
            figures, failure = {"failed": 1}, traceback.format_exc()
    if failure:
        print(f"FAILED {name}: {plan}\n{failure}\n{printed.getvalue()}", flush=True)
    return Counter(figures, schedules=1), time.monotonic() - started


def one_seed(reference, seed):
    return [attempt(reference, schedule.draw(seed), f"seed{seed}")]


def every_point(reference, fault):
    """Until the job ends short of the step, three times in a row: how often a rank polls depends on timing."""
    results = []
    for at in itertools.count():
        results.append(attempt(reference, schedule.at_one_point(*fault, at), f"{'-'.join(fault)}-{at}"))
        if at > 2 and not any(figures["halts"] for figures, _ in results[-3:]):
            return results


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--every", type=int, default=1, help="the step between seeds; with 10 from 9, all have graphs")
    parser.add_argument("--no-points", action="store_true", help="leave out the second part")
    parser.add_argument("--jobs", type=int, default=3, help="schedules at a time")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.schedules * arguments.every, arguments.every)
    faults = (
        [] if arguments.no_points else list(itertools.product(["owner", "waiter", schedule.STORE], ["KILL", "STOP"]))
    )
    failed = 0
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
        (libcuda := Path(folder, "libcuda")).mkdir()
        build_libcuda(libcuda)
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
            reference = pool.submit(quietly, job.Reference, Path(folder), libcuda).result()
            for title, part, cases in [("random", one_seed, seeds), ("each point", every_point, faults)]:
                total, longest_s = Counter(failed=0), 0.0
                for figures, seconds in itertools.chain.from_iterable(
                    pool.map(part, itertools.repeat(reference), cases)
                ):
                    total.update(figures)
                    longest_s = max(longest_s, seconds)
                    if total["schedules"] % 100 == 0:
                        print(f"  {total['schedules']} run, {total['failed']} failed", flush=True)
                print(f"{title}: {dict(total)}; the longest took {longest_s:.0f} s", flush=True)
                failed += total["failed"]
    return int(failed > 0)


def quietly(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


if __name__ == "__main__":
    sys.exit(main())
