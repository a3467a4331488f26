"""Runs a trainer's programs on two ranks, without the callback and with it, and compares all that they can observe."""

import functools
import random
from collections import Counter

import torch
import torch.distributed as dist

from rig import kernels, traces, training

_SECONDS_PER_PROGRAM = 60


class ProgramError(Exception):
    """Raised by a program's own model, on every rank, and caught by the program."""


class Twin:
    """One run of a program. Both twins draw the same choices, and `seen` must come out the same."""

    def __init__(self, seed, rank, settings):
        self.seed, self.rank, self.folder = seed, rank, rank.run / f"seed{seed}"
        self.dice, self.seen = random.Random(seed), []
        warmup = self.chance(0.4)
        self._settings = None if settings is None else settings | {"warmup": warmup}
        self._is_failing = False

    def chance(self, probability):
        return self.dice.random() < probability

    def choose(self, *choices):
        return self.dice.choice(choices)

    def calls(self, *names):
        """Two to four, each with whether the model is to raise in it."""
        return [(self.choose(*names), self.chance(0.15)) for _ in range(self.dice.randint(2, 4))]

    def with_library(self, adapter, others):
        """The list of callbacks, with the library's at any place in it."""
        place = self.dice.randint(0, len(others))
        ours = [] if self._settings is None else [adapter(**self._settings)]
        return [*others[:place], *ours, *others[place:]]

    def attach(self, net):
        """Give the model two kernels that no other program has, and a way to fail."""

        def before_forward(net, _):
            kernels.launch(10 + 2 * self.seed + net.training)
            if self._is_failing:
                raise ProgramError

        net.register_forward_pre_hook(before_forward)

    def attempt(self, name, call, fails):
        self._is_failing = fails
        try:
            self.see(name, call())
        except ProgramError:
            self.see(name, "raised")
        self._is_failing = False
        self.see("random streams", training.random_streams())

    def see(self, what, value=None):
        self.seen.append((what, value))

    def see_weights(self, model):
        self.see("weights", training.digest(*model.state_dict().values()))

    def see_sum(self, what, value):
        """A collective, as in a callback that adds up tokens."""
        total = torch.tensor(float(value))
        dist.all_reduce(total)
        self.see(what, total.item())


def check(program, cluster, seeds, *, device="cpu", verify=False):
    """`device` is not used. Returns counts, a line for each fault, and no reasons."""

    def job(settings):
        scenario = functools.partial(_run_programs, program, seeds, settings)
        limit_s = _SECONDS_PER_PROGRAM * (len(seeds) + 2)
        return cluster.run(scenario, ranks=2, nodes=2, env=training.DEFAULTS, timeout_s=limit_s)

    stock, ours = job(None), job({"verify": verify})
    expected_warnings = ("the warm-up pass failed (ProgramError",)
    faults = [line for line in ours.warnings if not any(text in line for text in expected_warnings)]
    for rank, (expected, found) in enumerate(zip(stock, ours, strict=True)):
        for seed in seeds:
            if difference := _first_difference(found[seed], expected[seed]):
                faults.append(f"seed {seed}, rank {rank}: {difference}")
    counts = Counter(programs=len(seeds), compiled=len(ours.compiles))
    counts["compiled on stock"] = len(stock.compiles)
    counts["observations"] = sum(map(len, stock[0].values()))
    repeats = len(ours.compiles) - len({each.key for each in ours.compiles})
    if repeats and not verify:
        faults.append(f"seeds {seeds}: {repeats} kernels were compiled twice")
    return counts, faults, set()


def _run_programs(program, seeds, settings, rank):
    rank.export_variables()
    rank.init_group(200)
    seen = {}
    for seed in seeds:
        twin = Twin(seed, rank, settings)
        program(twin)
        twin.see("left behind", (traces.patches(), traces.threads(), training.timeout_s()))
        seen[seed] = twin.seen
        rank.meet(seed)
    return seen


def _first_difference(found, expected):
    for ours, stock in zip([*found, "the end"], [*expected, "the end"], strict=False):
        if ours != stock:
            return f"{ours!r:.300} in place of {stock!r:.300}"
    return None
