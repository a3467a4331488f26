"""`compile-once doctor`: checks that this node, or each node of a job, can run Triton kernels."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from ..core import settings
from ..core.diagnosis import nodes
from ..core.diagnosis.findings import Checkup, Finding, Level
from ..core.exchange.vote import name_ranks
from ..core.report import plural
from ..core.values import as_timeout
from .shell import FOUND_TROUBLE, OK, Commands, command, emit


def register(commands: Commands) -> None:
    details = (
        "It checks the caches, the compilers, the driver and the GPU, and then compiles and launches a kernel. Under "
        "torchrun or srun it compares the nodes. It exits with 1 if something would stop a job. Having no GPU does not."
    )
    parser = command(commands, "doctor", _examine, "check that this machine can compile and run kernels", details)
    parser.add_argument(
        "--alone", action="store_true", help="ignore a launcher's variables, and wait for no other rank"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long to wait for the driver, for the trial kernel, and for other ranks (default: 120 each)",
    )


def _seconds(text: str) -> float:
    try:
        return as_timeout(text)
    except ValueError as expected:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used: expected {expected}") from None


def _examine(arguments: argparse.Namespace) -> int:
    from ..core.diagnosis.checkup import examine

    def conclude(checkups: list[Checkup], between: list[Finding]) -> bool:
        is_fit = all(each.level is not Level.PROBLEM for each in between) and all(each.is_fit for each in checkups)
        data = {"ok": is_fit, "ranks": list(map(asdict, checkups)), "between_nodes": list(map(asdict, between))}
        emit(arguments, data, _lines(checkups, between))
        return is_fit

    place = None if arguments.alone else nodes.place_in_job()
    own = examine(settings.resolve({}), place.rank if place else 0, arguments.timeout)
    is_fit = nodes.confer(place, own, arguments.timeout, conclude) if place else conclude([own], [])
    return OK if is_fit else FOUND_TROUBLE


def _lines(checkups: list[Checkup], between: list[Finding]) -> Iterator[str]:
    """The first rank is shown in full. Of the others only what is wrong is shown, once for all that share it."""
    first = checkups[0]
    yield f"{first.host}: " + ", ".join(f"{name} {value}" for name, value in first.facts.items())
    holders: dict[Finding, list[Checkup]] = {finding: [] for finding in first.findings}
    for checkup in checkups:
        for finding in checkup.findings:
            if finding.level is not Level.OK:
                holders.setdefault(finding, []).append(checkup)
    holders |= {finding: [] for finding in between}
    for finding, ranks in holders.items():
        where = f" [{name_ranks([each.rank for each in ranks])} on {nodes.name_hosts(ranks)}]"
        yield f"{finding.level.value:<9}{finding.topic:<18}{finding.text}{where if ranks and checkups[1:] else ''}"
        if finding.cure:
            yield f"{'':<27}Cure: {finding.cure}"
    levels = [finding.level for finding in holders]
    counts = f"{plural(levels.count(Level.PROBLEM), 'problem')}, {plural(levels.count(Level.WARNING), 'warning')}"
    yield f"{counts}: {'a job would fail' if Level.PROBLEM in levels else 'nothing found would stop a job'}"
