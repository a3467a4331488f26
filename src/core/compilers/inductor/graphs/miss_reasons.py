"""Says why a graph had to be lowered, by comparing the parts of its key with those of graphs that came before it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....utils.signals import suppress
from ....utils.users_code import is_users_file
from ... import history
from .name import digest_parts

NEVER_SEEN = "this node had never lowered it, and neither a peer nor an archive had it"
_REMEMBERED = 4
_NAME = "name"
_WORDS = {
    "gm": "its code",
    "example_inputs": "the shapes, types or devices of its inputs",
    "torch_version": "the version of torch",
    "system_info": "the GPU or Triton",
    "cache_key_tag": "cache_key_tag",
    _NAME: "its dynamic sizes, a custom operator or the machine",
}


def function_of(graph: Any) -> str:
    """The user's function that the graph comes from, such as `forward in model.py`."""
    for node in graph.graph.nodes:
        for file, function in re.findall(r'File "(.*)", line \d+, in (.*)', str(node.meta.get("stack_trace"))):
            if is_users_file(file):
                return f"{function} in {os.path.basename(file)}"
    return "a function of torch's"


def why_missed(cache_root: Path, label: str, key_lines: Sequence[str], name: str) -> str:
    """torch gives a line for each part of its key, `[<hash>] <part>: <value>`. No value is kept."""
    hashes: dict[str, list[str]] = {}
    for line in key_lines:
        if part := re.match(r"\[(\w+)\] (inductor_config\[.*?\]|\w+)", line):
            hashes.setdefault(part[2], []).append(part[1])
    now = {part: digest_parts(each)[:6] for part, each in (hashes | {_NAME: [name]}).items()}
    earlier, cause = [], NEVER_SEEN
    with suppress(TypeError, ValueError, AttributeError):
        before = history.read(cache_root, label)
        cause, earlier = _in_words(min((_changes(each, now) for each in before), key=len)), list(before)
    history.write(cache_root, label, [now, *earlier][:_REMEMBERED])
    return cause


def _changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    changed = [part for part in now if before.get(part) != now[part]]
    return [part for part in changed if part != _NAME] or changed  # The name has the key in it.


def _in_words(changed: list[str]) -> str:
    if not changed:
        return "this node lowered it before, but that was deleted, or its guards do not hold for these sizes"
    for part in ("torch_version", "system_info", "example_inputs"):  # The code follows from each of these.
        if part in changed:
            changed = [each for each in changed if each != "gm"] if part == "example_inputs" else [part]
    words = [_WORDS.get(part) or re.sub(r"inductor_config\[(.*)\]", r"Inductor's setting \1", part) for part in changed]
    return f"it differs from an earlier graph of that function in {', and '.join(words[:3])}"
