"""The patches that add notes to errors of loading and launching. A kernel loses them after its first launch.

Triton calls `_init_handles` and reads `run` on every launch, so patching either would slow every launch down.
The error of a later launch is explained where it leaves a scope of the job, or ends the program.
"""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ... import patch_table
from ...diagnosis import notes
from ...patches import Patches
from .explain import add_reasons, collecting, copy_last_notes, explain, explaining, silenced, without_dynamo
from .frames import Launch


def install(patches: Patches) -> None:
    base = sys.modules["triton.compiler.compiler"].CompiledKernel
    watched = _first_launch_class(base)
    patches.apply(patch_table.FIRST_LAUNCH, functools.partial(_watch_first_launch, base, watched))
    patches.apply(patch_table.DRIVER_START, explaining)
    patches.apply(patch_table.LATER_LAUNCH, _excepthook)
    patches.apply(patch_table.INDUCTOR_LAUNCHER, _make_launcher)
    patches.apply(patch_table.INDUCTOR_PRECOMPILE, _precompile)
    patches.apply(patch_table.NO_CONFIGS_ERROR, _with_last_error)
    patches.apply(patch_table.WRAPPING_ERRORS, _keeping_notes)


def _first_launch_class(base: Any) -> type:
    """A subclass is used because an attribute would end up in the graphs that Inductor pickles."""

    class CompiledKernel(base):  # type: ignore[misc]
        """A kernel that has not launched yet. Its first launch changes its class back to Triton's."""

        def _init_handles(self) -> None:
            explaining(super()._init_handles)  # This is where a launcher is built.

        def __getattribute__(self, name: str) -> Any:
            found = super().__getattribute__(name)
            if name != "run":
                return found
            self.__class__ = base
            # A caller outside Triton may cache `run`, and our wrapper would then slow all its launches.
            if not str(sys._getframe(1).f_globals.get("__name__")).startswith("triton."):
                return found

            def launch(*args: Any, **kwargs: Any) -> Any:
                try:
                    return found(*args, **kwargs)
                except Exception as error:
                    self.__class__ = CompiledKernel
                    explain(error, Launch(self, args[:3]))
                    raise

            return without_dynamo(launch)

    return CompiledKernel


def _watch_first_launch(base: type, watched: type, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    original(kernel, *args, **kwargs)
    if type(kernel) is base:
        kernel.__class__ = watched


def _excepthook(original: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    try:
        explain(error)
    finally:
        original(kind, error, trace)


def _make_launcher(original: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    launcher = explaining(original, compiled, *args, **kwargs)
    scope = getattr(launcher, "__globals__", {})
    if runner := scope.get("runner"):

        def first_run(*args: Any, **kwargs: Any) -> Any:
            try:
                result = runner(*args, **kwargs)
            except Exception as error:
                explain(error, Launch(compiled.kernel, args[:3], compiled.config))
                raise
            scope["runner"] = runner
            return result

        # Inductor finds a launcher's kernel this way, to unload the candidates that lost.
        vars(first_run)["__self__"] = getattr(runner, "__self__", None)
        scope["runner"] = first_run
    return launcher


def _precompile(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """When no config works, Inductor raises a new error that quotes only the last one's."""
    if str(getattr(tuner, "inductor_meta", {}).get("kernel_name")).endswith("DESCRIPTIVE_NAME"):
        with silenced():  # A kernel gets its name once it is chosen.
            return original(tuner, *args, **kwargs)
    try:
        with collecting() as errors:
            return original(tuner, *args, **kwargs)
    except Exception as error:
        if errors and not notes.ours(error):
            notes.copy_notes(errors[-1], error)
        if len(errors) > 1:
            add_reasons(error, tuner.fn.__name__, errors)
        explain(error)
        raise
    finally:
        errors.clear()  # Their tracebacks hold this frame.


def _with_last_error(original: Callable[..., None], error: Exception, /, *args: Any) -> None:
    """Covers a worker's first `precompile`, which began before the worker had our hooks."""
    original(error, *args)
    copy_last_notes(error)


def _keeping_notes(original: Callable[..., None], error: Exception, /, *args: Any, **kwargs: Any) -> None:
    original(error, *args, **kwargs)
    if isinstance(inner := getattr(error, "inner_exception", None), Exception):
        notes.copy_notes(inner, error)
