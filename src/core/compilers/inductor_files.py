"""Checks the files in Inductor's own folder before it loads them, and passes its graphs to and from the archive.

Inductor takes any file that exists for good. A flipped bit in generated code gives wrong numbers, and a library that
a killed linker left short is a SIGBUS.
"""

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import filelock

from ..cache.placement import local_folder, private_name
from ..cache.seals import Seals
from ..faults import Faults
from ..log import log, printable
from ..patches import Patches
from ..tally import Tally
from .inductor_pool import forget_cache_folder
from .versions import INDUCTOR_VARIABLE

if TYPE_CHECKING:
    from ..archiving.graph_keeper import GraphKeeper

_CODECACHE = "torch._inductor.codecache"
_GRAPH_FOLDERS = ("fxgraph/", "aotautograd/")
_TUNING = ".best_config"
_AS_STOCK = "it is loaded as Inductor would"
_CONTENT_NAME_LENGTH = 51


class InductorFiles:
    def __init__(
        self, patches: Patches, faults: Faults, tally: Tally, graphs: "Callable[[], GraphKeeper | None]"
    ) -> None:
        self._patches, self._faults, self._tally, self._graphs = patches, faults, tally, graphs
        self._by_folder: dict[str, Seals | None] = {}
        self._hook(_CODECACHE, "write", self._write_code)
        self._hook(_CODECACHE, "write_atomic", self._write)
        self._hook(_CODECACHE, "_worker_compile_cpp", self._link)
        self._hook(_CODECACHE, "FxGraphCache._get_tmp_dir_for_key", self._graph_folder)
        self._hook("torch._functorch._aot_autograd.autograd_cache", "write_atomic", self._write)
        self._hook("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache._lookup", self._autograd_lookup)
        self._hook("torch._inductor.output_code", "CompiledFxGraph.after_deserialization", self._load_graph)
        self._hook("torch._inductor.async_compile", "AsyncCompile.triton", self._triton)
        self._hook("torch._inductor.runtime.autotune_cache", "_LocalAutotuneCacheBackend._put", self._put_tuning)

    def _hook(self, module: str, dotted: str, hook: Callable[..., Any]) -> None:
        def patch(loaded: ModuleType) -> None:
            class_name, _, name = dotted.rpartition(".")
            if hasattr(owner := getattr(loaded, class_name, None) if class_name else loaded, name):
                self._patches.around(owner, name, hook)

        self._patches.on_import(module, patch)

    def _seals(self) -> Seals | None:
        """For the folder of the moment, which a program may change. `None` if it cannot be written."""
        if (folder := _codecache().cache_dir()) not in self._by_folder:
            self._by_folder[folder] = None
            with contextlib.suppress(OSError):
                Path(folder, private_name()).mkdir(mode=0o700, exist_ok=True)
                seals = self._by_folder[folder] = Seals(Path(folder, private_name()))
                self._patches.on_undo(seals.close)
        return self._by_folder[folder]

    def _write(self, original: Callable[..., None], path: Any, content: str | bytes, *args: Any, **kwargs: Any) -> None:
        data = content if isinstance(content, bytes) else content.encode()
        relative = None
        with self._faults.shield("sealing a file of Inductor's", "it is not checked"), contextlib.suppress(OSError):
            if (seals := self._seals()) and (relative := seals.relative(path)):
                seals.expect(relative, data)
        try:
            original(path, content, *args, **kwargs)
        except OSError as error:
            if not str(path).endswith(_TUNING):
                raise
            self._faults.warn_once(_TUNING, f"Inductor's tuning results cannot be saved ({error})")
        if relative and (relative.startswith((*_GRAPH_FOLDERS, "cache/")) or relative.endswith(_TUNING)):
            self._note(relative, data, written=True)

    def _put_tuning(self, original: Callable[..., None], backend: Any, path: str, data: bytes) -> None:
        """torch 2.7 writes these in place, where a neighbour can read half of one."""
        _codecache().write_atomic(path, data, make_dirs=True)

    def _write_code(self, original: Callable[..., tuple[str, str]], content: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            key, path = original(content, *args, **kwargs)
        except OSError as error:
            self._move_away(error)
            key, path = original(content, *args, **kwargs)
        if self._drop_unless_equal(path, content):
            _codecache().write_atomic(path, content)
        return key, path

    def _load_graph(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        with self._faults.shield("checking a graph's code", _AS_STOCK):
            self._drop_unless_equal(_codecache().get_path(graph.cache_key, "py")[2], graph.source_code)
        return original(graph, *args, **kwargs)

    def _triton(self, original: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
        """A worker reads the kernel's source and its tuning result before any hook of ours can run there."""
        with self._faults.shield("checking a kernel's source", _AS_STOCK), contextlib.suppress(OSError):
            _, path = _codecache().write(args[1] if len(args) > 1 else kwargs["source_code"], "py")
            self._check_all(list(Path(path).parent.glob(f"*{_TUNING}")))
        return original(compiler, *args, **kwargs)

    def _graph_folder(self, original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        self._look_up(folder := original(*args, **kwargs))
        return folder

    def _autograd_lookup(self, original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        self._look_up(os.path.join(_codecache().cache_dir(), "aotautograd", key))
        return original(key, *args, **kwargs)

    def _look_up(self, folder: str) -> None:
        with self._faults.shield("restoring graphs", "they are compiled"), contextlib.suppress(OSError):
            if (graphs := self._graphs()) and (seals := self._seals()):
                for relative, data in graphs.take_restored().items():
                    if self._intact(seals, relative) is None:
                        seals.put(relative, data)
        with self._faults.shield("checking a cached graph", _AS_STOCK):
            self._check_all([path for path in Path(folder).glob("*") if not path.name.startswith(".")])

    def _check_all(self, paths: list[Path]) -> None:
        if not (seals := self._seals()):
            return
        found = {relative: self._intact(seals, relative) for relative in map(seals.relative, paths) if relative}
        intact = {relative: data for relative, data in found.items() if data is not None}
        graphs, files = self._graphs(), list(intact)
        for relative in graphs.own_among(files) if graphs and files and _graph_of(files[0]) else files:
            self._note(relative, intact[relative], written=False)

    def _note(self, relative: str, data: bytes, *, written: bool) -> None:
        with self._faults.shield("noting a graph", "it is not archived"), contextlib.suppress(OSError):
            if graphs := self._graphs():
                graphs.note(relative, data, _graph_of(relative), written=written)

    def _intact(self, seals: Seals, relative: str) -> bytes | None:
        """A file's content. A damaged file is removed, and so Inductor makes it again."""
        seals.pin(relative)
        if (data := _read(path := seals.folder / relative)) is None:
            return None
        if (is_intact := seals.vouches_for(relative, data)) is None:
            is_intact = _looks_whole(path, data)
        if not is_intact:
            self._drop(path)
        return data if is_intact else None

    def _drop_unless_equal(self, path: str, content: str | bytes) -> bool:
        with self._faults.shield("checking generated code", _AS_STOCK):
            if (seals := self._seals()) and (relative := seals.relative(path)):
                seals.pin(relative)
            data = _read(Path(path))
            # A file's name ignores the white space at its ends.
            if data is not None and data.strip() != (content.encode() if isinstance(content, str) else content).strip():
                self._drop(Path(path))
                return True
        return False

    def _drop(self, path: Path) -> None:
        self._tally.add("damaged")
        log.warning("Inductor's cached %s is damaged and is being replaced", printable(str(path)))
        path.unlink(missing_ok=True)

    def _link(self, original: Callable[..., None], lock_path: str, builders: Any, *args: Any) -> None:
        """Our own lock lasts until the library is sealed. Inductor's shows that no stock process is building it."""
        timeout_s = _codecache().LOCK_TIMEOUT
        seals, unbuilt = None, []
        with contextlib.ExitStack() as held:
            with self._faults.shield("checking a library of Inductor's", _AS_STOCK), contextlib.suppress(OSError):
                if seals := self._seals():
                    held.enter_context(filelock.FileLock(f"{lock_path}.seal", timeout=timeout_s))
                    with filelock.FileLock(lock_path, timeout=timeout_s):
                        targets = filter(None, map(seals.relative, _targets(builders, args)))
                        unbuilt = [target for target in targets if self._intact(seals, target) is None]
                        for target in unbuilt:
                            seals.expect(target, None)
            original(lock_path, builders, *args)
            with self._faults.shield("sealing a library of Inductor's", "it is rebuilt"), contextlib.suppress(OSError):
                for target in unbuilt:
                    assert seals
                    seals.expect(target, _read(seals.folder / target))

    def _move_away(self, error: OSError) -> None:
        with self._faults.shield("finding another folder for Inductor", "its own error stands"):
            spare = local_folder("spare-inductor", avoid=Path(os.environ.get(INDUCTOR_VARIABLE, "/")))
            if str(spare) != (folder := os.environ.get(INDUCTOR_VARIABLE)):
                log.warning("%s cannot be written (%s), so Inductor's new files go to %s", folder, error, spare)
                self._patches.on_undo(forget_cache_folder)
                self._patches.variable(INDUCTOR_VARIABLE, str(spare))
                forget_cache_folder()


def _codecache() -> Any:
    return sys.modules[_CODECACHE]


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None


def _graph_of(relative: str) -> str | None:
    return os.path.dirname(relative) if relative.startswith(_GRAPH_FOLDERS) else None


def _targets(builders: Any, more: Sequence[Any]) -> list[str]:
    """By version there is one builder or several, and before builders a path."""
    each = builders if isinstance(builders, list | tuple) else [builders]
    return [one.get_target_file_path() for one in each if not isinstance(one, str)] or list(more[:1])


def _looks_whole(path: Path, data: bytes) -> bool:
    """As much as can be told of a file that a stock process wrote."""
    if path.suffix in (".so", ".o"):
        if len(data) < 64 or not data.startswith(b"\x7fELF"):
            return False
        table, row_size, rows = struct.unpack_from("=Q10xHH", data, 40)  # The section table, which is written last.
        return bool(table + row_size * rows <= len(data))
    if len(path.name) == _CONTENT_NAME_LENGTH and not path.suffix:
        return bool(_codecache().sha256_hash(data) == path.name)
    return bool(data.strip(b"\0"))
