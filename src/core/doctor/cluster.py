"""Brings the reports of a job's ranks to rank 0, and compares their nodes."""

import contextlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta

from ..diagnosis.findings import Finding, NodeReport, ok, problem, warning
from ..distributed.attempt import current_attempt
from ..distributed.launcher import agent_store
from ..distributed.store import RankInfo, StoreClient
from ..errors import StoreLostError
from ..exchange.session import LEAVE_WAIT_S
from ..utils.log import describe
from ..utils.text import format_ranks

Conclude = Callable[[list[NodeReport], list[Finding]], bool]  # Prints the findings, and returns whether all is well.
_TOPIC = "nodes"
_REACH = "Check that each node can reach MASTER_ADDR on MASTER_PORT, or pass --alone."


def compare_nodes(rank_info: RankInfo, own: NodeReport, timeout_s: float, conclude: Conclude) -> bool:
    """Rank 0 calls `conclude`, and all ranks return its answer. A rank that cannot reach rank 0 calls it for itself."""
    answer = None
    try:
        server = None if agent_store() or rank_info.rank else _host_store(rank_info, timeout_s)
        with contextlib.closing(StoreClient(rank_info, timeout_s)) as client:
            base = f"{client.call(current_attempt, rank_info)}/doctor"
            client.set(f"{base}/{rank_info.rank}", json.dumps(asdict(own)))
            client.add(f"{base}/present", 1)
            if rank_info.rank:
                # A launcher ends all ranks when one fails, so none leaves before rank 0 has printed.
                if not (reply := _wait_for(client, f"{base}/answer", bool, 2 * timeout_s)):
                    raise StoreLostError(f"Rank 0 has not answered for {2 * timeout_s:g} s")
                answer = reply == "True"
                client.add(f"{base}/present", -1)
            else:
                _wait_for(client, f"{base}/present", lambda count: int(count) >= rank_info.world_size, timeout_s)
                posted = (client.peek(f"{base}/{rank}") for rank in range(rank_info.world_size))
                reports = [NodeReport.from_dict(json.loads(text)) for text in posted if text]
                answer = conclude(reports, _differences(reports, rank_info.world_size))
                sys.stdout.flush()
                client.set(f"{base}/answer", str(answer))
                _wait_for(client, f"{base}/present", lambda count: int(count) <= 1, LEAVE_WAIT_S)
        del server  # Rank 0 had to keep it alive until here.
    except StoreLostError as error:
        if answer is None:
            return conclude([own], [problem(_TOPIC, f"rank {rank_info.rank} cannot meet the others: {error}", _REACH)])
    return bool(answer)


def _differences(reports: Sequence[NodeReport], world_size: int) -> list[Finding]:
    findings = []
    if missing := set(range(world_size)) - {each.rank for each in reports}:
        findings.append(problem(_TOPIC, f"{format_ranks(missing)} did not report", f"{_REACH} Or raise --timeout."))
    for fact in dict.fromkeys(name for each in reports for name in each.facts):
        by_value = defaultdict(list)
        for report in reports:
            by_value[report.facts.get(fact, "none")].append(report)
        if len(by_value) > 1:
            values = "; ".join(f"{value} on {format_hosts(same)}" for value, same in by_value.items())
            cure = "Use one image and one kind of node. Nodes that differ share only the kernels that suit both."
            findings.append(warning(_TOPIC, f"they differ in {fact}: {values}", cure))
    return findings or [ok(_TOPIC, f"all {world_size} ranks, on {format_hosts(reports)}, have the same stack")]


def format_hosts(reports: Sequence[NodeReport], limit: int = 4) -> str:
    hosts = list(dict.fromkeys(each.host for each in reports))
    return ", ".join(hosts[:limit]) + f" and {len(hosts) - limit} more" * (len(hosts) > limit)


def _host_store(rank_info: RankInfo, timeout_s: float) -> object:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    timeout = timedelta(seconds=timeout_s)
    try:
        return TCPStore(rank_info.host, rank_info.port, None, True, timeout, wait_for_workers=False)
    except RuntimeError as error:
        raise StoreLostError(f"Port {rank_info.port} cannot be served ({describe(error)})") from None


def _wait_for(client: StoreClient, key: str, is_ready: Callable[[str], bool], timeout_s: float) -> str:
    """Returns the value, ready or not."""
    deadline = time.monotonic() + timeout_s
    polls = ((now, client.peek(key)) for now in client.polls())
    return next(value for now, value in polls if is_ready(value) or now > deadline)
