"""A kernel's IR is most of its bytes and no launch needs it, so it is left out, and rebuilt if someone reads it."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..cache.entry import Files

STAGES = frozenset({"source", "glir", "ttir", "ttgir", "llir", "ptx", "amdgcn"})


def is_ir(file: str) -> bool:
    return file.rpartition(".")[2] in STAGES


def without_ir(files: Files) -> Files:
    return {file: data for file, data in files.items() if not is_ir(file)}


def is_read_back() -> bool:
    knobs = sys.modules.get("triton.knobs")
    return bool(knobs.compilation.use_ir_loc if knobs else os.environ.get("USE_IR_LOC"))


def has_listener() -> bool:
    """A listener to Triton's compiles is given the paths of a kernel's files, and may read its IR from them."""
    knobs = sys.modules.get("triton.knobs")
    return bool(knobs and knobs.compilation.listener)


def can_rebuild() -> bool:
    """Before `AsmDict`, a compiled kernel does not keep the source that a rebuild needs."""
    return hasattr(sys.modules.get("triton.compiler.compiler"), "AsmDict")


class LazyAsm(dict[str, Any]):
    """The `asm` of a kernel that came without IR. It compiles the kernel again if the IR is read."""

    def __init__(self, original: dict[str, Any], rebuild: Callable[[], dict[str, Any]], *, is_exported: bool) -> None:
        super().__init__(original)
        self._original = original
        self._rebuild: Callable[[], dict[str, Any]] | None = rebuild
        self._is_exported = is_exported

    def __missing__(self, stage: str) -> Any:
        return super().__getitem__(stage) if stage in self else self._original[stage]

    def __contains__(self, stage: object) -> bool:
        if stage in STAGES:
            self._fill()
        return super().__contains__(stage)

    def get(self, stage: str, default: Any = None) -> Any:
        if stage in STAGES:
            self._fill()
        return super().get(stage, default)

    def __iter__(self) -> Iterator[str]:
        self._fill()
        return super().__iter__()

    def keys(self) -> Any:
        self._fill()
        return super().keys()

    def values(self) -> Any:
        self._fill()
        return super().values()

    def items(self) -> Any:
        self._fill()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle cannot rebuild, and Inductor's workers send every kernel so. Only an exported one needs its IR."""
        if self._is_exported:
            self._fill()
        return type(self._original), (dict(super().items()),)

    def _fill(self) -> None:
        if self._rebuild:
            self.update({name: text for name, text in self._rebuild().items() if name in STAGES})
            self._rebuild = None
