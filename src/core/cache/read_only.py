"""A cache that cannot be written, such as one baked into an image. Stock Triton or this library may have filled it."""

import os
from pathlib import Path

from ..errors import DamagedEntryError
from ..utils.signals import suppress
from . import entry as entry_format
from . import stock_cache
from .entry import Files
from .node_cache import NodeCache
from .placement import private_name


class ReadOnlyCache:
    """Nothing in its folder is changed, and no lock is taken there."""

    def __init__(self, folder: Path, stack: str) -> None:
        self._folder, self._holds_code = folder, False
        self._own: list[NodeCache] = []
        with suppress(OSError):
            self._holds_code = not os.statvfs(folder).f_flag & os.ST_NOEXEC
            # The image may have been built by another user than the one who runs it.
            for user in dict.fromkeys((os.getuid(), folder.stat().st_uid, 0)):
                root = folder / private_name(user) / f"v{entry_format.FORMAT}" / stack
                if os.path.isdir(root) and root.stat().st_uid == user:
                    self._own.append(NodeCache(root, staging=root))

    def read(self, name: str) -> Files | None:
        for cache in self._own:
            if entry := cache.read_intact(name):
                return entry.files
        with suppress(DamagedEntryError):
            return stock_cache.read(self._folder / entry_format.check_name(name))
        return None

    def stock_file(self, key: str, name: str) -> str | None:
        """A launcher that stock Triton built. An image that has it need not have a C compiler."""
        return str(path) if self._holds_code and os.path.isfile(path := self._folder / key / name) else None
