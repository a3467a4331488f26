"""Reads from a kernel's metadata what it was compiled by, and for."""

import json
from typing import NamedTuple

from ..utils.log import printable
from ..utils.signals import suppress
from .entry import Files


class KernelFacts(NamedTuple):
    """The GPU's architecture, as in `sm_90`, and Triton's version, which before 3.3 is not recorded."""

    gpu: str
    triton: str | None


def gpu_name(arch: object) -> str:
    return f"sm_{arch}" if isinstance(arch, int) else printable(str(arch), 40)


def facts_of(files: Files) -> KernelFacts | None:
    """`None` for an entry that is no kernel."""
    for name in (name for name in files if name.endswith(".json")):
        with suppress(ValueError, KeyError, TypeError, IndexError, RecursionError):
            target = (metadata := json.loads(files[name]))["target"]
            version = metadata.get("triton_version")
            arch = target["arch"] if isinstance(target, dict) else target[1]
            return KernelFacts(gpu_name(arch), printable(str(version), 40) if version else None)
    return None
