"""For `verify=True`: compares what a rank has built with what it would have received, and reports a difference."""

import itertools
from collections.abc import Mapping, Sequence

from ..entries import EntryKey
from ..utils.log import printable
from .context import CompileContext

Parts = Mapping[str, Sequence[str]]  # The lines of each part of an entry, without what differs in a healthy job.
_SHOWN_LINES = 3
_SHOWN_COLUMNS = 160


def compare(context: CompileContext, key: EntryKey, own: Parts, received: Parts) -> None:
    """Only the parts that both have are compared."""
    context.stats.add("verified")
    part = next((part for part in own if part in received and own[part] != received[part]), None)
    if part is None:
        return
    context.stats.add("differences")
    heading = (
        f"verify: rank {context.rank} built {key.label} (entry {key.name}), and its {part} differs from "
        "the one that it would have received. The rank runs its own."
    )
    context.stats.warn("\n".join([heading, *_first_differences(own[part], received[part])]))


def _first_differences(own: Sequence[str], received: Sequence[str]) -> list[str]:
    pairs = itertools.zip_longest(own, received, fillvalue="(ends here)")
    shown = []
    for ours, theirs in itertools.islice((pair for pair in pairs if pair[0] != pair[1]), _SHOWN_LINES):
        column = next(at for at, (one, other) in enumerate(itertools.zip_longest(ours, theirs)) if one != other)
        start = max(0, column - _SHOWN_COLUMNS // 2)
        for label, line in (("own:     ", ours), ("received:", theirs)):
            shown.append(f"  {label} {'...' * bool(start)}{printable(line[start:], _SHOWN_COLUMNS)}")
    return shown
