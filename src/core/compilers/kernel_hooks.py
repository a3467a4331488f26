"""Patches around Triton's compile, which tell the cache manager what Triton itself does not."""

import functools
import gc
import json
import sys
from collections.abc import Callable
from typing import Any

from ..patches import Patches
from . import first_launch, ir, late, manager
from .explain import explain
from .versions import triton_modules, triton_version

_BUILD_FUNCTIONS = ("_build", "compile_module_from_src", "make_stub")


def install(patches: Patches) -> None:
    """Patches what `compile` calls, not `compile`: kernels keep references to that, and workers are already in it."""
    compiler = sys.modules["triton.compiler.compiler"]
    patches.around(compiler.ASTSource, "hash", late.remember_source)
    patches.around(compiler.ASTSource, "make_ir", _releasing)
    for backend in _backends(compiler):
        patches.around(backend, "add_stages", _add_stages)
    for module in triton_modules():
        for function in _BUILD_FUNCTIONS:
            if callable(vars(module).get(function)):
                patches.around(module, function, _releasing)
    if ir.can_rebuild():
        patches.around(compiler.CompiledKernel, "__init__", _with_lazy_ir)
    first_launch.install(patches)
    if triton_version() < (3, 0):
        # This version puts the text of a frozenset in its key, whose order differs in every process.
        patches.set(compiler, "frozenset", tuple)
        # And a launcher's key has tuples after a compile, but lists after a cache hit.
        patches.around(sys.modules["triton.compiler.make_launcher"], "make_so_cache_key", _launcher_key)


def select_manager(patches: Patches) -> Any:
    """See that the variable decides which manager Triton uses. Gives a class that the user had set in Python."""
    cache = vars(sys.modules["triton.runtime.cache"])
    if remembered := {name: value for name, value in cache.items() if name.startswith("__cache_cls")}:
        # Before `knobs`, Triton keeps the last class after the variable is unset.
        patches.on_undo(lambda: cache.update(remembered))
    knobs = sys.modules.get("triton.knobs")
    overrides = vars(knobs.cache) if knobs else {}
    hidden = {name: overrides.pop(name) for name in ("manager_class", "dir") if name in overrides}
    patches.on_undo(lambda: overrides.update(hidden | overrides))
    return hidden.get("manager_class")


def compiled_so_far() -> int:
    kernel = sys.modules["triton.compiler.compiler"].CompiledKernel
    return sum(type(found) is kernel for found in gc.get_referrers(kernel))


def _backends(compiler: Any) -> list[type]:
    if hasattr(compiler, "CUDABackend"):
        return [compiler.CUDABackend]
    return [backend.compiler for backend in compiler.backends.values()]


def _releasing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        try:
            explain(error)  # First, so that the ranks which wait for this build are told the cause.
        finally:
            manager.abandon_builds(error)
        raise


def _add_stages(original: Callable[..., Any], backend: Any, stages: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    result = _releasing(original, backend, stages, *args, **kwargs)
    stages.update({name: functools.partial(_releasing, stage) for name, stage in stages.items()})
    return result


def _launcher_key(
    original: Callable[..., str], version: str, signature: Any, constants: Any, ids: Any, **kw: Any
) -> str:
    return original(version, signature, constants, json.dumps(ids), **kw)


def _with_lazy_ir(original: Callable[..., None], kernel: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    original(kernel, source, *args, **kwargs)
    if ir.STAGES.isdisjoint(kernel.asm):
        kernel.asm = ir.LazyAsm(kernel.asm, functools.partial(_rebuild, source, kernel.metadata))


def _rebuild(source: Any, metadata: Any) -> dict[str, Any]:
    def as_tuples(value: Any) -> Any:  # The options have been through JSON.
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    options = {name: as_tuples(value) for name, value in metadata._asdict().items()}
    with manager.uncached():
        kernel = sys.modules["triton.compiler.compiler"].compile(source, target=metadata.target, options=options)
    return dict(kernel.asm)
