"""A kernel's IR is most of its bytes and no launch needs it, so it is left out, and rebuilt if someone reads it."""

import os
import sys
from collections.abc import Callable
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


def can_rebuild() -> bool:
    """Before `AsmDict`, a compiled kernel does not keep the source that a rebuild needs."""
    return hasattr(sys.modules.get("triton.compiler.compiler"), "AsmDict")


class LazyAsm(dict[str, Any]):
    """The `asm` of a kernel that came without IR. It compiles the kernel again if the IR is read."""

    def __init__(self, original: dict[str, Any], rebuild: Callable[[], dict[str, Any]]) -> None:
        super().__init__(original)
        self._original = original
        self._rebuild: Callable[[], dict[str, Any]] | None = rebuild

    def __missing__(self, stage: str) -> Any:
        self._fill(stage)
        return self[stage] if stage in self else self._original[stage]

    def get(self, stage: str, default: Any = None) -> Any:
        self._fill(stage)
        return super().get(stage, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._original), (dict(self),)

    def _fill(self, stage: str) -> None:
        if stage in STAGES and self._rebuild:
            self.update({name: text for name, text in self._rebuild().items() if name in STAGES})
            self._rebuild = None
