"""Runs a batch of programs on stock and with the library, and compares their results and generated code.

Stock runs each variant on a node of its own. The library runs a job of two nodes, and then another on a new node with
the first one's archive. Nothing is stood in for: on the CPU, Inductor's C++ is compiled and run.
"""

import difflib
import functools
import os
import re
from collections import Counter
from dataclasses import dataclass

import torch

import compile_once
from rig import inductor

from .programs import Program

ENV = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "COMPILE_ONCE_STRICT": "0"}
_SECONDS_PER_PROGRAM = 120
_SHOWN_LINES = 16


@dataclass
class Run:
    variant: int
    body: str
    results: list | str  # Tensors, or the type of the error.
    code: list[str]
    lowered: int


def check(cluster, seeds, *, device="cpu", verify=False):
    """Returns counts, a line for each fault, and the reasons for which anything was not shared."""
    programs, limit_s = list(map(Program, seeds)), _SECONDS_PER_PROGRAM * len(seeds)
    ours = {"archive": cluster.folder / "archive", "verify": verify}

    def job(ranks, variant_of, **settings):
        scenario = functools.partial(_run_programs, programs, variant_of, device, settings)
        return cluster.run(scenario, ranks=ranks, nodes=ranks, stand_in=False, env=ENV, timeout_s=limit_s)

    stock = job(2, lambda rank, program: rank, disable=True)
    first = job(2, lambda rank, program: rank * program.differs_by_rank, **ours)
    second = job(1, lambda rank, program: 1, **ours)
    counts, faults = Counter(), first.warnings + second.warnings
    for number, program in enumerate(programs):
        expected = [runs[number] for runs, _ in stock]
        found = {"rank 0": first[0][0][number], "rank 1": first[1][0][number], "the next job": second[0][0][number]}
        counts["failed on stock" if any(isinstance(run.results, str) for run in expected) else "programs"] += 1
        for who, run in found.items():
            counts["lowered"] += run.lowered
            counts["not lowered"] += max(0, expected[run.variant].lowered - run.lowered)
            if fault := _difference(run, expected[run.variant], device):
                faults.append(f"seed {program.seed} ({run.body}, {program.variation}), {who}: {fault}")
        if program.variation == "nothing" and not verify and found["the next job"].lowered:
            counts["lowered again, with nothing changed"] += 1
    counts["verified"] = sum(figures.verified for _, figures in (*first, *second))
    reasons = {reason for _, each in (*first, *second) for reason in (*each.not_shared, *each.not_archived)}
    return counts, faults, reasons


def _run_programs(programs, variant_of, device, settings, rank):
    from torch._inductor import config

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(rank.run / f"node{rank.index}/inductor")
    os.environ["TRITON_CACHE_DIR"] = str(rank.run / f"node{rank.index}/triton")
    config.compile_threads, config.cpp.vec_isa_ok = 1, False
    config.shape_padding = False  # It is decided by timing.
    programs[0].body_name()  # The import of torch's databases takes seconds.
    with compile_once.activate(**settings) as job:
        if rank.world > 1:
            rank.init_group()
        lowered, code, runs = inductor.watch_lowerings(), inductor.programs(), []
        for program in programs:
            lowered.clear(), code.clear()
            torch.compiler.config.cache_key_tag = str(program.seed)
            if rank.index and program.ranks_take_turns and not settings.get("disable"):
                rank.wait_for(f"ran-{program.seed}")
            variant = variant_of(rank.index, program)
            try:
                results = program.run(variant, device)
            except Exception as error:
                results = type(error).__name__
            texts = sorted(
                map(_comparable, code)
            )  # A cached backward is loaded with its forward, and not when it runs.
            runs.append(Run(variant, program.body_name(), results, texts, len(lowered)))
            rank.signal(f"ran-{program.seed}")
            if not settings.get("disable"):
                rank.meet(program.seed)
        return runs, job.report().ranks.get(rank.index)


def _comparable(code):
    """Comments hold addresses. Stock takes `backend_hash` before it switches to torch's `ptxas`, and we after."""
    code = re.sub(r"  # .*|'backend_hash': '\w+'", "", code)
    return re.split(r"(?m)^def (?:get_args|benchmark_compiled_module)\(", code)[0]


def _difference(run, expected, device):
    if isinstance(run.results, str) or isinstance(expected.results, str):
        is_same = isinstance(run.results, str) and run.results == expected.results
        return None if is_same else f"{run.results!r:.60} in place of {expected.results!r:.60}"
    if run.code != expected.code:
        lines = ("\n".join(each.code).splitlines() for each in (run, expected))
        changes = list(difflib.unified_diff(*lines, "ours", "stock", n=0, lineterm=""))
        return "\n  ".join(["other code:", *changes[:_SHOWN_LINES]])
    tolerance = 0 if device == "cpu" else 1e-3  # On a GPU each job times its own winners.
    try:
        torch.testing.assert_close(run.results, expected.results, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return f"other results: {' '.join(str(error).split())}"
    return None
