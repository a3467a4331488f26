"""The autotune candidates of one tuning that failed to compile, load or launch."""

import contextlib
import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ...utils.faults import Faults, user_code
from ...utils.log import describe
from ..error_notes import explain
from .results import median

# Errors that depend only on the kernel, its arguments and the GPU's model, and so would happen again.
_REFUSED = re.compile(
    "out of resource|invalid argument|too many resources requested|PassManager::run failed|Internal Triton PTX codegen"
)
_SHORTAGE = re.compile("out of memory|allocat(e|ion fail)|bad_alloc|No space left|Too many open files", re.IGNORECASE)


class FailedCandidates:
    """Collects the candidates' errors, and decides which are dropped and which are raised."""

    def __init__(self, kernel: str, candidates: int) -> None:
        self._kernel, self._candidates = kernel, candidates
        self._errors: dict[int, Exception] = {}
        self._raised: set[int] = set()  # The tuner would have raised these. The rest it drops by itself.

    @contextlib.contextmanager
    def catching(self, index: int) -> Iterator[None]:
        """Catch one candidate's error. A lone candidate's is raised, as it may be one step of a tuner's own search."""
        try:
            with explain.collecting() as errors:
                yield
        except Exception as error:
            if not (explain.is_droppable(error) and self._candidates > 1):
                explain.explain(error)
                raise
            self._errors[index] = error
            self._raised.add(index)
        else:
            if errors:
                self._errors[index] = errors[0]
        finally:
            errors.clear()  # Their tracebacks hold the kernel's arguments.

    def are_deterministic(self) -> bool:
        """Whether the same candidates would fail in a later job. Call this before `raise_or_warn`."""
        return all(map(is_deterministic, self._errors.values()))

    def raise_or_warn(self, faults: Faults, timings: Iterable[Any]) -> None:
        """If no candidate is left, raise the error that the tuner would have, with the reason for each."""
        errors, self._errors = dict(sorted(self._errors.items())), {}
        if len(errors) == self._candidates > 1 and not any(math.isfinite(median(each)) for each in timings):
            error = errors[min(self._raised or errors)]
            explain.add_reasons(error, self._kernel, list(errors.values()))
            with user_code():
                raise error
        if self._raised:
            first = errors[min(self._raised)]
            faults.warn_once(
                (self._kernel, "dropped"),
                f"{len(self._raised)} of the {self._candidates} autotune candidates of {self._kernel} failed, and the "
                f"rest were timed. The first is {explain.config_of(first)}, with {describe(first)}",
            )


def is_deterministic(error: BaseException) -> bool:
    if isinstance(error, MemoryError | OSError) or _SHORTAGE.search(str(error).rpartition("^")[2]):
        return False
    if isinstance(error, sys.modules["triton.compiler.errors"].CompilationError):  # It wraps the real error.
        return not isinstance(error.__cause__, MemoryError | OSError)
    return bool(_REFUSED.search(str(error)))
