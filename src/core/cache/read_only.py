"""A cache that cannot be written, such as one baked into an image. Stock Triton or this library may have filled it."""

import os
from pathlib import Path

from ..errors import DamagedEntryError
from ..utils.signals import suppress
from . import entry as entry_format
from . import stock_cache
from .entry import Files
from .node_cache import NodeCache


class ReadOnlyCache:
    """Nothing in its folder is changed, and no lock is taken there."""

    def __init__(self, folder: Path, stack: str) -> None:
        self._folder = folder
        # The image may have been built by another user than the one who runs it.
        roots = (each / f"v{entry_format.FORMAT}" / stack for each in sorted(folder.glob("compile-once-*")))
        self._own = [NodeCache(root, staging=root) for root in roots if os.path.isdir(root)]

    def read(self, name: str) -> Files | None:
        for cache in self._own:
            if entry := cache.read_intact(name):
                return entry.files
        with suppress(DamagedEntryError):
            return stock_cache.read(self._folder / entry_format.check_name(name))
        return None

    def stock_file(self, key: str, name: str) -> str | None:
        """A launcher that stock Triton built. An image that has it need not have a C compiler."""
        return str(path) if os.path.isfile(path := self._folder / key / name) else None
