"""Runs the stages of an autotune candidate in a worker process, and stops them if the candidate cannot win.

Triton's own `compile` still runs, on a thread of the pool, so keys, claims, dumps and metadata are as for any kernel.
Its front end runs there too, since it reads the user's Python objects. Each later stage only waits for the worker.
"""

import contextlib
import functools
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import ir
from ..context import CompileContext
from ..pool import ttgir, worker
from ..pool.processes import Worker, WorkerStoppedError
from ..pool.ttgir import Needs
from . import kernel_key
from .compile_state import Cancelled

Stage = Callable[[Any, dict[str, Any]], Any]
_MLIR_STAGES = ["ttir", "ttgir", "llir"]  # They pass a module on, and so run in one process. Later ones pass text.
_MAX_WORKERS = 3  # For one compile. If all of them stop, it counts as a crash.
_BACK_END_OPTIONS = frozenset({"num_warps", "num_stages"})


@dataclass
class CandidateCompile:
    """How one candidate is compiled."""

    context: CompileContext
    should_stop: Callable[[Needs], bool] | None
    # Shared by a tuning's candidates, most of which differ only in the back end.
    front_ends: dict[object, str] = field(default_factory=dict)
    on_crash: Callable[[], None] = lambda: None
    is_background: bool = False
    may_use_worker: bool = True
    _options: Any = None
    _worker: Worker | None = None
    _setup: worker.Setup | None = None
    _input: tuple[Any, dict[str, Any]] | None = None  # The module and metadata that the worker was given.
    _resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies to the compile that this thread runs in the block."""
        with self._resources:
            self._resources.callback(setattr, _thread, "candidate", None)
            _thread.candidate = self
            yield

    def replace_stages(self, backend: Any, stages: dict[str, Stage], options: Any, *arguments: Any) -> None:
        self._options = options
        if kernel_key.backend_key(self.context.faults):  # It was patched after this compile was queued.
            raise Cancelled
        has_workers = self.may_use_worker and self.context.workers.is_enabled
        if has_workers and (names := _stages_for_worker(backend, stages, options)):
            self._connect(backend, options, arguments, names)
            if self._worker:
                stages.update({name: functools.partial(self._in_worker, name) for name in names})
                return
        if self.should_stop and "ttgir" in stages and not _is_altered(options):
            stages["ttgir"] = functools.partial(self._checked, stages["ttgir"], backend)

    def front_end(self, make_ir: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The module as text, for a worker. It is reused if the front end did not read the options that differ."""
        if not self._worker:
            return make_ir(source, *args, **kwargs)
        options = self._options
        others = {name: value for name, value in vars(options).items() if name not in _BACK_END_OPTIONS}
        with self.context.front_end_lock:
            if self.context.queue.closed:
                raise Cancelled
            if (key := (source.hash(), repr(others))) in self.front_ends:
                return self.front_ends[key]
            watched, read = _watching(options)
            text = str(make_ir(source, *(watched if each is options else each for each in args), **kwargs))
            if any(each is options for each in args) and read.isdisjoint({*_BACK_END_OPTIONS, "__dict__"}):
                self.front_ends[key] = text
            return text

    def _connect(self, backend: Any, options: Any, arguments: tuple[Any, ...], names: list[str]) -> None:
        workers = self.context.workers
        with self.context.faults.guard("starting a compile worker", "candidates compile on threads"):
            try:
                self._setup = worker.Setup(
                    *(backend.target, dict(vars(options)), arguments, names, worker.fingerprint(backend, options)),
                    *(dict(os.environ), _knobs(), bool(self.should_stop), self.is_background),
                )
                self._worker = self._resources.enter_context(workers.worker(self._setup))
            except Exception:
                if self.context.queue.closed:
                    raise Cancelled from None
                workers.is_enabled = False
                raise

    def _result_of(self, name: str) -> worker.StageResult | str:
        """A worker that has stopped is ended, and another begins again at the first stage."""
        assert self._worker and self._setup
        to_skip = 0
        for _ in range(_MAX_WORKERS):
            try:
                if name == _MLIR_STAGES[0] or to_skip:
                    self._worker.send(self._input)
                for _ in range(to_skip):
                    self._worker.receive()
                return self._worker.receive()  # type: ignore[no-any-return]
            except WorkerStoppedError:
                self._worker.end()
                self._worker = self._resources.enter_context(self.context.workers.worker(self._setup))
                to_skip = self._setup.stages.index(name)
        raise EOFError

    def _in_worker(self, name: str, module: Any, metadata: dict[str, Any]) -> str | bytes:
        self._input = self._input or (module, dict(metadata))
        try:
            result = self._result_of(name)
        except (EOFError, OSError):
            if not self.context.queue.closed:
                self.on_crash()
            raise Cancelled from None
        if isinstance(result, str):
            raise RuntimeError(result)
        metadata.update(result.metadata)
        self._stop_if_futile(result.needs)
        return result.output

    def _checked(self, stage: Stage, backend: Any, module: Any, metadata: dict[str, Any]) -> Any:
        module = stage(module, metadata)
        self._stop_if_futile(ttgir.needs_of(str(module), backend, self._options))
        return module

    def _stop_if_futile(self, needs: Needs | None) -> None:
        if needs and self.should_stop and self.should_stop(needs):
            raise Cancelled


class _ThreadState(threading.local):
    """The candidate that this thread compiles."""

    candidate: CandidateCompile | None = None


_thread = _ThreadState()


def current() -> CandidateCompile | None:
    return _thread.candidate


def _stages_for_worker(backend: Any, stages: dict[str, Stage], options: Any) -> list[str]:
    """The first stages, up to one that the program has wrapped or replaced. A worker would not have that change."""
    names, file = [], worker.source_file(backend)
    for name, stage in stages.items():
        functions = (stage, inspect.getattr_static(backend, f"make_{name}", None))
        if not all(_is_defined_in(function, file) for function in functions):
            break
        names.append(name)
    is_stock = type(backend).__base__.__name__ == "BaseBackend" and not _is_altered(options)  # type: ignore[union-attr]
    return names if is_stock and names[: len(_MLIR_STAGES)] == _MLIR_STAGES else []


def _is_defined_in(function: object, file: str) -> bool:
    function = function.__func__ if type(function) is staticmethod else function
    return type(function) is types.FunctionType and function.__code__.co_filename == file


def _is_altered(options: Any) -> bool:
    """Whether Triton or a profiler works on the module between or within the stages."""
    return ir.is_read_back() or any(map(vars(options).get, ("ir_override", "instrumentation_mode")))


def _knobs() -> worker.Knobs:
    """The values that the program has assigned in `triton.knobs`. Hooks, which run in the rank, are left out."""
    return {
        name: {knob: value for knob, value in vars(group).items() if isinstance(value, str | int | None)}
        for name, group in worker.knob_groups().items()
    }


def _watching(options: Any) -> tuple[Any, set[str]]:
    """A copy of the options, and the set of the attributes that are read from it."""
    read: set[str] = set()

    class Watched(type(options)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    watched: Any = object.__new__(Watched)
    vars(watched).update(vars(options))
    read.clear()
    return watched, read
