"""The hooks on Inductor's reads and writes, which check its files and bring in those of a read-only cache.

Inductor trusts any file that exists. A flipped bit in generated code gives wrong numbers, and a library that a killed
linker left short causes a SIGBUS.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock

from ... import patch_table
from ...patches import Patches
from ...recorder.stats import Stats
from ...utils.faults import Faults
from ...utils.files import read_if_possible
from ...utils.signals import raise_if_from_signal, suppress
from .cache_dir import AS_STOCK, InductorCacheDir, codecache, folder_of_key
from .graphs.donated_buffers import key_apart_if_retained

_TUNING = ".best_config"


class CodeCacheHooks:
    """Records a checksum for each file that Inductor writes, and verifies it before Inductor reads the file."""

    def __init__(self, patches: Patches, faults: Faults, stats: Stats, read_only: Path | None) -> None:
        self._faults = faults
        self._folder = InductorCacheDir(patches, faults, stats, read_only)
        patches.apply(patch_table.CODE_WRITE, self._write_code)
        patches.apply(patch_table.FILE_WRITE, self._write)
        patches.apply(patch_table.TUNING_WRITE, self._put_tuning)
        patches.apply(patch_table.LIBRARY_BUILD, self._build_library)
        patches.apply(patch_table.DONATED_BUFFERS, key_apart_if_retained)
        patches.apply(patch_table.GRAPH_LOOKUP, self._check_graphs)
        patches.apply(patch_table.AUTOGRAD_LOOKUP, self._check_graphs)
        patches.apply(patch_table.GRAPH_LOAD, self._load_graph)
        patches.apply(patch_table.KERNEL_SOURCE, self._check_kernel_source)

    def _write(self, original: Callable[..., None], path: Any, content: str | bytes, *args: Any, **kwargs: Any) -> None:
        data = content if isinstance(content, bytes) else content.encode()
        with self._faults.guard("sealing a file of Inductor's", "it is not checked"), suppress(OSError):
            if (checksums := self._folder.checksums()) and (relative := checksums.relative(path)):
                checksums.record(relative, data)
        try:
            original(path, content, *args, **kwargs)
        except OSError as error:
            raise_if_from_signal(error)
            if not str(path).endswith(_TUNING):
                raise
            self._faults.warn_once(_TUNING, f"Inductor's tuning results cannot be saved ({error})")

    def _put_tuning(self, original: Callable[..., None], backend: Any, path: str, data: bytes) -> None:
        """Up to torch 2.7 Inductor writes these in place, where a neighbour can read half of one."""
        codecache().write_atomic(path, data, make_dirs=True)

    def _write_code(self, original: Callable[..., tuple[str, str]], content: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            key, path = original(content, *args, **kwargs)
        except OSError as error:
            raise_if_from_signal(error)
            self._folder.move_away(error)
            key, path = original(content, *args, **kwargs)
        if self._folder.drop_unless_equal(path, content):
            codecache().write_atomic(path, content)
        return key, path

    def _load_graph(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        with self._faults.guard("checking a graph's code", AS_STOCK):
            self._folder.drop_unless_equal(codecache().get_path(graph.cache_key, "py")[2], graph.source_code)
        return original(graph, *args, **kwargs)

    def _check_kernel_source(self, original: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
        """Checks a kernel's source and tuning result here, since a worker reads them before it has our hooks."""
        with self._faults.guard("checking a kernel's source", AS_STOCK), suppress(OSError):
            _, path = codecache().write(args[1] if len(args) > 1 else kwargs["source_code"], "py")
            self._folder.check_all(Path(path).parent.name, f"*{_TUNING}")
        return original(compiler, *args, **kwargs)

    def _check_graphs(self, original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        with self._faults.guard("checking a cached graph", AS_STOCK):
            self._folder.check_all(folder_of_key(key), "[!.]*")
        return original(key, *args, **kwargs)

    def _build_library(self, original: Callable[..., None], lock_path: str, builders: Any, *args: Any) -> None:
        """Holds our own lock until the library has a checksum, and takes Inductor's to wait for stock processes."""
        timeout_s = codecache().LOCK_TIMEOUT
        checksums, unbuilt = None, []
        with contextlib.ExitStack() as held:
            with self._faults.guard("checking a library of Inductor's", AS_STOCK), suppress(OSError):
                if checksums := self._folder.checksums():
                    held.enter_context(filelock.FileLock(f"{lock_path}.seal", timeout=timeout_s))
                    with filelock.FileLock(lock_path, timeout=timeout_s):
                        targets = list(filter(None, map(checksums.relative, _targets(builders, args))))
                        self._folder.copy_from_read_only(checksums, targets)
                        unbuilt = [target for target in targets if self._folder.read_intact(checksums, target) is None]
                        for target in unbuilt:
                            checksums.record(target, None)
            original(lock_path, builders, *args)
            with self._faults.guard("sealing a library of Inductor's", "it is rebuilt"), suppress(OSError):
                for target in unbuilt:
                    assert checksums
                    checksums.record(target, read_if_possible(checksums.folder / target))


def _targets(builders: Any, more: Sequence[Any]) -> list[str]:
    """The files that a build writes. Depending on its version, torch passes one builder, several, or a path."""
    each = builders if isinstance(builders, list | tuple) else [builders]
    return [one.get_target_file_path() for one in each if not isinstance(one, str)] or list(more[:1])
