"""Runs generated programs on stock and with the library, and fails if their results or generated code differ."""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed

from .kinds import KINDS


def main():
    parser = argparse.ArgumentParser(prog="make test-twins", description=__doc__)
    parser.add_argument("--kind", choices=KINDS, nargs="+", help="by default, all that this stack can run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="seeds of each kind; by default, some hundreds")
    parser.add_argument("--batch", type=int, default=20, help="programs in one job")
    parser.add_argument("--verify-every", type=int, default=4, help="one batch in so many runs with verify=True")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="batches at once; each keeps two cores busy")
    options = parser.parse_args()
    for name in options.kind or ():
        if not KINDS[name].is_installed():
            parser.error(
                f"--kind {name} needs {KINDS[name].needs}, which this stack lacks. Choose another with STACK=."
            )
    names = options.kind or [name for name, kind in KINDS.items() if kind.is_installed()]
    return bool(sum(run(name, options) for name in names))


def run(name, options):
    """Returns the number of faults."""
    kind = KINDS[name]
    seeds = range(options.first, options.first + (options.count or kind.count))
    batches = [seeds[start : start + options.batch] for start in range(0, len(seeds), options.batch)]
    total, all_faults, all_reasons = Counter(), [], set()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        verified = batches[options.verify_every - 1 :: options.verify_every]
        running = {
            pool.submit(kind.check_in_new_folder, batch, options.device, batch in verified): batch for batch in batches
        }
        for done in as_completed(running):
            counts, faults, reasons = done.result()
            print(f"{name}, {running[done]}: {dict(counts)}", *faults, sep="\n", flush=True)
            total, all_faults, all_reasons = total + counts, all_faults + faults, all_reasons | reasons
    if all_reasons:
        print("What was not shared, and why:", *sorted(all_reasons), sep="\n  ")
    print(f"{name}: {dict(total)}, {len(all_faults)} faults")
    return len(all_faults)


if __name__ == "__main__":
    sys.exit(main())
