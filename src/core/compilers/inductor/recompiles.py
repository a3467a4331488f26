"""Reports the graphs that `torch.compile` compiles late: after the first step of a phase."""

import re
import sys

from ...reporting.phases import FIRST_USE, Phases


class RecompileMonitor:
    """Finds new graphs in Dynamo's own counters, which costs nothing while none compiles."""

    def __init__(self) -> None:
        self._graphs = 0
        self._failures: dict[int, int] = {}

    def check(self, phases: Phases, *, warn: bool) -> None:
        dynamo = sys.modules.get("torch._dynamo.utils")
        graphs = dynamo.counters.get("stats", {}).get("unique_graphs", 0) if dynamo else 0
        is_new, self._graphs = graphs > self._graphs, graphs
        if not dynamo or not is_new:
            return
        explained = False
        for code, failures in list(dynamo.guard_failures.items()):
            if len(failures) > self._failures.get(id(code), 0):
                text = str(getattr(failures[-1], "reason", failures[-1])).strip()
                reason = re.sub(r"^\d+/\d+: ", "", text).partition("\n")[0]
                phases.note(f"graph {code.co_name}", reason, warn=warn)
                explained = True
            self._failures[id(code)] = len(failures)
        if not explained:
            phases.note("a graph", FIRST_USE, warn=warn)
