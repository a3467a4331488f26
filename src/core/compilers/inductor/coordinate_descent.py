"""Runs the coordinate descent of a generated kernel on one rank, with the neighbours of each step compiled together."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import patch_table
from ...entries import Build
from ...patches import Patches
from ...utils.faults import user_code
from ..autotune.failures import is_deterministic
from ..autotune.results import AutotuneResult
from ..context import CompileContext, sharing_context
from ..pool.queue import Priority
from . import autotune, compile_tasks, decisions

Timer = Callable[[Any], float]  # Inductor's: it compiles a config, makes its launcher and times that.
_NEVER_DESCEND = ("TEMPLATE", "USER_AUTOTUNE")


def install(patches: Patches) -> None:
    patches.apply(patch_table.DESCENT, _descend)


def _descend(original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tuner.heuristic_type.name in _NEVER_DESCEND:  # Before torch 2.9 these get here on every launch.
        return original(tuner, launcher, *args, **kwargs)
    with Patches() as patches:
        if context := sharing_context():
            with context.faults.guard("sharing a coordinate descent", "this rank descends for itself"):
                search = functools.partial(_search, context, tuner, launcher, args, tuner.coordesc_tuner.autotune)
                patches.set(tuner.coordesc_tuner, "autotune", search)
        return original(tuner, launcher, *args, **kwargs)


def _search(
    context: CompileContext,
    tuner: Any,
    launcher: Any,
    args: tuple[Any, ...],
    original: Callable[..., Any],
    timer: Timer,
    start: Any,
    start_ms: float | None = None,
) -> Any:
    """Returns the best config, for which `timer` has made a launcher."""
    with context.faults.guard("sharing a coordinate descent", "this rank descends for itself"):
        descent = Descent(context, tuner, timer, start, lambda timer: original(timer, start, start_ms))
        if decisions.is_measuring():
            return descent.run(lambda: None)
        if autotune.is_shared(context, tuner, args):
            tuning = autotune.tuning_of(tuner, [launcher], args)
            options = {name: value for name, value in tuner.inductor_meta.items() if "coordinate_descent" in name}
            tuning = replace(tuning, identity=("descent", tuning.identity, options))
            result = decisions.decide(context, tuning, descent.measure)
            if not result.is_reusable:
                tuner.save_cache_hook = None  # Inductor would keep the winner in its own cache.
            return descent.adopt(result)
    return original(timer, start, start_ms)


class Descent:
    """One kernel's search. Inductor's own code picks each step, and this compiles what it will ask for next."""

    def __init__(
        self, context: CompileContext, tuner: Any, timer: Timer, start: Any, search: Callable[[Timer], Any]
    ) -> None:
        self._context, self._tuner, self._timer, self._start, self._search = context, tuner, timer, start, search
        self._steps = tuner.coordesc_tuner
        self._values = functools.partial(_values, self._steps)
        self._best, self._best_ms = start, self._steps.lookup_in_cache(start) or math.inf
        self._compiled = [self._values(start)]
        self._is_reusable = True

    def run(self, on_progress: Callable[[], None]) -> Any:
        with decisions.inductors_code():
            return self._search(functools.partial(self._time, on_progress))

    def measure(self, build: Build) -> AutotuneResult:
        config = self._values(self.run(build.progress))
        return AutotuneResult(0, [float(self._best_ms)], is_reusable=self._is_reusable, config=config)

    def adopt(self, result: AutotuneResult) -> Any:
        assert result.config
        for known in (self._start, self._best):
            if self._values(known) == result.config:
                return known
        with user_code(), autotune.answering_with(result.timings[0]):
            self._timer(config := _with(self._start, result.config))
        return config

    def _time(self, on_progress: Callable[[], None], config: Any) -> float:
        if self._values(config) not in self._compiled:
            with self._context.faults.guard("compiling the neighbours of a config", "they compile one by one"):
                self._compile([config, *_neighbours(self._steps, self._best)], on_progress)
        try:
            milliseconds = self._timer(config)
        except Exception as error:  # Inductor drops the config.
            self._is_reusable &= is_deterministic(error)
            raise
        if self._steps.has_improvement(self._best_ms, milliseconds):
            self._best, self._best_ms = config, milliseconds
        return milliseconds

    def _compile(self, configs: list[Any], on_progress: Callable[[], None]) -> None:
        source, tasks = Path(self._tuner.filename).read_text(), []
        for config in configs:
            if self._values(config) not in self._compiled and self._steps.lookup_in_cache(config) is None:
                self._compiled.append(self._values(config))
                tasks.append(compile_tasks.task(self._tuner.fn.__name__, source, config))
        compile_tasks.finish(self._context, compile_tasks.post(self._context, tasks, Priority.NOW), on_progress)


def neighbours_of_configs(tuner: Any) -> list[Any]:
    """The configs that a descent tries first, whichever of the tuner's own configs it starts from."""
    steps = tuner.coordesc_tuner
    found = {str(each): each for config in tuner.configs for each in _neighbours(steps, config)}
    return [config for text, config in found.items() if text not in map(str, tuner.configs)]


def _neighbours(steps: Any, config: Any) -> Iterator[Any]:
    is_valid = getattr(steps, "is_valid_config", lambda _: True)
    for field, value in _values(steps, config).items():
        yield from filter(
            is_valid, (_with(config, {field: other}) for other in steps.get_neighbour_values(field, value))
        )


def _values(steps: Any, config: Any) -> dict[str, int]:
    values = {field: _module().get_field(config, field) for field in steps.tunable_fields}
    return {field: value for field, value in values.items() if value is not None}


def _with(config: Any, values: Mapping[str, int]) -> Any:
    changed = copy.deepcopy(config)
    for field, value in values.items():
        _module().set_field(changed, field, value)
    return changed


def _module() -> Any:
    return sys.modules["torch._inductor.runtime.coordinate_descent_tuner"]
