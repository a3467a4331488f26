"""`compile-once doctor`: checks that this node, or each node of a job, can run Triton kernels."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from ..core import settings
from ..core.diagnosis.findings import Finding, Level, NodeReport
from ..core.distributed import launcher
from ..core.doctor import cluster
from ..core.utils.parsing import as_timeout
from ..core.utils.text import format_ranks, plural
from ._common import CHECK_FAILED, OK, Commands, command, emit


def register(commands: Commands) -> None:
    details = (
        "It checks the caches, the compilers, the driver and the GPU, and then compiles and launches a kernel. Under "
        "torchrun or srun it compares the nodes. It exits with 1 if something would stop a job. Having no GPU does not."
    )
    parser = command(commands, "doctor", _doctor, "check that this machine can compile and run kernels", details)
    alone_help = "ignore a launcher's variables, and wait for no other rank"
    timeout_help = "how long to wait for the driver, for the trial kernel, and for other ranks (default: 120 each)"
    parser.add_argument("--alone", action="store_true", help=alone_help)
    parser.add_argument("--timeout", type=_seconds, default=120.0, metavar="SECONDS", help=timeout_help)


def _seconds(text: str) -> float:
    try:
        return as_timeout(text)
    except ValueError as expected:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used: expected {expected}") from None


def _doctor(arguments: argparse.Namespace) -> int:
    from ..core.doctor.checks import check_node

    def show(reports: list[NodeReport], between: list[Finding]) -> bool:
        is_ok = all(each.level is not Level.PROBLEM for each in between) and all(each.is_ok for each in reports)
        data = {"ok": is_ok, "ranks": list(map(asdict, reports)), "between_nodes": list(map(asdict, between))}
        emit(arguments, data, _lines(reports, between))
        return is_ok

    rank_info = None if arguments.alone else launcher.rendezvous()
    own = check_node(settings.resolve({}), rank_info.rank if rank_info else 0, arguments.timeout)
    is_ok = cluster.compare_nodes(rank_info, own, arguments.timeout, show) if rank_info else show([own], [])
    return OK if is_ok else CHECK_FAILED


def _lines(reports: list[NodeReport], between: list[Finding]) -> Iterator[str]:
    """The first rank is shown in full. Of the others only what is wrong is shown, once for all that share it."""
    first = reports[0]
    yield f"{first.host}: " + ", ".join(f"{name} {value}" for name, value in first.facts.items())
    for heading, values in first.details.items():
        yield f"{heading}: " + (", ".join(f"{name}={value}" for name, value in values.items()) or "none")
    found_by: dict[Finding, list[NodeReport]] = {finding: [] for finding in first.findings}
    for report in reports:
        for finding in report.findings:
            if finding.level is not Level.OK:
                found_by.setdefault(finding, []).append(report)
    found_by |= {finding: [] for finding in between}
    for finding, ranks in found_by.items():
        where = f" [{format_ranks([each.rank for each in ranks])} on {cluster.format_hosts(ranks)}]"
        yield f"{finding.level.value:<9}{finding.topic:<18}{finding.text}{where if ranks and reports[1:] else ''}"
        if finding.cure:
            yield f"{'':<27}Cure: {finding.cure}"
    levels = [finding.level for finding in found_by]
    counts = f"{plural(levels.count(Level.PROBLEM), 'problem')}, {plural(levels.count(Level.WARNING), 'warning')}"
    yield f"{counts}: {'a job would fail' if Level.PROBLEM in levels else 'nothing found would stop a job'}"
