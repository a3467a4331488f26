"""Python runs this as it starts, through `compile_once.pth`, if `COMPILE_ONCE_AUTO` is set.

Every process of an image pays for it, so it imports nothing until the program has imported torch.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def wait_for_torch() -> None:
    if "torch" in sys.modules:
        _on_torch()
    elif _FINDER not in sys.meta_path:  # Python reads a virtual environment's `.pth` files twice.
        sys.meta_path.insert(0, _FINDER)


class _TorchFinder:
    """Finds nothing itself. It has the other finders look for torch, and puts a loader of ours in front of theirs."""

    def __init__(self) -> None:
        self.is_looking = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or not self.is_looking:
            return None
        from importlib.util import find_spec

        self.is_looking = False
        try:
            spec = find_spec(name)
        finally:
            self.is_looking = True
        if spec and spec.loader:
            spec.loader = _TorchLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _TorchLoader:
    """Stands in for torch's loader until that has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _FINDER.is_looking = False  # It stays in the list, which another thread may be walking.
        _on_torch()


_FINDER = _TorchFinder()


def _on_torch() -> None:
    try:
        from .core import auto

        auto.watch()
    except Exception as error:  # As when a package that the library needs is missing.
        sys.stderr.write(f"[compile-once] warning: COMPILE_ONCE_AUTO has no effect here ({error!r})\n")
