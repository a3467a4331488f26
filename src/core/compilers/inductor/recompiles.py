"""Reads Dynamo's own records: graphs that came from a cache or compiled late, recompiles, and functions given up."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...recorder.phases import FIRST_USE, MAX_LATE, Phases
from ...utils.faults import Faults
from ...utils.files import digest_of
from ...utils.log import log, printable
from ...utils.users_code import is_users_file
from ..context import current_context

_CONVERT_FRAME = "torch._dynamo.convert_frame"
_MAX_EAGER = 20


class RecompileMonitor:
    """Looks at those records after each frame that Dynamo has compiled, and then calls `on_frame`."""

    def __init__(self, phases: Phases, faults: Faults) -> None:
        self._phases, self._faults = phases, faults
        self._graphs = _unique_graphs()
        self._failures = {id(code): len(failures) for code, failures in list(_dynamo_utils("guard_failures").items())}
        self._eager: dict[str, None] = {}
        self._before = _counts()
        self._logged = 0

    def install(self, patches: Patches, on_frame: Callable[[], None]) -> None:
        def compile_frame(original: Callable[..., Any], code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
            eager_before = len(self._eager)
            try:
                return original(code, *args, **kwargs)
            finally:
                with self._faults.guard("reading Dynamo's records", "recompiles are not reported"):
                    self._check(code, has_given_up=len(self._eager) > eager_before)
                    on_frame()

        patches.apply(patch_table.FRAME_COMPILE, compile_frame)
        logger = logging.getLogger(_CONVERT_FRAME)
        logger.addFilter(self._note_limit)
        patches.on_undo(lambda: logger.removeFilter(self._note_limit))

    def figures(self) -> dict[str, Any]:
        counts = {name: max(0, count - self._before[name]) for name, count in _counts().items()}
        return counts | {"eager": tuple(self._eager)}

    def _check(self, code: CodeType, has_given_up: bool) -> None:
        graphs, failures = _unique_graphs(), _dynamo_utils("guard_failures").get(code, [])
        is_new, self._graphs = graphs > self._graphs, graphs
        seen, self._failures[id(code)] = self._failures.get(id(code), 0), len(failures)
        # There is one for each earlier graph of the function, the last that was used first. A reset clears them.
        new_failures = failures[seen:] if seen <= len(failures) else failures
        if has_given_up or not (is_new or new_failures):
            return
        name, place = f"graph {code.co_name}", _place_of(code)
        cause = _cause_of(new_failures[0]) if new_failures else FIRST_USE
        late = self._phases.record(name, cause, place)
        # Ranks whose batches differ fail the same guard with other numbers.
        topic = repr((place, len(failures), late and (late.phase, late.step), re.sub(r"\d+", "", cause)))
        if late and self._phases.is_surprising(late):
            self._log_once_in_job(topic, logging.WARNING, str(late))
        elif new_failures:
            self._log_once_in_job(topic, logging.INFO, printable(f"{name} ({place}) was compiled again: {cause}", 600))

    def _log_once_in_job(self, topic: str, level: int, line: str) -> None:
        self._logged += 1
        context = current_context()
        if self._logged <= MAX_LATE and (not context or context.peers.is_first_to_say(digest_of(os.fsencode(topic)))):
            log.log(level, "%s%s", line, f" (on rank {context.rank})" if context and context.rank else "")

    def _note_limit(self, record: logging.LogRecord) -> bool:
        """Dynamo's warning is its only record of a function that has hit the recompile limit."""
        if "hit config." in str(record.msg) and len(self._eager) < _MAX_EAGER:
            self._eager |= dict.fromkeys(map(printable, re.findall(r"function: (.*)", record.getMessage())))
        return True


def _cause_of(failure: Any) -> str:
    text = str(getattr(failure, "reason", failure)).strip()
    return re.sub(r"^\d+/\d+: ", "", text).partition("\n")[0]


def _place_of(code: CodeType) -> str:
    """For a function of torch's, such as the `forward` of a `Sequential`, that is the line which has called it."""
    callers = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    own = code.co_filename, code.co_firstlineno
    file, line = own if is_users_file(own[0]) else next((each for each in callers if is_users_file(each[0])), own)
    return f"{file}:{line}"


def _dynamo_utils(name: str) -> Any:
    return getattr(sys.modules.get("torch._dynamo.utils"), name, {})


def _unique_graphs() -> int:
    return int(_dynamo_utils("counters").get("stats", {}).get("unique_graphs", 0))


def _counts() -> dict[str, int]:
    compiles = list(getattr(sys.modules.get(_CONVERT_FRAME), "FRAME_COMPILE_COUNTER", {}).values())
    hits = _dynamo_utils("counters").get("inductor", {}).get("fxgraph_cache_hit", 0)
    return {"graph_hits": hits, "recompiles": sum(count - 1 for count in compiles if count)}
