"""The patches around `triton.compile`, which tell the cache manager what Triton itself does not."""

import functools
import gc
import json
import sys
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from .. import ir
from ..context import sharing_context
from ..error_notes import hooks as error_hooks
from . import cache_manager, candidate_stages, compile_state, kernel_key


def install(patches: Patches) -> None:
    patches.apply(patch_table.KERNEL_COMPILE, compile_state.around_compile)
    patches.apply(patch_table.LAUNCHER_BUILD, compile_state.around_launcher_build)
    patches.apply(patch_table.KERNEL_NAME, kernel_key.source_hash)
    patches.apply(patch_table.KERNEL_CACHE, cache_manager.manager_for)
    patches.apply(patch_table.LAUNCHER_CACHE, cache_manager.manager_for)
    patches.apply(patch_table.DEBUG_FOLDERS, lambda original, key: original(kernel_key.take_stock_hash() or key))
    patches.apply(patch_table.BINARY_FOLDER, _binary_folder)
    patches.apply(patch_table.FRONT_END, _make_ir)
    patches.apply(patch_table.STAGES, _add_stages)
    patches.apply(patch_table.LAZY_IR, _with_lazy_ir)
    error_hooks.install(patches)
    # Triton 2.3 puts the text of a frozenset in its key, whose order differs in every process.
    patches.with_targets(patch_table.ORDERED_KEY, lambda module, name: patches.set(module, name, tuple))
    # And a launcher's key has tuples after a compile, but lists after a cache hit.
    patches.apply(patch_table.LAUNCHER_KEY, _launcher_key)


def compiled_so_far() -> int:
    # Each compile asks for Triton's digest of itself. Without one, the search of all objects can be spared.
    own_digest = getattr(sys.modules["triton.runtime.cache"], "triton_key", None)
    cache_info = getattr(own_digest, "cache_info", None)  # A program may have replaced the function.
    if cache_info and not cache_info().currsize:
        return 0
    kernel = sys.modules["triton.compiler.compiler"].CompiledKernel
    return sum(type(found) is kernel for found in gc.get_referrers(kernel))


def _binary_folder(original: Callable[[Any], str], device: Any) -> str:
    """Inductor reads and writes binaries with no call to the cache manager."""
    context = sharing_context()
    return str(context.root) if context and not context.settings.verify else original(device)


def _make_ir(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if candidate := candidate_stages.current():
        return candidate.front_end(original, *args, **kwargs)
    return original(*args, **kwargs)


def _add_stages(original: Callable[..., Any], backend: Any, stages: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    result = original(backend, stages, *args, **kwargs)
    if (candidate := candidate_stages.current()) and not kwargs:
        candidate.replace_stages(backend, stages, *args)
    return result


def _launcher_key(original: Any, version: str, signature: Any, constants: Any, ids: Any, **kw: Any) -> Any:
    return original(version, signature, constants, json.dumps(ids), **kw)


def _with_lazy_ir(original: Callable[..., None], kernel: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    original(kernel, source, *args, **kwargs)
    if ir.STAGES.isdisjoint(kernel.asm):
        rebuild = functools.partial(_rebuild, source, kernel.metadata)
        kernel.asm = ir.LazyAsm(kernel.asm, rebuild, is_exported=_is_exported(source))


def _is_exported(source: Any) -> bool:
    """Whether Inductor will save the kernel's assembly, as AOTInductor does."""
    function = getattr(source, "fn", None)
    tuner = getattr(function, "__globals__", {}).get(source.name)
    return bool(getattr(tuner, "inductor_meta", {}).get("store_cubin"))


def _rebuild(source: Any, metadata: Any) -> dict[str, Any]:
    def as_tuples(value: Any) -> Any:  # The options have been through JSON.
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    options = {name: as_tuples(value) for name, value in metadata._asdict().items()}
    with compile_state.uncached():
        kernel = sys.modules["triton.compiler.compiler"].compile(source, target=metadata.target, options=options)
    return dict(kernel.asm)
