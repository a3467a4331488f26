"""Tracks which step is running, to report the compiles that come after the first step of a phase."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from ..report import LateCompile
from ..utils.log import log, printable

SETUP = "setup"  # Nothing is late between set-up and the first step.
FIRST_USE = "its first use"
MAX_LATE = 100
_WARN_AT_REPEATS = (1, 10, 100, 1000)


class Phases:
    """The current step of one process, and the compiles that were late."""

    def __init__(self) -> None:
        self.late: list[LateCompile] = []
        self.are_named = True  # By the program or its trainer. Otherwise only the optimizer's steps are known.
        self._current_step: tuple[str, int | None] | None = None
        self._seen_phases: set[str] = set()
        self._open_scopes = 0
        self._repeats: Counter[str] = Counter()

    def enter(self, phase: str, step: int | None) -> bool:
        """Note the step that starts. Returns `True` for the first one of its phase."""
        self._current_step = None if phase == SETUP else (phase, step)
        is_first = phase not in self._seen_phases
        if step is not None:
            self._seen_phases.add(phase)
        return is_first

    @contextlib.contextmanager
    def expecting_compiles(self) -> Iterator[None]:
        self._open_scopes += 1
        try:
            yield
        finally:
            self._open_scopes -= 1

    def note(self, name: str, cause: str, *, warn: bool) -> None:
        """Record a compile, if it is late. Only one rank passes `warn=True`."""
        if not (event := self.record(name, cause)):
            return
        self._repeats[name] += 1
        if warn and self.is_surprising(event) and (repeats := self._repeats[name]) in _WARN_AT_REPEATS:
            log.warning("%s%s", event, f" (late for the {repeats}th time)" * (repeats > 1))

    def record(self, name: str, cause: str, place: str = "") -> LateCompile | None:
        """`None` for a compile that is not late."""
        if self._current_step is None or self._open_scopes:
            return None
        event = LateCompile(printable(name), *self._current_step, printable(cause), printable(place))
        if len(self.late) < MAX_LATE:
            self.late.append(event)
        return event

    def is_surprising(self, event: LateCompile) -> bool:
        """A loop that names no steps may just be starting its next phase."""
        return event.cause != FIRST_USE or (event.step is not None and self.are_named)
