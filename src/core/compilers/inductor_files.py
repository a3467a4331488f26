"""The hooks on Inductor's reads and writes, at which its files are sealed, checked, and passed to and from the archive.

Inductor takes any file that exists for good. A flipped bit in generated code gives wrong numbers, and a library that
a killed linker left short is a SIGBUS.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from .. import patch_table
from ..faults import Faults
from ..patches import Patches
from ..signals import raise_if_from_signal, suppress
from ..tally import Tally
from .inductor_folder import AS_STOCK, InductorFolder, codecache, read

if TYPE_CHECKING:
    from ..archiving.graph_keeper import GraphKeeper

_GRAPH_FOLDERS = ("fxgraph/", "aotautograd/")
_TUNING = ".best_config"


class InductorFiles:
    def __init__(
        self, patches: Patches, faults: Faults, tally: Tally, graphs: "Callable[[], GraphKeeper | None]"
    ) -> None:
        self._faults, self._graphs = faults, graphs
        self._folder = InductorFolder(patches, faults, tally)
        patches.apply(patch_table.CODE_WRITE, self._write_code)
        patches.apply(patch_table.FILE_WRITE, self._write)
        patches.apply(patch_table.TUNING_WRITE, self._put_tuning)
        patches.apply(patch_table.LIBRARY_BUILD, self._link)
        patches.apply(patch_table.GRAPH_LOOKUP, self._graph_folder)
        patches.apply(patch_table.AUTOGRAD_LOOKUP, self._autograd_lookup)
        patches.apply(patch_table.GRAPH_LOAD, self._load_graph)
        patches.apply(patch_table.KERNEL_SOURCE, self._triton)

    def _write(self, original: Callable[..., None], path: Any, content: str | bytes, *args: Any, **kwargs: Any) -> None:
        data = content if isinstance(content, bytes) else content.encode()
        relative = None
        with self._faults.shield("sealing a file of Inductor's", "it is not checked"), suppress(OSError):
            if (seals := self._folder.seals()) and (relative := seals.relative(path)):
                seals.expect(relative, data)
        try:
            original(path, content, *args, **kwargs)
        except OSError as error:
            raise_if_from_signal(error)
            if not str(path).endswith(_TUNING):
                raise
            self._faults.warn_once(_TUNING, f"Inductor's tuning results cannot be saved ({error})")
        if relative and (relative.startswith((*_GRAPH_FOLDERS, "cache/")) or relative.endswith(_TUNING)):
            self._note(relative, data, written=True)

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
        with self._faults.shield("checking a graph's code", AS_STOCK):
            self._folder.drop_unless_equal(codecache().get_path(graph.cache_key, "py")[2], graph.source_code)
        return original(graph, *args, **kwargs)

    def _triton(self, original: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
        """A worker reads the kernel's source and its tuning result before any hook of ours can run there."""
        with self._faults.shield("checking a kernel's source", AS_STOCK), suppress(OSError):
            _, path = codecache().write(args[1] if len(args) > 1 else kwargs["source_code"], "py")
            self._check_all(list(Path(path).parent.glob(f"*{_TUNING}")))
        return original(compiler, *args, **kwargs)

    def _graph_folder(self, original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        self._look_up(folder := original(*args, **kwargs))
        return folder

    def _autograd_lookup(self, original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        self._look_up(os.path.join(codecache().cache_dir(), "aotautograd", key))
        return original(key, *args, **kwargs)

    def _look_up(self, folder: str) -> None:
        with self._faults.shield("restoring graphs", "they are compiled"), suppress(OSError):
            if (graphs := self._graphs()) and (seals := self._folder.seals()):
                for relative, data in graphs.take_restored().items():
                    if self._folder.intact(seals, relative) is None:
                        seals.put(relative, data)
        with self._faults.shield("checking a cached graph", AS_STOCK):
            self._check_all([path for path in Path(folder).glob("*") if not path.name.startswith(".")])

    def _check_all(self, paths: list[Path]) -> None:
        if not (seals := self._folder.seals()):
            return
        found = {relative: self._folder.intact(seals, relative) for relative in map(seals.relative, paths) if relative}
        intact = {relative: data for relative, data in found.items() if data is not None}
        graphs, files = self._graphs(), list(intact)
        for relative in graphs.own_among(files) if graphs and files and _graph_of(files[0]) else files:
            self._note(relative, intact[relative], written=False)

    def _note(self, relative: str, data: bytes, *, written: bool) -> None:
        with self._faults.shield("noting a graph", "it is not archived"), suppress(OSError):
            if graphs := self._graphs():
                graphs.note(relative, data, _graph_of(relative), written=written)

    def _link(self, original: Callable[..., None], lock_path: str, builders: Any, *args: Any) -> None:
        """Our own lock lasts until the library is sealed. Inductor's shows that no stock process is building it."""
        timeout_s = codecache().LOCK_TIMEOUT
        seals, unbuilt = None, []
        with contextlib.ExitStack() as held:
            with self._faults.shield("checking a library of Inductor's", AS_STOCK), suppress(OSError):
                if seals := self._folder.seals():
                    held.enter_context(filelock.FileLock(f"{lock_path}.seal", timeout=timeout_s))
                    with filelock.FileLock(lock_path, timeout=timeout_s):
                        targets = filter(None, map(seals.relative, _targets(builders, args)))
                        unbuilt = [target for target in targets if self._folder.intact(seals, target) is None]
                        for target in unbuilt:
                            seals.expect(target, None)
            original(lock_path, builders, *args)
            with self._faults.shield("sealing a library of Inductor's", "it is rebuilt"), suppress(OSError):
                for target in unbuilt:
                    assert seals
                    seals.expect(target, read(seals.folder / target))


def _graph_of(relative: str) -> str | None:
    return os.path.dirname(relative) if relative.startswith(_GRAPH_FOLDERS) else None


def _targets(builders: Any, more: Sequence[Any]) -> list[str]:
    """By version there is one builder or several, and before builders a path."""
    each = builders if isinstance(builders, list | tuple) else [builders]
    return [one.get_target_file_path() for one in each if not isinstance(one, str)] or list(more[:1])
