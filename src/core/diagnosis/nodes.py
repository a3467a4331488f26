"""Brings the checkups of a job's ranks together on rank 0, and compares them."""

import contextlib
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial

from ..errors import CompileOnceError, StoreLostError
from ..exchange import groups
from ..exchange.attempt import sign_in
from ..exchange.link import Keys, Link, Seat
from ..exchange.session import FAREWELL_S
from ..exchange.vote import name_ranks
from ..log import describe
from .findings import Checkup, Finding, ok, problem, warning

_TOPIC = "nodes"
_SLURM_PORTS = range(20_000, 30_000)
_REACH = "Check that each node can reach MASTER_ADDR on MASTER_PORT, or pass --alone."


@dataclass(frozen=True)
class PlaceInJob:
    seat: Seat
    has_store: bool  # The launcher's. Otherwise rank 0 hosts one.

    @property
    def rank(self) -> int:
        return self.seat.rank


def place_in_job() -> PlaceInJob | None:
    """`None` for a process that no launcher started as one of several."""
    if seat := groups.launcher_seat():
        return PlaceInJob(seat, has_store=True) if seat.world_size > 1 else None
    names = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    rank, world_size = _number(names[0], 0), _number(names[1], 1)
    if world_size <= 1:
        return None
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    job = _number("SLURM_JOB_ID", 0)
    port = _number("MASTER_PORT", job and _SLURM_PORTS[(job + 997 * _number("SLURM_STEP_ID", 0)) % len(_SLURM_PORTS)])
    if not (host and 0 < port < 65_536 and rank < world_size):
        raise CompileOnceError(
            f"{names[0]}={rank} and {names[1]}={world_size} say that this is one of several ranks, but not where they "
            "meet. Set MASTER_ADDR and MASTER_PORT, and a rank below the size, or pass --alone."
        )
    return PlaceInJob(Seat(host, port, rank, world_size), has_store=False)


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as `gpu[03-07,11],cpu1`. A container seldom has `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def confer(
    place: PlaceInJob, own: Checkup, timeout_s: float, conclude: Callable[[list[Checkup], list[Finding]], bool]
) -> bool:
    """Rank 0 calls `conclude`, and all ranks give its answer. A rank that cannot reach it concludes for itself."""
    seat, answer = place.seat, None
    try:
        server = None if place.has_store or seat.rank else _host(seat, timeout_s)
        with contextlib.closing(Link(seat, timeout_s)) as link:
            base = f"{link.call(partial(sign_in, seat=seat))}/doctor"
            link.call(partial(Keys.set, key=f"{base}/{seat.rank}", value=json.dumps(asdict(own))))
            link.call(partial(Keys.add, key=f"{base}/present", amount=1))
            if seat.rank:
                # A launcher ends all ranks when one fails, so none leaves before rank 0 has printed.
                if not (said := _await(link, f"{base}/answer", bool, 2 * timeout_s)):
                    raise StoreLostError(f"Rank 0 has not answered for {2 * timeout_s:g} s")
                answer = said == "True"
                link.call(partial(Keys.add, key=f"{base}/present", amount=-1))
            else:
                _await(link, f"{base}/present", lambda count: int(count) >= seat.world_size, timeout_s)
                posted = (link.call(partial(Keys.peek, key=f"{base}/{rank}")) for rank in range(seat.world_size))
                checkups = [Checkup.from_dict(json.loads(text)) for text in posted if text]
                answer = conclude(checkups, compare(checkups, seat.world_size))
                sys.stdout.flush()
                link.call(partial(Keys.set, key=f"{base}/answer", value=str(answer)))
                _await(link, f"{base}/present", lambda count: int(count) <= 1, FAREWELL_S)
        del server
    except StoreLostError as error:
        if answer is None:
            return conclude([own], [problem(_TOPIC, f"rank {seat.rank} cannot meet the others: {error}", _REACH)])
    return bool(answer)


def compare(checkups: Sequence[Checkup], world_size: int) -> list[Finding]:
    findings = []
    if missing := set(range(world_size)) - {each.rank for each in checkups}:
        findings.append(problem(_TOPIC, f"{name_ranks(missing)} did not report", f"{_REACH} Or raise --timeout."))
    for fact in dict.fromkeys(name for each in checkups for name in each.facts):
        holders = defaultdict(list)
        for checkup in checkups:
            holders[checkup.facts.get(fact, "none")].append(checkup)
        if len(holders) > 1:
            values = "; ".join(f"{value} on {name_hosts(ranks)}" for value, ranks in holders.items())
            cure = "Use one image and one kind of node. Nodes that differ share only the kernels that suit both."
            findings.append(warning(_TOPIC, f"they differ in {fact}: {values}", cure))
    return findings or [ok(_TOPIC, f"all {world_size} ranks, on {name_hosts(checkups)}, have the same stack")]


def name_hosts(checkups: Sequence[Checkup], most: int = 4) -> str:
    hosts = list(dict.fromkeys(each.host for each in checkups))
    return ", ".join(hosts[:most]) + f" and {len(hosts) - most} more" * (len(hosts) > most)


def _host(seat: Seat, timeout_s: float) -> object:
    from torch._C._distributed_c10d import TCPStore

    try:
        return TCPStore(seat.host, seat.port, None, True, timedelta(seconds=timeout_s), wait_for_workers=False)
    except RuntimeError as error:
        raise StoreLostError(f"Port {seat.port} cannot be served ({describe(error)})") from None


def _await(link: Link, key: str, is_ready: Callable[[str], bool], timeout_s: float) -> str:
    """Gives the value, ready or not."""
    deadline = time.monotonic() + timeout_s
    for now in link.polls():
        if is_ready(value := link.call(partial(Keys.peek, key=key))) or now > deadline:
            return value
    raise AssertionError("polls() is endless")


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default
