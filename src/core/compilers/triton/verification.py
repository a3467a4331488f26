"""For `verify=True`: compares a kernel that this process has compiled with the job's."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack

from ...cache.entry import Files
from ...entries import Build, EntryKey
from .. import verify
from ..context import CompileContext

_TEXT_STAGES = ("glir", "ttir", "ttgir", "ptx", "amdgcn")
_LAUNCH_FACTS = ("name", "shared", "num_warps", "num_ctas", "cluster_dims", "global_scratch_size", "tmem_size")
# Source locations, which can hold others, and comments.
_MLIR_LOCATION = re.compile(r' loc\((?:[^()"]|"[^"]*"|\((?:[^()"]|"[^"]*"|\([^()]*\))*\))*\)|^#loc.*')
# A device assertion holds its file's path too, as a list of bytes.
_ASSEMBLY_NOTE = re.compile(r"\s*(//|; ).*|^\s*\.(loc|file)\s.*|^\.global .* assertFile_\d+\[.*")
_DEBUG_SECTIONS = re.compile(r"^\s*\.section\s+\.debug_.*", re.MULTILINE | re.DOTALL)
_ELF_TABLE = struct.Struct("<40xQ10xHH")  # Where the table of sections is, and its rows' size and number.
_ELF_SECTION = struct.Struct("<8xQ8xQQ")  # Flags, offset and size.
_HOLDS_CODE = 0x4
_INSTRUCTION_BYTES = 16


def compare_or_publish(context: CompileContext, key: EntryKey, files: Files) -> None:
    guard = context.faults.guard("verifying a kernel", "it is not compared")
    with guard, context.peers.without_grace(), ExitStack() as scope:
        outcome = context.cache.get_or_claim(key, scope)
        if isinstance(outcome, Build):
            outcome.publish(files)
            return
        context.stats.add(key.row.counter)
        own, received = _parts(files), _parts(outcome.files)
        if received.keys() & _TEXT_STAGES:  # An entry without IR leaves only its instructions to compare.
            own.pop("machine code", None)
        verify.compare(context, key, own, received)


def _parts(files: Files) -> dict[str, list[str]]:
    by_suffix = {name.rpartition(".")[2]: data for name, data in files.items()}
    parts = {stage: _text_lines(stage, by_suffix[stage].decode()) for stage in _TEXT_STAGES if stage in by_suffix}
    if binary := by_suffix.get("cubin") or by_suffix.get("hsaco"):
        parts["machine code"] = list(_instructions(binary))
    metadata = json.loads(by_suffix["json"])
    return parts | {"metadata": [f"{name}: {metadata.get(name)}" for name in _LAUNCH_FACTS]}


def _text_lines(stage: str, text: str) -> list[str]:
    if stage.endswith("ir"):
        lines = (_MLIR_LOCATION.sub("", line) for line in text.splitlines())
    else:
        lines = (_ASSEMBLY_NOTE.sub("", line) for line in _DEBUG_SECTIONS.sub("", text).splitlines())
    return [line.strip() for line in lines if line.strip()]


def _instructions(binary: bytes) -> Iterator[str]:
    """A binary's other sections hold the path of the kernel's source."""
    table, row_size, rows = _ELF_TABLE.unpack_from(binary)
    for row in range(rows):
        flags, offset, size = _ELF_SECTION.unpack_from(binary, table + row * row_size)
        if flags & _HOLDS_CODE:
            code = binary[offset : offset + size]
            for at in range(0, size, _INSTRUCTION_BYTES):
                yield f"{at:#06x}: {code[at : at + _INSTRUCTION_BYTES].hex()}"
