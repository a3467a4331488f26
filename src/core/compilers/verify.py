"""For `verify=True`: compares what a rank has built with what it would have received, and reports a difference."""

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from ..entries import Build, EntryKey, Files
from ..utils.log import printable
from .context import CompileContext

Parts = Mapping[str, Sequence[str]]  # The lines of each part of an entry, without what differs in a healthy job.
ToCompare = Callable[[Files, Files], tuple[Parts, Parts]]  # Given a rank's own files, and those that it would receive.
_SHOWN_LINES = 3
_SHOWN_COLUMNS = 160
_ELF_TABLE = struct.Struct("<40xQ10xHH")  # Where the table of sections is, and its rows' size and number.
_ELF_SECTION = struct.Struct("<8xQ8xQQ")  # Flags, offset and size.
IS_LOADED, _HOLDS_CODE = 0x2, 0x4  # Flags of a section.
_INSTRUCTION_BYTES = 16


def compare_or_publish(context: CompileContext, key: EntryKey, files: Files, to_compare: ToCompare) -> None:
    """For a kernel that this process has compiled."""
    guard = context.faults.guard("verifying a kernel", "it is not compared")
    with guard, context.peers.without_grace(), ExitStack() as scope:
        outcome = context.cache.get_or_claim(key, scope)
        if isinstance(outcome, Build):
            outcome.publish(files)
            return
        for counter in key.row.counters(key.row.counter):
            context.stats.add(counter)
        compare(context, key, *to_compare(files, outcome.files))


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


def instructions(binary: bytes) -> Iterator[str]:
    """The code in an ELF file. Its other sections hold the path of the kernel's source."""
    for code in sections(binary, _HOLDS_CODE):
        for at in range(0, len(code), _INSTRUCTION_BYTES):
            yield f"{at:#06x}: {code[at : at + _INSTRUCTION_BYTES].hex()}"


def sections(binary: bytes, flag: int) -> Iterator[bytes]:
    table, row_size, rows = _ELF_TABLE.unpack_from(binary)
    for row in range(rows):
        flags, offset, size = _ELF_SECTION.unpack_from(binary, table + row * row_size)
        if flags & flag:
            yield binary[offset : offset + size]
