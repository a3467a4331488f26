"""Reads Dynamo's own records: graphs that came from a cache or compiled late, recompiles, and functions given up."""

import logging
import re
import sys
from typing import Any

from ...patches import Patches
from ...recorder.phases import FIRST_USE, Phases
from ...utils.log import printable

_CONVERT_FRAME = "torch._dynamo.convert_frame"
_MAX_EAGER = 20


class RecompileMonitor:
    """Finds new graphs in Dynamo's own counters, which costs nothing while none compiles."""

    def __init__(self, patches: Patches) -> None:
        self._graphs = 0
        self._failures: dict[int, int] = {}
        self._eager: dict[str, None] = {}
        self._before = _counts()
        logger = logging.getLogger(_CONVERT_FRAME)
        logger.addFilter(self._note_limit)
        patches.on_undo(lambda: logger.removeFilter(self._note_limit))

    def figures(self) -> dict[str, Any]:
        counts = {name: max(0, count - self._before[name]) for name, count in _counts().items()}
        return counts | {"eager": tuple(self._eager)}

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

    def _note_limit(self, record: logging.LogRecord) -> bool:
        """Dynamo's warning is its only record of a function that has hit the recompile limit."""
        if "hit config." in str(record.msg) and len(self._eager) < _MAX_EAGER:
            self._eager |= dict.fromkeys(map(printable, re.findall(r"function: (.*)", record.getMessage())))
        return True


def _counts() -> dict[str, int]:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    compiles = list(getattr(sys.modules.get(_CONVERT_FRAME), "FRAME_COMPILE_COUNTER", {}).values())
    hits = counters.get("inductor", {}).get("fxgraph_cache_hit", 0)
    return {"graph_hits": hits, "recompiles": sum(count - 1 for count in compiles if count)}
