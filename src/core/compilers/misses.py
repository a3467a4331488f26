"""Says why a kernel had to be compiled, by comparing it with the last one of its name that this node compiled."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..cache.whole_file import write_whole
from ..signals import suppress

CANDIDATE = "it is an autotune candidate, and no cache had a winner"
GENERATED = "Inductor generated it for a graph, and no cache had it"
_REMEMBERED_KEYS = 200


def explain(cache_root: Path, key: str, source: Any, arguments: dict[str, str]) -> str:
    import triton

    name = f"{source.fn.__module__}.{source.name}"
    path = cache_root.parent / ".history" / hashlib.sha256(name.encode()).hexdigest()[:32]
    now = {"triton": triton.__version__, "stack": cache_root.name, "code": source.fn.cache_key, "arguments": arguments}
    keys, cause = [], "this node had never compiled it, and neither a peer nor the archive had it"
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        before = json.loads(path.read_text())
        keys, cause = list(before["keys"]), _difference(before, now, key)
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps(now | {"keys": [*keys, key][-_REMEMBERED_KEYS:]}).encode())
    return cause


def changes(before: dict[str, str], now: dict[str, str]) -> str:
    changed = (name for name in before | now if before.get(name) != now.get(name))
    return ", ".join(f"{name} changed from {before.get(name)} to {now.get(name)}" for name in changed)


def _difference(before: dict[str, Any], now: dict[str, Any], key: str) -> str:
    if before["triton"] != now["triton"]:
        return f"Triton changed from {before['triton']} to {now['triton']}"
    if before["stack"] != now["stack"]:
        return "the version of torch, Python or libc changed"
    if key in before["keys"]:
        return "this node compiled it before, but it was evicted or deleted, or that compile did not finish"
    if before["code"] != now["code"]:
        return "its source, or that of a function that it calls, changed"
    return changes(before["arguments"], now["arguments"]) or "its launch options, the GPU or a Triton variable changed"
