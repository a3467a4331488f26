"""Shares TileLang's kernels, and keeps its live cache off network mounts.

`KernelCache.cached` looks on the disk, compiles after a miss, and saves a folder of files. That folder is the entry.
"""

import contextlib
import functools
import os
import re
import shutil
import struct
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import patch_table
from ..cache import placement
from ..cache.run_dirs import LockedDir
from ..entries import EntryKey, EntryKind, Files
from ..guards import jit_caches
from ..patches import Patches
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.log import describe, log
from ..utils.signals import suppress
from . import host, kernels, verify
from .context import CompileContext, sharing_context
from .locations import TILELANG, first_users_folder

_GUARD = ("sharing a kernel of TileLang", "this rank compiles it")
_BACKENDS, _TARGETS = ("tvm_ffi", "cython"), ("cuda", "c")
_DEBUG_OPTION = re.compile(r"dump|verbose|debug|print|visual|profile")
_FLAG_WITH_FILES = re.compile(
    r"""[\s'"\[,=](@|-[IL]|-l(?!ineinfo)|--?(include|isystem|pre-inc|optf|options-f|keep|save-t))"""
)
_CUDA_HEADERS = (
    *("cuda.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "cuda_fp4.h", "cuda_pipeline.h"),
    *("cooperative_groups.h", "math_constants.h", "mma.h"),
)
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_CUBIN = re.compile(rb"\x7fELF\x02.{13}\xbe\x00", re.DOTALL)  # An ELF header whose machine is CUDA.


@dataclass
class _Call:
    """One call of `cached`."""

    scope: contextlib.ExitStack
    to_publish: kernels.SharedKernel | None = None
    key: str = ""  # TileLang's.


class _ThreadState(threading.local):
    call: _Call | None = None


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.TILELANG_COMPILE, _cached)
    patches.apply(patch_table.TILELANG_LOOKUP, _load)


def place_on_import(patches: Patches, settings: Settings, faults: Faults) -> None:
    """`tilelang.env` is imported before TileLang makes a folder, and the variable is read at each use."""

    def place(_: object) -> None:
        with faults.guard("placing the cache of TileLang", "it stays where it is"):
            # AMD's kernels are not shared, so no archive would make up for the move.
            if patch_table.TILELANG_COMPILE.targets[0].applies() and not sys.modules["torch"].version.hip:
                _leave_network_mount(patches, settings)

    patches.on_import("tilelang.env", place)


def _leave_network_mount(patches: Patches, settings: Settings) -> None:
    folders = jit_caches.TILELANG.folders
    if not all(folders) or not placement.network_type(Path(os.path.abspath(folders[0]))):
        return
    found = TILELANG.place(settings)
    if found.is_copy:
        with suppress(OSError):  # The lock keeps other jobs from removing the copy.
            patches.on_undo(LockedDir(found.folder, shared=True).close)
    patches.variable(jit_caches.TILELANG.variable, jit_caches.list_of([str(found.folder), *folders]))
    # No archive has the results of TileLang's own tuner, so each new node would search again.
    moved = {str(found.folder): folders[0]}
    patches.apply(patch_table.TILELANG_TUNER, lambda original, root: original(moved.get(root, root)))


def _cached(original: Callable[..., Any], cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as scope:
        scope.callback(setattr, _thread, "call", _thread.call)
        call = _thread.call = _Call(scope)
        compiled = original(cache, *args, **kwargs)
        if kernel := call.to_publish:
            kernel.publish(functools.partial(_files_of, cache, call.key, compiled, kernel.context.settings.verify))
        return compiled


def _load(original: Callable[..., Any], cache: Any, key: str, /, *request: Any) -> Any:
    """Asks the node's cache, then TileLang's folders, and only then the job.

    What TileLang's folders hold is not passed on, since a process that is not plain may have saved it there.
    """
    call, entry_key = _thread.call, None
    if call and (context := sharing_context()):
        with context.faults.guard(*_GUARD):
            entry_key = _entry_key(key, *request)
            kernels.note_folder(context.root, EntryKind.TILELANG, first_users_folder(_env().get_cache_read_dirs()))
    if not (call and context and entry_key):
        return original(cache, key, *request)

    kernel = kernels.SharedKernel(context, entry_key, call.scope, _to_compare)
    if not context.settings.verify and not context.cache.on_node(entry_key):
        try:
            if (found := original(cache, key, *request)) is not None:
                context.cache.count_as_cached(entry_key)
                return found
        except ValueError as error:
            _drop_if_damaged(context, cache, key, error)
    with context.faults.guard(*_GUARD):
        if entry := kernel.find():
            found = cache._load_kernel_from_path(str(entry.folder), *request)
            cache._tag_kernel_cache_entry(found, key, str(entry.folder))
            return found
    call.to_publish, call.key = kernel, key
    return None


def _entry_key(key: str, backend: Any, _: Any, options: Any, flags: Any, function: Any, *rest: Any) -> EntryKey | None:
    """TileLang's key covers the function, the target, the options and the versions. `None` if that is not enough."""
    target, name = backend.target.kind.name, str(function.attrs.get("global_symbol"))
    if backend.execution_backend.name not in _BACKENDS or target not in _TARGETS:
        return None
    variables = [os.environ.get(variable, "") for variable in _NVCC_VARIABLES]
    if _FLAG_WITH_FILES.search(repr([flags, options, variables])):
        return None
    if _is_debugging(options or {}) or not _is_as_installed():
        return None
    compiler = sys.modules["tilelang.contrib.cc"].get_cplus_compiler()
    if not compiler or not _has_only_known_headers(function, target, compiler):
        return None
    machine = host.identity(compiler) if target == "c" else None
    return kernels.entry_key(EntryKind.TILELANG, name, key, variables, _env().is_span_enable(), machine)


def _has_only_known_headers(function: Any, target: str, compiler: str) -> bool:
    """The script has the user's C++ as escaped strings. What TileLang adds to it includes only known headers."""
    source = re.sub(r"\\+[nrt]", " ", function.script(show_meta=True)).replace("\\", "")
    env, is_cuda = _env(), target == "cuda"
    folders = [each for each in (env.TILELANG_TEMPLATE_PATH, is_cuda and env.CUTLASS_INCLUDE_DIR) if each]
    return host.has_only_known_headers(source, compiler, folders, _CUDA_HEADERS if is_cuda else ())


def _is_debugging(options: dict[str, Any]) -> bool:
    env = _env()
    if any(value and _DEBUG_OPTION.search(str(name).lower()) for name, value in options.items()):
        return True
    if env.get_pass_diff_mode() or env.get_lower_trace_mode() or env.is_pass_profile_enabled():
        return True
    checks_races = os.environ.get("TILELANG_ENABLE_DATA_RACE_CHECK", "0").lower() in ("1", "true", "yes", "on")
    return bool(checks_races or env.get_default_verbose() or not env.should_cleanup_temp_files())


def _is_as_installed() -> bool:
    """Not with a callback that rewrites the generated code, or with templates from elsewhere."""
    find = functools.partial(sys.modules["tvm_ffi"].get_global_func, allow_missing=True)
    if any(find(f"tilelang_callback_{target}_postproc") is not None for target in ("cuda", "c_host")):
        return False
    env = _env()
    templates = (Path(each).resolve() for each in (env.CUTLASS_INCLUDE_DIR, env.TILELANG_TEMPLATE_PATH) if each)
    return all(each.is_relative_to(env.TILELANG_PACKAGE_PATH) for each in templates)


def _drop_if_damaged(context: CompileContext, cache: Any, key: str, error: ValueError) -> None:
    """TileLang raises for a damaged entry, and never replaces one."""
    context.stats.add("damaged")
    log.warning("TileLang cannot load a kernel from its cache (%s), so that copy is not used", describe(error))
    if not cache._verify_cache_dir_integrity(folder := cache._get_write_cache_path(key)):
        shutil.rmtree(folder, ignore_errors=True)


def _files_of(cache: Any, key: str, compiled: Any, is_verified: bool) -> Files:
    """Under `verify` the key's folder may hold another process's build, so this one is saved again, by itself."""
    with contextlib.ExitStack() as temporary:
        if is_verified:
            key = f"{key}-{uuid.uuid4().hex}"
            temporary.callback(shutil.rmtree, cache._publish_kernel_to_disk(key, compiled), ignore_errors=True)
        return {path.name: path.read_bytes() for path in Path(cache._get_write_cache_path(key)).iterdir()}


def _to_compare(own: Files, received: Files) -> tuple[verify.Parts, verify.Parts]:
    """The rest of a library holds the names of temporary files."""

    def parts(files: Files) -> verify.Parts:
        sources = {name: data.decode().splitlines() for name, data in files.items() if name.endswith(".cu")}
        cubins = [data[found.start() :] for data in files.values() for found in _CUBIN.finditer(data)]
        with suppress(struct.error):  # It is compressed.
            sources["machine code"] = [line for cubin in cubins for line in verify.instructions(cubin)]
        return sources

    return parts(own), parts(received)


def _env() -> Any:
    return sys.modules["tilelang.env"].env
