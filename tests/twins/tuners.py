"""Generated programs with an autotuned kernel. Each is right on stock, and must give the same with the library.

Without a GPU the launch is a stand-in that does the kernel's work with torch, and a timing depends on the size alone.
"""

import functools
import random
from collections import Counter

import torch
import torch.distributed as dist
import triton
from triton.runtime.autotuner import Autotuner

import compile_once
from rig import kernels, pointer_kernels

ENV = {"COMPILE_ONCE_STRICT": "0"}
SMALL, LARGE = (200, 300, 700), (50_000, 70_000)
KNOWN = ("nothing", "reset_to_zero", "restore_value", "zeroing config", "zeroing pre_hook", "own run")
UNKNOWN = ("counting config", "counting post_hook", "saving hooks", "barrier in timer", "own _bench")


class Program:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed, self.feature = seed, draw.choice(KNOWN + UNKNOWN)
        self.layout = draw.choice(["whole", "offset", "column", "aliased"])
        self.sizes = [draw.choice(draw.choice([SMALL, SMALL, LARGE])) for _ in range(2)]
        self.by_keyword, self.clears, self.has_heuristic = (draw.random() < 0.3 for _ in range(3))

    def __str__(self):
        return str(vars(self))

    def run(self, rank, device):
        """Returns all memory, the winners, and the calls of the program's own code."""
        n, calls, winners = self.sizes[rank.index], [], []
        tuner = self._tuner(calls)
        buffer = torch.zeros(3 * n + 8, device=device)
        source = torch.arange(n, device=device) % 7 + 1.0
        target = {"offset": buffer[5 : 5 + n], "column": buffer[: 3 * n : 3]}.get(self.layout, buffer[:n])
        if self.layout == "aliased":
            source = buffer[n : 2 * n].copy_(source)
        adds = self.feature.startswith(("reset", "restore", "zeroing", "saving"))
        arguments = {"source": source, "target": target, "n": n, "step": target.stride(0)}
        constants = {} if self.has_heuristic else {"ADDS": adds}
        if self.has_heuristic:
            tuner.fn = triton.heuristics({"ADDS": lambda _: adds})(tuner.fn)
        if rank.gpu:
            rank.gpu.effect = lambda source, target, *_: target.add_(source) if adds else target.copy_(source)
            rank.gpu.milliseconds = lambda launch: launch.BLOCK if n in SMALL else 1000 / launch.BLOCK
        launch = tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)]
        for _ in range(2):
            launch(**arguments, **constants) if self.by_keyword else launch(*arguments.values(), **constants)
            winners.append(tuner.best_config.kwargs["BLOCK"])
            if self.clears:
                tuner.cache.clear()
        # On a GPU the timer decides how often a hook runs, and noise decides the winner.
        return (buffer.tolist(), winners, calls) if rank.gpu else (buffer.tolist(), sorted(set(calls)))

    def _tuner(self, calls):
        saved = []

        def save(arguments, reset_only=False):
            calls.append("save")
            saved[:] = [arguments["target"].clone()]

        def timer(launch, quantiles):
            dist.barrier()
            calls.append("timer")
            return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

        class OwnRun(Autotuner):
            def run(self, *args, **kwargs):
                calls.append("run")
                return super().run(*args, **kwargs)

        class OwnBench(Autotuner):
            def _bench(self, *args, config, **meta):
                calls.append("_bench")
                return super()._bench(*args, config=config, **meta)

        zero = lambda arguments, reset_only=False: arguments["target"].zero_()
        config_hook = {"zeroing config": zero, "counting config": lambda _: calls.append("config")}.get(self.feature)
        options = {
            "reset_to_zero": {"reset_to_zero": ["target"]},
            "restore_value": {"restore_value": ["target"]},
            "zeroing pre_hook": {"pre_hook": zero},
            "counting post_hook": {"post_hook": lambda _, exception: calls.append("post_hook")},
            "saving hooks": {"pre_hook": save, "post_hook": lambda given, exception: given["target"].copy_(saved[0])},
            "barrier in timer": {"do_bench": timer},
        }.get(self.feature, {})
        kind = {"own run": OwnRun, "own _bench": OwnBench}.get(self.feature, Autotuner)
        configs, kernel = kernels.configs((32, 256), pre_hook=config_hook), pointer_kernels.add_or_copy
        return kind(kernel, kernel.arg_names, configs, [], **{"reset_to_zero": None, "restore_value": None} | options)


def check(cluster, seeds, *, device="cpu", verify=False):
    """Stock, then the library on cold nodes and on warm ones. Returns counts, faults and no reasons."""
    programs = list(map(Program, seeds))

    def job(**settings):
        scenario = functools.partial(_run_programs, programs, device, settings)
        return cluster.run(scenario, ranks=2, nodes=2, stand_in=device == "cpu", env=ENV)

    stock, cold, warm = job(disable=True), job(verify=verify), job(verify=verify)
    faults = cold.warnings + warm.warnings
    for name, outcome in {"cold": cold, "warm": warm}.items():
        for rank, ((results, _), (expected, _)) in enumerate(zip(outcome, stock, strict=True)):
            differing = (
                program for program, *pair in zip(programs, results, expected, strict=True) if pair[0] != pair[1]
            )
            faults += [f"{program}: rank {rank} of the {name} job differs from stock" for program in differing]
    timings = {f"{name} timings": sum(timed for _, timed in each) for name, each in (("stock", stock), ("cold", cold))}
    return Counter(programs=len(programs), **timings), faults, set()


def _run_programs(programs, device, settings, rank):
    with compile_once.activate(**settings):
        rank.init_group()
        results = [program.run(rank, device) for program in programs]
        rank.meet("done")
    return results, len(rank.gpu.timed) if rank.gpu else 0
