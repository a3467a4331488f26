"""For `verify=True`: the parts of a Triton kernel that are compared."""

import json
import re

from ...cache.entry import Files
from .. import verify

_TEXT_STAGES = ("glir", "ttir", "ttgir", "ptx", "amdgcn")
_LAUNCH_FACTS = ("name", "shared", "num_warps", "num_ctas", "cluster_dims", "global_scratch_size", "tmem_size")
# Source locations, which can hold others, and comments.
_MLIR_LOCATION = re.compile(r' loc\((?:[^()"]|"[^"]*"|\((?:[^()"]|"[^"]*"|\([^()]*\))*\))*\)|^#loc.*')
# A device assertion holds its file's path too, as a list of bytes.
_ASSEMBLY_NOTE = re.compile(r"\s*(//|; ).*|^\s*\.(loc|file)\s.*|^\.global .* assertFile_\d+\[.*")
_DEBUG_SECTIONS = re.compile(r"^\s*\.section\s+\.debug_.*", re.MULTILINE | re.DOTALL)


def to_compare(own_files: Files, received_files: Files) -> tuple[verify.Parts, verify.Parts]:
    own, received = _parts(own_files), _parts(received_files)
    if received.keys() & _TEXT_STAGES:  # An entry without IR leaves only its instructions to compare.
        own.pop("machine code", None)
    return own, received


def _parts(files: Files) -> dict[str, list[str]]:
    by_suffix = {name.rpartition(".")[2]: data for name, data in files.items()}
    parts = {stage: _text_lines(stage, by_suffix[stage].decode()) for stage in _TEXT_STAGES if stage in by_suffix}
    if binary := by_suffix.get("cubin") or by_suffix.get("hsaco"):
        parts["machine code"] = list(verify.instructions(binary))
    metadata = json.loads(by_suffix["json"])
    return parts | {"metadata": [f"{name}: {metadata.get(name)}" for name in _LAUNCH_FACTS]}


def _text_lines(stage: str, text: str) -> list[str]:
    if stage.endswith("ir"):
        lines = (_MLIR_LOCATION.sub("", line) for line in text.splitlines())
    else:
        lines = (_ASSEMBLY_NOTE.sub("", line) for line in _DEBUG_SECTIONS.sub("", text).splitlines())
    return [line.strip() for line in lines if line.strip()]
