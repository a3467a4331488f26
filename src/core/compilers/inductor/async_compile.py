"""Sizes Inductor's pools of compile workers for the node, and restarts them so that the workers find the job."""

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...utils import resources
from ...utils.faults import Faults
from ...utils.signals import suppress
from ..context import current_context, sharing_context
from ..versions import triton_modules

# A rank starts a pool after this many seconds of compiling without one, which is about what starting one takes.
OWN_KERNELS_S = 4.0
_MIN_POOL_SIZE = 4
_MODULES = ("torch._inductor.async_compile", "torch._inductor.codecache")  # Since torch 2.4, and before.


class _ThreadState(threading.local):
    """Set by `without_workers`."""

    hides_workers = False


_thread = _ThreadState()


class WorkerPools:
    """The sizing policy. Rank 0 gets the node's CPUs, and other ranks start workers only for kernels of their own."""

    def __init__(self, patches: Patches, faults: Faults, share_of_cpus: Callable[[], int]) -> None:
        self._faults, self._share_of_cpus = faults, share_of_cpus
        self.variables: dict[str, tuple[str, str | None]] = {}  # As in `WorkerEnv.variables`.
        self._own_kernels_s = 0.0
        self._has_own_kernels = False
        self._pid = os.getpid()
        # Workers keep the environment that they started with, so stop them now and again when the job closes.
        stop_workers()
        patches.on_undo(lambda: stop_workers() if os.getpid() == self._pid else None)
        # torch 2.7 starts the pool as the module is imported, before we can patch it.
        self._start_delay = Patches()
        patches.on_undo(self._start_delay.undo)
        self._delays_start = _MODULES[0] not in sys.modules and "TORCH_WARM_POOL" not in os.environ
        if self._delays_start:
            self._start_delay.variable("TORCH_WARM_POOL", "0")
            self.variables["TORCH_WARM_POOL"] = ("0", None)
        patches.apply(patch_table.POOL_SIZE, self._start_subprocess_pool)
        patches.apply(patch_table.EXECUTOR_SIZE, self._start_pool)
        patches.apply(patch_table.THREAD_POOL_SIZE, self._start_thread_pool)
        patches.apply(patch_table.POOL_USE, self._uses_pool)
        patches.apply(patch_table.POOL_START, lambda original, owner: None if self._skips_pool() else original(owner))
        patches.apply(patch_table.OWN_KERNELS, self._compile_kernel)
        patches.on_import(_MODULES[0], self._end_start_delay)

    def _end_start_delay(self, module: ModuleType) -> None:
        self._start_delay.undo()
        with self._faults.guard("starting Inductor's worker pool", "it starts at the first kernel"):
            if self._delays_start and not hasattr(module, "maybe_warm_pool") and self._rank() == 0:
                module.AsyncCompile.warm_pool()

    def _rank(self) -> int:
        context = current_context()
        return context.rank if context else 0

    def _uses_pool(self, original: Callable[[Any], bool], owner: Any) -> bool:
        return not _thread.hides_workers and not self._skips_pool() and original(owner)

    def _skips_pool(self) -> bool:
        context = sharing_context()
        waits_for_rank_0 = bool(context and context.peers.are_connected() and context.rank)
        return waits_for_rank_0 and not self._has_own_kernels and not _user_chose_size()

    def _start_pool(self, original: Callable[..., Any], size: int, *args: Any, **kwargs: Any) -> Any:
        if not _user_chose_size():
            slots = resources.compile_slots()
            size = min(size, slots, max(_MIN_POOL_SIZE, self._share_of_cpus()) if self._rank() else slots)
        return original(size, *args, **kwargs)

    def _start_subprocess_pool(self, original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
        self._start_pool(functools.partial(original, pool), *args, **kwargs)

    def _start_thread_pool(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inductor's other thread pool runs the C++ compiler, whose work is not shared."""
        if "triton" in kwargs.get("thread_name_prefix", ""):
            return self._start_pool(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _compile_kernel(self, original: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
        with self._faults.guard("selecting Inductor's ptxas", "ranks may compile a kernel twice"):
            use_bundled_ptxas()
        if not (self._skips_pool() and (context := current_context())):
            return original(compiler, *args, **kwargs)
        before, started = context.stats.counts(), time.monotonic()
        kernel = original(compiler, *args, **kwargs)
        after = context.stats.counts()
        if after.get("received") != before.get("received"):
            self._own_kernels_s = 0.0
        elif after.get("compiled") != before.get("compiled"):
            waited_s = after.get("wait_s", 0) - before.get("wait_s", 0)
            self._own_kernels_s += time.monotonic() - started - waited_s
            if self._own_kernels_s > OWN_KERNELS_S:
                self._has_own_kernels = True
                compiler.warm_pool()
        return kernel


@contextlib.contextmanager
def without_workers(hidden: bool = True) -> Iterator[None]:
    """In the block, Inductor works on this thread as it does while its workers are starting."""
    outer, _thread.hides_workers = _thread.hides_workers, hidden
    try:
        yield
    finally:
        _thread.hides_workers = outer


def ready_workers() -> Any:
    """Inductor's pool of worker processes, if this rank has one that has started."""
    compiler = importlib.import_module(_MODULES[0]).AsyncCompile()
    with without_workers(False):
        are_threads = getattr(compiler, "should_use_thread_workers", bool)()
        return compiler.process_pool() if not are_threads and compiler.use_process_pool() else None


def stop_workers() -> None:
    for module in _pool_modules():
        if module._pool_set:
            module.shutdown_compile_workers()
            _forget_pools(module, "process_pool", "thread_pool")


def after_fork() -> None:
    """The parent's pools have no threads in the child, and work given to them would wait for ever."""
    for module in _pool_modules():
        module._pool_set.clear()
        _forget_pools(module, "pool", "process_pool", "thread_pool")


def _forget_pools(module: Any, *getters: str) -> None:
    for name in vars(module.AsyncCompile).keys() & getters:
        getattr(module.AsyncCompile, name).cache_clear()


def forget_cache_folder() -> None:
    """Make torch 2.3 read `TORCHINDUCTOR_CACHE_DIR` again. It caches the value."""
    with suppress(KeyError, AttributeError):
        sys.modules["torch._inductor.utils"].cache_dir.cache_clear()


def _pool_modules() -> list[Any]:
    loaded = (sys.modules.get(name) for name in _MODULES)
    return [module for module in loaded if hasattr(module, "_pool_set") and hasattr(module, "AsyncCompile")]


def _user_chose_size() -> bool:
    config = sys.modules["torch._inductor.config"]
    return "TORCHINDUCTOR_COMPILE_THREADS" in os.environ or config.compile_threads != config.decide_compile_threads()


def use_bundled_ptxas() -> None:
    """Switch the rank to the `ptxas` that torch bundles, as Inductor's workers do.

    Its version is part of a kernel's key, so a rank and its workers would otherwise give one kernel two keys.
    """
    before = os.environ.get("TRITON_PTXAS_PATH")
    sys.modules["torch._inductor.runtime.compile_tasks"]._set_triton_ptxas_path()
    if os.environ.get("TRITON_PTXAS_PATH") != before:
        for module in triton_modules():
            for name in ("get_ptxas_version", "get_ptxas", "_path_to_binary"):
                getattr(vars(module).get(name), "cache_clear", lambda: None)()
