"""Shares the libraries that Inductor builds from its C++ kernels.

One is built in a temporary folder, with none of Inductor's locks held, so a frozen builder blocks no neighbour. It is
then written to Inductor's folder, where Inductor finds it and builds nothing.
"""

import contextlib
import contextvars
import copy
import functools
import os
import re
import shlex
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock

from ... import patch_table
from ...entries import EntryKey, EntryKind, Files
from ...patches import Patches
from ...utils.signals import suppress
from .. import host, kernels, verify
from ..context import CompileContext, sharing_context
from .cache_dir import codecache

_GUARD = ("sharing a C++ kernel", "Inductor builds it")
_FILE = "kernel.so"
_NOT_PLAIN_FLAGS = ("-include", "-isystem", "-iquote", "@", "-save-temps", "-fdump", "-fopt-info", "-fprofile", "--cov")
_SOURCE_PATH = re.compile(rb"/[^\0]+\.(?:cpp|h)\0")


class _DeferredHeader(str):
    """Stands for a precompiled header, which takes longer than most kernels. It is empty, so Inductor uses none."""

    build: Callable[[], str]


def install(patches: Patches) -> None:
    """Call this after `CodeCacheHooks`, whose hook holds a lock."""
    patches.apply(patch_table.CPP_BUILD, functools.partial(_build, set()))
    patches.apply(patch_table.CPP_HEADER, _defer_header)


def _defer_header(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    if kwargs.get("aot_mode") or not sharing_context():
        return original(*args, **kwargs)
    header = _DeferredHeader()
    # A graph's options are context variables, which the threads of Inductor's pool lack.
    header.build = functools.partial(contextvars.copy_context().run, original, *args, **kwargs)
    return header


def _build(seen: set[str], original: Callable[..., None], lock_path: str, builders: Any) -> None:
    """Inductor calls this on a thread of its pool, and again as it loads the library."""
    steps = list(builders) if isinstance(builders, list | tuple) else [builders]
    target = steps[-1].get_target_file_path()
    if target.endswith(".so") and target not in seen and (context := sharing_context()):
        seen.add(target)
        # After an error Inductor compiles as always, so that the error is its own, with its own paths.
        with context.faults.guard(*_GUARD), suppress(sys.modules["torch._inductor.exc"].CppCompileError):
            _provide(context, lock_path, steps)
    if not os.path.exists(target):
        steps = _with_headers(steps)
    original(lock_path, steps if isinstance(builders, list | tuple) else steps[0])


def _provide(context: CompileContext, lock_path: str, steps: Sequence[Any]) -> None:
    target, is_verified = steps[-1].get_target_file_path(), context.settings.verify
    if not (key := _entry_key(steps)):
        return
    kernels.note_folder(context.root, EntryKind.CPP, Path(codecache().cache_dir()))
    if os.path.exists(target) and not is_verified and not context.cache.on_node(key):
        context.cache.count_as_cached(key)  # Inductor's name for it leaves the compiler out, so it is not passed on.
        return
    with contextlib.ExitStack() as scope:
        kernel = kernels.SharedKernel(context, key, scope, _to_compare)
        if entry := kernel.find():
            files = entry.files
        else:
            files = _build_apart(_with_headers(steps))
            kernel.publish(lambda: files)
    with filelock.FileLock(lock_path, timeout=codecache().LOCK_TIMEOUT):
        for name, path in _outputs(steps).items():
            if is_verified or not os.path.exists(path):
                codecache().write_atomic(path, files[name])


def _outputs(steps: Sequence[Any]) -> dict[str, str]:
    """By their names in the entry. Some versions build a missing object file even if its library is there."""
    names = [*(f"{number}.o" for number in range(len(steps) - 1)), _FILE]
    return {name: step.get_target_file_path() for name, step in zip(names, steps, strict=True)}


def _entry_key(steps: Sequence[Any]) -> EntryKey | None:
    """Leaves out where Inductor's folder is. `None` if the build reads or writes files that the name does not cover."""
    folder = codecache().cache_dir() + os.sep
    commands = [shlex.split(step.get_command_line()) for step in steps]
    paths = list(dict.fromkeys(word for command in commands for word in command if word.startswith(folder)))
    sources = [Path(path).read_text() for path in paths if path.endswith(".cpp")]
    if not sources or not all(_is_plain(word, folder) for command in commands for word in command[1:]):
        return None
    # Up to torch 2.7 a kernel includes a header from that folder. Its name stands for its content, and is kept.
    sources = [source.replace(f'#include "{folder}', '"') for source in sources]
    in_torch = tuple(f"-I{each}{os.sep}" for each in sys.modules["torch"].__path__)
    torchs_headers = [word[2:] for command in commands for word in command if word.startswith(in_torch)]
    if not host.has_only_known_headers("\n".join(sources), steps[-1]._compiler, torchs_headers, ["Python.h"]):
        return None
    numbered = [[paths.index(word) if word in paths else word for word in command] for command in commands]
    name = Path(steps[-1].get_target_file_path()).name[:8]
    return kernels.entry_key(EntryKind.CPP, name, sources, numbered, host.identity(steps[-1]._compiler))


def _is_plain(word: str, folder: str) -> bool:
    if word.startswith(_NOT_PLAIN_FLAGS) or (word.endswith((".a", ".o", ".cpp")) and not word.startswith(folder)):
        return False
    return not word.startswith("-I") or os.path.normpath(word[2:]).startswith(_installed_headers())


@functools.cache
def _installed_headers() -> tuple[str, ...]:
    """The folders of torch, Python, the system and the GPU's toolkit."""
    toolkits = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "ROCM_HOME"))
    python = sysconfig.get_path("include"), sysconfig.get_path("include", scheme="posix_prefix")
    folders = *sys.modules["torch"].__path__, *python, "/usr/include", "/usr/local/cuda", *toolkits
    return tuple(map(os.path.normpath, filter(None, folders)))


def _with_headers(steps: Sequence[Any]) -> list[Any]:
    """Copies of the steps that use their precompiled headers, which are built now."""
    copies = list(map(copy.copy, steps))
    for step in copies:
        header = getattr(getattr(step, "_build_option", None), "precompiled_header", None)
        if isinstance(header, _DeferredHeader):
            with _header_lock(os.getpid()):
                step._include_dirs_args = f"-include {header.build()} {step._include_dirs_args}"
    return copies


@functools.cache
def _header_lock(pid: int) -> threading.Lock:
    """Spares each thread the preprocessing. A forked child has its own."""
    return threading.Lock()


def _build_apart(steps: Sequence[Any]) -> Files:
    """Changes the steps. Their folder is beside the target, since `TMPDIR` may be small."""
    targets = [step.get_target_file_path() for step in steps]
    with tempfile.TemporaryDirectory(prefix=".build-", dir=os.path.dirname(targets[-1])) as folder:
        for step in steps:
            step._output_dir = folder
            for name, text in vars(step).items():
                for target in targets if isinstance(text, str) else ():
                    vars(step)[name] = text = text.replace(target, os.path.join(folder, os.path.basename(target)))
            step.build()
        return {name: Path(path).read_bytes() for name, path in _outputs(steps).items()}


def _to_compare(own: Files, received: Files) -> tuple[verify.Parts, verify.Parts]:
    """An assertion holds the path of its source, and a longer one moves every address."""
    loaded = (b"\0".join(verify.sections(files[_FILE], verify.IS_LOADED)) for files in (own, received))
    lengths = [list(map(len, _SOURCE_PATH.findall(each))) for each in loaded]
    if lengths[0] != lengths[1]:
        return {}, {}
    ours, theirs = (list(verify.instructions(files[_FILE])) for files in (own, received))
    return {"machine code": ours}, {"machine code": theirs}
