"""What one job is, and what goes wrong in it. A seed decides all but the timing."""

import random
from dataclasses import dataclass, field, replace

from rig.damage import DAMAGE

TAGS = range(4)
BLOCKS = (64, 128)
TUNED, BROKEN, GRAPH = "tuned", "broken", "graph"
STORE = "store"


@dataclass(frozen=True)
class Halt:
    """At `rank`'s step number `at`, `victim` gets the signal. Each request to the store and each compile is a step."""

    rank: int
    at: int
    victim: int | str
    signal: str


@dataclass(frozen=True)
class Schedule:
    seed: int
    work: list  # For each rank: tags, TUNED, BROKEN and GRAPH.
    nodes: list
    rank_0_hosts: bool = False
    warm: list = field(default_factory=list)
    archive: str = "off"  # Or empty, warm, dead.
    settings: dict = field(default_factory=dict)
    launchers: bool = False
    halts: list = field(default_factory=list)
    damage_on_disk: list = field(default_factory=list)
    damage_in_transit: dict = field(default_factory=dict)
    disk_errors: dict = field(default_factory=dict)
    wiped: int | None = None  # A rank, alone on its node, whose cache is deleted between two kernels.
    unlike: dict = field(default_factory=dict)  # Rank: gpu, stack or protocol.
    skip_barrier: list = field(default_factory=list)
    as_large_job: bool = False  # Ranks save requests in the ways that they otherwise do only past 64 of them.

    @property
    def victims(self):
        host = 0 if self.rank_0_hosts else len(self.work)
        return {host if halt.victim == STORE else halt.victim for halt in self.halts}


def draw(seed):
    """Every tenth job first trains a compiled model, except on nodes whose disk would fail Inductor itself.

    Another in ten tunes in the background.
    """
    plan = _draw_kernels(seed)
    if seed % 10 == 7:
        work = [[TUNED] * (TUNED not in own) + own for own in plan.work]
        return replace(plan, work=work, settings=plan.settings | {"background_tuning": True})
    if seed % 10 != 9:
        return plan
    failing = {plan.nodes[rank] for rank in [*plan.disk_errors, plan.wiped] if rank is not None}
    work = [[GRAPH] * (node not in failing) + own for node, own in zip(plan.nodes, plan.work, strict=True)]
    return replace(plan, work=work, halts=[replace(halt, at=halt.at * 3) for halt in plan.halts])


def _draw_kernels(seed):
    dice = random.Random(seed)
    ranks = range(dice.randint(2, 5))
    sometimes = lambda chance: dice.random() < chance
    some_work = lambda: dice.sample([*TAGS, TUNED, *[BROKEN] * sometimes(0.3)], dice.randint(1, 3))
    common, nodes = some_work(), [dice.randrange(3) for _ in ranks]
    survivor, rank_0_hosts = dice.choice(ranks), sometimes(0.4)
    targets = [rank for rank in ranks if rank != survivor] + [STORE] * (survivor != 0 or not rank_0_hosts)
    halts = [
        Halt(
            dice.choice(ranks) if victim == STORE else victim, dice.randrange(45), victim, dice.choice(["KILL", "STOP"])
        )
        for victim in dice.sample(targets, min(len(targets), dice.choice([0, 1, 1, 2])))
    ]
    options = {"share_work": False, "leader_grace_s": 0, "store_limit_mb": 0.02, "cache_limit_gb": 1e-6}
    alone = [rank for rank in ranks if nodes.count(nodes[rank]) == 1]
    return Schedule(
        seed,
        work=[some_work() if sometimes(0.25) else common for _ in ranks],
        nodes=nodes,
        rank_0_hosts=rank_0_hosts,
        warm=[node for node in set(nodes) if sometimes(0.4)],
        archive=dice.choice(["off", "off", "empty", "warm", "warm", "dead"]),
        settings={name: value for name, value in options.items() if sometimes(0.2)},
        launchers=sometimes(0.08),
        halts=halts,
        damage_on_disk=dice.choices(list(DAMAGE), k=dice.choice([0, 5, 40])),
        damage_in_transit={rank: dice.choice(list(DAMAGE)) for rank in ranks if sometimes(0.12)},
        disk_errors={
            rank: dice.choice(["ENOSPC", "EDQUOT", "EROFS", "EIO", "ESTALE"]) for rank in ranks if sometimes(0.1)
        },
        wiped=dice.choice(alone) if alone and sometimes(0.15) else None,
        unlike={rank: dice.choice(["gpu", "stack", "protocol"]) for rank in ranks if sometimes(0.08)},
        skip_barrier=[rank for rank in ranks if sometimes(0.1)],
        as_large_job=sometimes(0.3),
    )


def at_one_point(role, signal, at):
    """Rank 0 builds a kernel and tunes one, and two ranks wait: one beside it, and one on another node."""
    rank = 2 if role == "waiter" else 0
    halt = Halt(rank, at, STORE if role == STORE else rank, signal)
    return Schedule(at, work=[[0, TUNED]] * 3, nodes=[0, 0, 1], settings={"leader_grace_s": 0.5}, halts=[halt])
