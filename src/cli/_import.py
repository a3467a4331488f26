"""`compile-once cache import`: takes the kernels and winners of a stock Triton cache into this node's cache."""

import argparse
import contextlib
import os
from pathlib import Path

from ..core import settings as settings_module
from ..core.cache import entry as entry_format
from ..core.cache import stock_cache
from ..core.cache.kernel_facts import facts_of
from ..core.cache.node_cache import NodeCache
from ..core.cache.run_dirs import create_run_dir
from ..core.cache.usage import Usage
from ..core.compilers import locations, versions
from ..core.errors import CompileOnceError, DamagedEntryError
from ..core.utils.text import plural
from . import _common

_SKIPPED_SHOWN = 20


def register(actions: _common.Commands) -> None:
    details = "Run it in the job's own environment. The stock cache is not changed."
    parser = _common.command(actions, "import", _import, "take in a stock Triton cache", details)
    parser.add_argument("folder", nargs="?", type=Path, help="the stock cache (default: where Triton keeps it)")
    parser.add_argument("--cache-dir", metavar="FOLDER", help="import into the node cache that this cache_dir has")
    parser.add_argument("--dry-run", action="store_true", help="count what would be imported, and import nothing")


def _import(arguments: argparse.Namespace) -> int:
    settings = settings_module.resolve_strictly({"cache_dir": arguments.cache_dir})
    source = (arguments.folder or locations.triton_cache_dir()).expanduser()
    if not os.access(source / ".", os.R_OK | os.X_OK) or not source.is_dir():
        raise CompileOnceError(f"{str(source)!r} is not a folder that can be read: expected one like ~/.triton/cache")
    if reason := versions.why_unsupported() if versions.triton_installed() else "Triton is not installed":
        raise CompileOnceError(f"{reason}, so no job here could use the kernels: run this in the job's environment")
    root = locations.TRITON.place(settings).folder / f"v{entry_format.FORMAT}" / versions.stack_id()
    try:
        with contextlib.ExitStack() as stack:
            stack.callback((run_dir := create_run_dir(root)).remove)
            cache = NodeCache(root, run_dir.path, Usage(root.parent, run_dir.path))
            if not arguments.dry_run:
                (root / stock_cache.MENTIONED).touch()
            outcomes = {str(each): _take(each, cache, arguments.dry_run) for each in stock_cache.kernel_folders(source)}
    except OSError as error:
        raise CompileOnceError(f"{root} cannot be written ({error.strerror}): make room, or pass --cache-dir") from None
    counts = {name: list(outcomes.values()).count(name) for name in ("imported", "winners", "present", "other_triton")}
    taken = plural(counts["imported"], "kernel") + f" and {plural(counts['winners'], 'winner')}" * bool(
        counts["winners"]
    )
    skipped = [{"path": path, "cause": cause} for path, cause in outcomes.items() if cause not in counts]
    lines = [
        f"{'would import' if arguments.dry_run else 'imported'} {taken} from {source} "
        f"into {root}; {counts['present']} were there already, {counts['other_triton']} are for another Triton, "
        f"and {len(skipped)} were skipped",
        *(f"  {each['path']}: {each['cause']}" for each in skipped[:_SKIPPED_SHOWN]),
    ]
    _common.emit(arguments, counts | {"skipped": skipped, "place": root, "dry_run": arguments.dry_run}, lines)
    return _common.OK


def _take(folder: Path, cache: NodeCache, dry_run: bool) -> str:
    """Returns what became of a kernel or winner, or why it was skipped."""
    import triton

    try:
        if (facts := facts_of(files := stock_cache.read(folder))) and facts.triton not in (None, triton.__version__):
            return "other_triton"
        present = cache.read_intact(folder.name)
        if present and (facts or present.files == files):  # A winner may have been tuned again since its import.
            return "present"
        if not dry_run:
            cache.install(folder.name, files, replace=not facts)
    except DamagedEntryError as error:
        return str(error)
    return "imported" if facts else "winners"
