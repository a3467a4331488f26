"""Puts Inductor's kernels on the job's compile queue, and compiles those that this rank takes from it.

A task is JSON: the kernel's name, the source of its module, one config or `null` for all that it has, and the GPU's
bytes of shared memory if it is a choice that may be dropped.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton

from ... import patch_table
from ...patches import Patches
from ...utils.signals import suppress
from .. import device
from ..autotune.tasks import short_text
from ..context import CompileContext, sharing_context
from ..error_notes import explain
from ..pool.board import Runner
from ..pool.queue import Batch, Priority
from ..triton import compile_state, kernel_key
from ..versions import CACHE_VARIABLE, INDUCTOR_VARIABLE
from . import async_compile, dropped_choices
from .pending_work import is_gpu_idle
from .sources import identity_of

_WORKER_VARIABLES = (CACHE_VARIABLE, INDUCTOR_VARIABLE, "TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH")


class _ThreadState(threading.local):
    """What this thread's compiles are for."""

    priority: Priority | None = None  # Set while it lowers a graph.
    are_candidates = False


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.BUNDLING, _bundle)
    patches.apply(patch_table.STATIC_LOAD, _load_binary)


def tasks_of(tuner: Any, name: str, source: str) -> list[str]:
    """One for each config of a kernel. The last comes first, since Inductor itself begins with the first."""
    configs = getattr(tuner, "configs", None) or ()
    return [task(name, source, config if len(configs) > 1 else None) for config in reversed(configs)]


def task(name: str, source: str, config: Any = None, shared_bytes: int | None = None) -> str:
    fields = config and [config.kwargs, config.num_warps, config.num_stages]
    return json.dumps([name, source, fields, shared_bytes])


def post(context: CompileContext, tasks: Sequence[str], priority: Priority | None = None) -> list[Batch]:
    """By default the tasks have the priority of the graph that is being lowered."""
    if kernel_key.backend_key(context.faults):  # A worker or a peer may lack the patch, and would compile in vain.
        return []
    priority = (_thread.priority or Priority.GRAPH) if priority is None else priority
    return context.board.post(_runner(), tasks, identity_of, priority)


def finish(context: CompileContext, batches: Sequence[Batch], on_progress: Callable[[], None]) -> None:
    context.board.finish(_runner(), batches, on_progress)


def helping(context: CompileContext) -> contextlib.AbstractContextManager[None]:
    """For a block in which this rank waits, and so can compile for any other."""
    return context.board.open(_runner(), is_idle=True)


@contextlib.contextmanager
def lowering(context: CompileContext, *, is_early: bool) -> Iterator[None]:
    """For a block in which this rank lowers a graph."""
    with context.board.open(_runner(), is_idle=False):
        outer, _thread.priority = _thread.priority, Priority.EARLY_GRAPH if is_early else Priority.GRAPH
        try:
            yield
        finally:
            _thread.priority = outer


def is_making_final_kernels() -> bool:
    return _thread.priority is not None and not _thread.are_candidates


@contextlib.contextmanager
def trying_candidates() -> Iterator[None]:
    """The block's kernels stay out of the graph's bundle, and their errors get no note."""
    outer, _thread.are_candidates = _thread.are_candidates, True
    try:
        with explain.silenced(), compile_state.tuning():
            yield
    finally:
        _thread.are_candidates = outer


def _bundle(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not _thread.are_candidates:
        original(*args, **kwargs)


def _load_binary(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor's loader holds the GIL while it waits for the GPU, which would stop threads that peers wait for."""
    if (context := sharing_context()) and context.queue.running:
        with context.faults.guard("waiting for the compiles of this rank's threads", "the kernel is loaded now"):
            deadline = time.monotonic() + context.peers.wait_timeout_s()
            while context.queue.running and time.monotonic() < deadline:
                if device.is_capturing() or is_gpu_idle():
                    break
    return original(*args, **kwargs)


def _runner() -> Runner:
    workers = async_compile.ready_workers()
    async_compile.use_bundled_ptxas()
    variables = {name: os.environ[name] for name in _WORKER_VARIABLES if name in os.environ}
    in_worker = functools.partial(workers.submit, _run_in_worker, variables) if workers else None
    return Runner(_run, in_worker, limit=sys.modules["torch._inductor.async_compile"].get_compile_threads())


def _run_in_worker(variables: dict[str, str], text: str) -> None:
    os.environ.update(variables)
    _run(text)


def _run(text: str) -> None:
    """Compiles what no one has claimed. Whoever needs a kernel that fails here meets the error for itself."""
    if not (context := sharing_context()):
        return
    name, source, fields, shared_bytes = json.loads(text)
    with trying_candidates(), suppress(Exception):
        tuner = load(source)[name]
        for config in (
            [triton.Config(fields[0], num_warps=fields[1], num_stages=fields[2])] if fields else tuner.configs
        ):
            with suppress(Exception), contextlib.ExitStack() as scope:
                compile_it = functools.partial(tuner._precompile_config, config)
                found = compile_state.first_compile_of(compile_it)
                if found and (build := context.cache.try_claim(found[0], scope)):
                    build.config = short_text(config)
                    dropped_choices.compile_unless_dropped(context, build, compile_it, shared_bytes)


@functools.lru_cache(maxsize=4)
def load(source: str) -> dict[str, Any]:
    """A copy of the module that Inductor does not know of, so that none of its state changes."""
    from torch._inductor.codecache import write

    key, path = write(source, "py")  # Triton reads a kernel's source from its file.
    namespace = {"__name__": f"torch._inductor.runtime.compile_tasks.{key}", "__file__": path}
    with open(path) as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), namespace)
    return namespace
