"""What an archive holds, by stack, for `cache stats`, `doctor` and the reason for a miss."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from ..cache.kernel_facts import KernelFacts, facts_of
from ..entries.kinds import GRAPH, compiler_of
from ..errors import DamagedEntryError
from ..utils.signals import suppress
from .formats import pack as pack_format
from .formats.kernels import folder_of
from .storage import Storage

WINNER_PREFIX = "winner-"
_ENTRIES_TRIED = 4  # For a kernel among a pack's first entries. A pack is one job's, so one kernel stands for all.


@dataclass
class StackContents:
    """The entries of one stack. `facts` counts them by what they were compiled by and for."""

    stack: str
    facts: Counter[KernelFacts] = field(default_factory=Counter)
    winners: int = 0
    other_kernels: Counter[str] = field(default_factory=Counter)  # By compiler.
    is_empty: bool = True

    def __str__(self) -> str:
        versions, gpus = ", ".join(self.triton_versions()), ", ".join(self.gpus())
        return f"{f'Triton {versions}' if versions else f'stack {self.stack}'}{f' for {gpus}' * bool(gpus)}"

    def gpus(self) -> list[str]:
        return sorted({facts.gpu for facts in self.facts})

    def triton_versions(self) -> list[str]:
        return sorted({facts.triton for facts in self.facts if facts.triton})


def stacks_in(storage: Storage) -> list[str]:
    folders = storage.list(f"v{pack_format.FORMAT}")
    return sorted(each.name for each in folders if each.is_folder and re.fullmatch("[0-9a-f]{16}", each.name))


def contents_of(storage: Storage, stack: str, packs: int | None = None) -> StackContents:
    """Reads the index and a first kernel of each pack, or of the newest `packs`. An entry in two is counted once."""
    contents, folder, seen = StackContents(stack), folder_of(stack), set[str]()
    files = [file for file in storage.list(folder) if file.name.endswith(pack_format.SUFFIX) and file.is_trusted]
    for file in sorted(files, key=lambda file: file.name, reverse=True)[:packs]:
        with suppress(DamagedEntryError, OSError):
            pack = pack_format.Pack(partial(storage.read, f"{folder}/{file.name}"), file.size, folder)
            new = [name for name in pack.spans if name not in seen and not name.startswith(GRAPH)]
            seen.update(new)
            contents.other_kernels.update(filter(None, map(compiler_of, new)))
            new = [name for name in new if not compiler_of(name)]
            others = [name for name in new if not name.startswith(WINNER_PREFIX)]
            contents.winners, contents.is_empty = contents.winners + len(new) - len(others), False
            sample = (facts_of(pack.files(name)) for name in itertools.islice(others, _ENTRIES_TRIED))
            if facts := next(filter(None, sample), None):
                contents.facts[facts] += len(others)
    return contents


def survey(storage: Storage, own_stack: str) -> list[StackContents]:
    """A quick look, at this stack or, if that has nothing, at a few others."""
    if not (own := contents_of(storage, own_stack, packs=4)).is_empty:
        return [own]
    others = (contents_of(storage, stack, packs=2) for stack in stacks_in(storage)[:3] if stack != own_stack)
    return [each for each in others if not each.is_empty]


def why_missed(found: list[StackContents], own_stack: str, gpu: str | None) -> str:
    """Completes "the archive ...", from what `survey` found before the job wrote to it."""
    if not found:
        return "had no kernels yet"
    if found[0].stack != own_stack:
        return f"has kernels only for another torch, Triton, Python or libc ({'; '.join(map(str, found))})"
    if gpu and (gpus := found[0].gpus()) and gpu not in gpus:
        return f"was last written for another GPU ({', '.join(gpus)}, and this is {gpu})"
    return "has other kernels for this stack, so the code or its arguments have changed"
