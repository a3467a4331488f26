"""The way of a kernel of any compiler but Triton through the shared cache. Its adapter supplies the name and files."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from ..cache import eviction, moved_copies
from ..entries import Build, Entry, EntryKey, EntryKind, Files
from ..recorder.phases import FIRST_USE
from ..utils.files import digest_of
from ..utils.log import printable
from . import history, verify
from .context import CompileContext
from .watchdog import Watchdog

_MISSED = "neither this node, a peer nor the archive had it"


def entry_key(kind: EntryKind, kernel: str, *shaped_by: object) -> EntryKey:
    """`shaped_by` has all that shapes the kernel, in values whose `repr` is the same in every process."""
    label = f"{kind.value.compiler} kernel {printable(kernel, 80)}"
    return EntryKey(kind.value.prefix + digest_of(repr(shaped_by).encode()), label, kind)


class SharedKernel:
    """One call of a compiler. If `find` gives nothing, the adapter has it compile as on stock, and calls `publish`."""

    def __init__(
        self, context: CompileContext, key: EntryKey, scope: contextlib.ExitStack, to_compare: verify.ToCompare
    ) -> None:
        self.context, self.key = context, key
        self._scope, self._to_compare = scope, to_compare
        self._build: Build | None = None
        scope.enter_context(context.stats.span("compiling_s"))

    def find(self) -> Entry | None:
        if self.context.settings.verify:
            return None
        # Rank 0 has no pool for these, and may be waiting for a lock of the compiler's that this rank holds.
        with self.context.peers.without_grace():
            outcome = self.context.cache.get_or_claim(self.key, self._scope)
        if isinstance(outcome, Entry):
            return outcome
        self._build, outcome.why = outcome, outcome.why or _MISSED
        self._scope.callback(Watchdog(self.context, outcome, gives_up=False, on_tick=lambda: None).stop)
        if self.key.kind is not EntryKind.CPP:  # Inductor's kernels are reported as their graph.
            self.context.phases.note(self.key.label, FIRST_USE, warn=True)
        return None

    def publish(self, read_files: Callable[[], Files]) -> None:
        with self.context.faults.guard(f"publishing {self.key.label}", "other ranks compile it themselves"):
            if self._build:
                self._build.publish(read_files())
            elif self.context.settings.verify:
                verify.compare_or_publish(self.context, self.key, read_files(), self._to_compare)


def note_folder(cache_root: Path, kind: EntryKind, folder: Path) -> None:
    """Remember the compiler's own cache, which our entries stand in for."""
    remove_entries_of_deleted_folders(cache_root)
    found = [str(folder), moved_copies.creation_date(folder)]
    if history.read(cache_root, kind.value.compiler) != found:
        history.write(cache_root, kind.value.compiler, found)


def remove_entries_of_deleted_folders(cache_root: Path) -> None:
    """Deleting a compiler's cache is the usual way to have it compile again, so the node's entries go with it."""
    for row in (EntryKind.TILELANG.value, EntryKind.CPP.value):
        match history.read(cache_root, row.compiler):
            case [str(folder), date] if moved_copies.creation_date(Path(folder), create=False) != date:
                cache = eviction.TritonDir(cache_root.parent.parent)
                eviction.remove(cache, [item for item in cache.items() if item.name.startswith(row.prefix)])
                history.write(cache_root, row.compiler, None)
