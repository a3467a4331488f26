"""Has Inductor's workers and multiprocessing's spawned processes install the hooks. A forked process inherits them.

Nothing in the environment tells Triton of the library, so any other child runs as on stock, with or without it.
"""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

import wrapt

from ... import patch_table
from ...patches import Patches

_ENTRY = "compile_once"
_IN_SPAWNED_PROCESS = f"""
try:
    from {__name__} import join_parent
except ImportError:
    pass
else:
    join_parent()
"""


class _JoinsWhenUnpickled:
    """Its pickle names nothing of ours, since `multiprocessing.set_executable` may choose a Python without us."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_SPAWNED_PROCESS, {})


def install(patches: Patches) -> None:
    patches.apply(patch_table.WORKER_JOB, _submit)
    patches.apply(patch_table.TIMING_JOB, _put)
    patches.with_targets(patch_table.SPAWNED_PROCESS, lambda *_: _add_to_new_processes(patches))


def join_parent() -> None:
    wrapt.register_post_import_hook(_install_hooks, "triton")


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


def _install_hooks(_triton: object = None) -> None:
    from . import hooks  # It imports torch and Triton, which a spawned process may never need.

    hooks.install_in_worker()
