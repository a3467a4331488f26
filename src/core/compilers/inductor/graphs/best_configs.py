"""Archives the `.best_config` files of a graph's kernels as one entry.

With them Inductor loads only each kernel's winner. Without them it loads every candidate, and the job then reads the
winners from the archive one by one. So the entry only saves time. The files' names depend on the device index, so
there is one entry for each of torch's keys.

::

    best_configs.json    {"format": 1, "files": {<path in Inductor's folder>: <text>, ...}}
"""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from ....entries import Entry, EntryKey, EntryKind
from ....errors import DamagedEntryError
from ....utils.files import digest_of, read_if_possible
from ...context import CompileContext
from ..cache_dir import codecache

FORMAT = 1
FILE = "best_configs.json"
_RELATIVE_PATH = re.compile(r"\w\w/\w+\.best_config")
_GUARD = ("archiving a graph's tuning", "a later job reads its winners one by one")


def restore(context: CompileContext, entry: str, key: str) -> bool:
    """Call this before Inductor loads the graph. A file that the node already has stays."""
    with context.faults.guard(*_GUARD):
        if found := context.cache.get(_key_of(entry + key)):
            for relative, text in parse(found.files[FILE]).items():
                if not (path := Path(codecache().cache_dir(), relative)).exists():
                    codecache().write_atomic(str(path), text, make_dirs=True)
            return True
    return False


def expect(context: CompileContext, entry: str, key: str, graph: Any) -> None:
    """Note which files the graph's generated kernels will write when they first run.

    The user's own kernels are left out. One may need all ranks to time it, and must not be skipped by only some.
    """
    with context.faults.guard(*_GUARD):
        names = getattr(graph.current_callable, "__globals__", {})
        tuners = [value for value in names.values() if type(value).__name__ == "CachingAutotuner"]
        hooks = (tuner.save_cache_hook for tuner in tuners if not tuner.custom_kernel)
        caches = (getattr(getattr(hook, "__self__", None), "local_cache", None) for hook in hooks)
        if paths := [Path(cache[1]) for cache in caches if cache]:
            context.awaited_configs[entry + key] = paths


def publish_finished(context: CompileContext) -> None:
    """One rank publishes the files of each graph whose kernels have all been tuned."""
    with context.faults.guard(*_GUARD):
        for entry, paths in list(context.awaited_configs.items()):
            if all(map(os.path.exists, paths)):
                del context.awaited_configs[entry]
                texts = {f"{path.parent.name}/{path.name}": (read_if_possible(path) or b"").decode() for path in paths}
                files = {FILE: json.dumps({"format": FORMAT, "files": texts}).encode()}
                with contextlib.ExitStack() as scope:
                    if all(texts.values()) and (build := context.cache.try_claim(_key_of(entry), scope)):
                        build.publish_found(Entry.in_memory(files))


def parse(data: bytes) -> dict[str, str]:
    fields = json.loads(data)
    if fields["format"] != FORMAT or not all(map(_RELATIVE_PATH.fullmatch, fields["files"])):
        raise DamagedEntryError(f"{data!r:.80} does not hold files of Inductor's in format {FORMAT}")
    return dict(fields["files"])


def _key_of(entry: str) -> EntryKey:
    return EntryKey(f"winner-of-{digest_of(entry.encode())[:40]}", "the tuning of a graph", EntryKind.WINNER)
