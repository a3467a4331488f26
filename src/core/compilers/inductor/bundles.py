"""Checks the kernels that are bundled in Inductor's cached graphs, and adds them to the node's cache.

On a graph-cache hit Inductor writes binaries with no call to the cache manager, and its static launcher then pairs
the graph's metadata with whichever binary is on disk.
"""

import contextlib
import dataclasses
import random
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ... import patch_table
from ...cache import entry as entry_format
from ...entries import EntryKey, EntryKind
from ...errors import DamagedEntryError
from ...patches import Patches
from ...utils.signals import suppress
from .. import ir
from ..context import CompileContext, sharing_context
from ..triton import group_file


class _ThreadState(threading.local):
    """How the report counts the kernels that this thread takes from a bundle."""

    figure = "cached"


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.BUNDLED_KERNELS, _read_and_emit)


@contextlib.contextmanager
def counted_as(figure: str) -> Iterator[None]:
    _thread.figure = figure
    try:
        yield
    finally:
        _thread.figure = "cached"


def drop_ir(context: CompileContext, graph: Any) -> None:
    """Take the IR out of a graph's bundle before it is saved, which leaves about a tenth of the bytes to send."""
    bundle = graph._triton_bundle
    kernels = bundle if isinstance(bundle, list) else getattr(bundle, "kernel_artifacts", None)
    if kernels and not context.keeps_ir:
        kernels[:] = map(_without_ir, {kernel.kernel_hash: kernel for kernel in kernels}.values())


def _without_ir(kernel: Any) -> Any:
    bundled = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
    with suppress(KeyError, DamagedEntryError):  # Such a kernel stays as it is, for its reader to judge.
        manifest = bundled[entry_format.MANIFEST]
        files = ir.without_ir(entry_format.verified(kernel.kernel_hash, manifest, lambda file, _: bundled[file]))
        kept = {**files, entry_format.MANIFEST: entry_format.manifest_of(kernel.kernel_hash, files)}
        kept |= group_file.limited_to(bundled, files)
        return dataclasses.replace(kernel, artifacts=[type(kernel.artifacts[0])(*file) for file in kept.items()])
    return kernel


def _read_and_emit(original: Callable[[Any], Any], bundle: Any) -> Any:
    if not (context := sharing_context()) or context.settings.verify:
        return original(bundle)
    with context.faults.guard("checking a graph's bundled kernels", "they are loaded as Inductor would"):
        if isinstance(bundle, list):  # Before the static launcher, a bundle is just its kernels.
            _add_to_cache(context, bundle)
            bundle = []
        else:
            matching = _add_to_cache(context, bundle.kernel_artifacts)
            # A launcher that is left out is rebuilt from its source, through the cache manager.
            launchers = [static for static in bundle.static_autotuners or () if _keys_of(static) <= matching]
            for static in launchers:
                _relocate(static)
            bundle = dataclasses.replace(bundle, kernel_artifacts=[], static_autotuners=launchers)
    return original(bundle)


def _add_to_cache(context: CompileContext, kernels: list[Any]) -> set[str]:
    """Returns the keys of the kernels that are now on this node exactly as they are in the bundle."""
    matching = set()
    # The ranks of a node get here together. In different orders, they do not wait for each other's writes.
    for kernel in random.Random().sample(kernels, len(kernels)):
        if not (files := _verified_files(context, kernel)):
            continue
        key = EntryKey(kernel.kernel_hash, "a kernel of a cached graph", EntryKind.KERNEL)
        entry = context.cache.add(key, files, _thread.figure)
        if entry.folder.parent == context.root and _launch_files(entry.files) == _launch_files(files):
            matching.add(kernel.kernel_hash)
    return matching


def _verified_files(context: CompileContext, kernel: Any) -> entry_format.Files | None:
    bundled = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
    if (manifest := bundled.get(entry_format.MANIFEST)) is None:  # A stock process cached the graph.
        return group_file.kernel_in(bundled)
    try:
        return entry_format.verified(kernel.kernel_hash, manifest, lambda file, _: bundled.get(file, b""))
    except DamagedEntryError:
        context.stats.add("damaged")
        return None


def _launch_files(files: entry_format.Files) -> entry_format.Files:
    return ir.without_ir(entry_format.without_cost(files))


def _relocate(static: Any) -> None:
    """Point a launcher at this job's folder. It saves its tuning result beside its source, whose path it has cached."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if filename := static.kernel.filename:
        static.kernel.filename = str(Path(cache_dir(), *Path(filename).parts[-2:]))


def _keys_of(static: Any) -> set[str]:
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key

    return {triton_hash_to_path_key(result.kernel.hash) for result in static.kernel.compile_results}
