"""Installs the hooks that a rank and its children all need: Inductor's workers, and multiprocessing's processes.

Nothing in the environment tells Triton of the library, so any other child runs as on stock, with or without it.
"""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

import wrapt

from .. import patch_table
from ..patches import Patches

_ENTRY = "compile_once"
_IN_SPAWNED_PROCESS = f"""
try:
    from {__name__} import join_parent
except ImportError:
    pass
else:
    join_parent()
"""

_installed: Patches | None = None  # A forked worker inherits the rank's hooks, so only a spawned one installs any.


class _JoinsWhenUnpickled:
    """Its pickle names nothing of ours, since `multiprocessing.set_executable` may choose a Python without us."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_SPAWNED_PROCESS, {})


def install(patches: Patches) -> None:
    """For a rank."""
    _hook_compilers(patches)
    patches.apply(patch_table.WORKER_JOB, _submit)
    patches.apply(patch_table.TIMING_JOB, _put)
    patches.with_targets(patch_table.SPAWNED_PROCESS, lambda *_: _add_to_new_processes(patches))


def join_parent() -> None:
    for compiler in ("triton", "tilelang", "cutlass"):
        wrapt.register_post_import_hook(_install_hooks, compiler)


def _add_to_new_processes(patches: Patches) -> None:
    """Each new `Process` copies this dict, and is pickled with it if it is spawned."""
    inherited = vars(multiprocessing.current_process())["_config"]
    inherited[_ENTRY] = _JoinsWhenUnpickled()
    patches.on_undo(lambda: inherited.pop(_ENTRY, None))


def _submit(original: Callable[..., Any], pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(pool, _run_job, job, *args, **kwargs)


def _put(original: Callable[..., None], process: Any, job: Any, /, *args: Any, **kwargs: Any) -> None:
    original(process, job and functools.partial(_run_job, job), *args, **kwargs)


def _run_job(job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _install_hooks()
    return job(*args, **kwargs)


def _install_hooks(_compiler: object = None) -> None:
    from .context import current_context  # It imports torch, which a spawned process may never need.

    if not (_installed and _installed.live) and (context := current_context()) and context.worker_hooks:
        with context.install_lock, context.faults.guard("joining the parent's job", "this process compiles for itself"):
            if _installed is not context.worker_hooks:
                _hook_compilers(context.worker_hooks)


def _hook_compilers(patches: Patches) -> None:
    from . import cute, tilelang, versions

    global _installed
    _installed = patches
    cute.install(patches)
    tilelang.install(patches)
    if versions.triton_installed():
        from .triton import hooks

        hooks.install(patches)
