"""The autotune candidates of one tuning that failed to compile, load or launch."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..faults import Faults, users_code
from ..log import describe
from . import explain
from .winners import median


class Dropouts:
    def __init__(self, kernel: str, candidates: int) -> None:
        self._kernel, self._candidates = kernel, candidates
        self._errors: dict[int, Exception] = {}
        self._raised: set[int] = set()  # The tuner would have raised these. The rest it drops by itself.

    @contextlib.contextmanager
    def catching(self, index: int) -> Iterator[None]:
        """A lone candidate is not dropped: it may be one step of a search that the tuner leads."""
        try:
            with explain.collecting() as errors:
                yield
        except Exception as error:
            with explain.collecting():
                is_dropped = explain.is_droppable(error) and self._candidates > 1
            if not is_dropped:
                explain.explain(error)
                raise
            self._errors[index] = error
            self._raised.add(index)
        else:
            if errors:
                self._errors[index] = errors[-1]
        finally:
            errors.clear()  # Their tracebacks hold the kernel's arguments.

    def conclude(self, faults: Faults, timings: Iterable[Any]) -> None:
        """If no candidate is left, raise the error that the tuner would have, with the reason for each."""
        errors, self._errors = dict(sorted(self._errors.items())), {}
        if len(errors) == self._candidates > 1 and not any(math.isfinite(median(each)) for each in timings):
            error = errors[min(self._raised or errors)]
            explain.add_reasons(error, self._kernel, list(errors.values()))
            with users_code():
                raise error
        if self._raised:
            first = errors[min(self._raised)]
            faults.warn_once(
                (self._kernel, "dropped"),
                f"{len(self._raised)} of the {self._candidates} autotune candidates of {self._kernel} failed, and the "
                f"rest were timed. The first is {explain.config_of(first)}, with {describe(first)}",
            )
