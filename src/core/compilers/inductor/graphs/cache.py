"""The shared cache of graphs, and the loading of one through torch's own look-up."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ....cache.graph_record import GraphRecord
from ....entries import EntryKey, EntryKind, SharedCache
from ....entries.kinds import Home
from ...context import CompileContext
from .. import bundles
from ..cache_dir import folder_of_key, is_autograd_key
from . import best_configs, folder
from .folder import GraphFile, GraphFolder
from .moving import graph as moving_graph
from .moving import trace as moving_trace
from .name import GraphName, key_in

MAX_VARIANTS = 16

Found = tuple[Any, dict[str, Any]]  # What Inductor's look-up returns: the graph or `None`, and facts for its logs.


def cache_of(context: CompileContext) -> SharedCache:
    """The shared cache, which is told here where a node keeps its graphs."""
    places = context.cache.places[Home.GRAPHS]
    if not isinstance(places.node, GraphFolder):
        places.node = GraphFolder(context.root, context.usage)
    return context.cache


def entry_key(entry: str, label: str) -> EntryKey:
    return EntryKey(entry, label, EntryKind.GRAPH)


def can_be_restored(context: CompileContext) -> bool:
    return context.cache.has_earlier_jobs(EntryKind.GRAPH)


def is_archived(context: CompileContext) -> bool:
    return context.cache.has_later_jobs(EntryKind.GRAPH)


def keep_for_later_jobs(context: CompileContext, key: EntryKey) -> None:
    """For a graph that torch has just saved, and that no claim covers."""
    with context.faults.guard("archiving a graph", "a later job makes it again"):
        if is_archived(context) and (entry := cache_of(context).on_node(key)):
            context.cache.keep_for_later_jobs(key, entry.files)


def store_as_entry(key: str, entry: str) -> None:
    """Call this once torch has saved a graph under its own key. The entry may have another."""
    if key_in(entry) != key:
        for file in folder.files_under(key, lambda record: bool(record and record.entry == entry)):
            folder.keep_copy(key_in(entry), file)


def files_for(context: CompileContext, key: str, name: GraphName | None) -> Iterator[GraphFile]:
    """The node's files that may serve a graph, best first. One that is not plain has no name."""
    if name:
        yield from folder.files_under(key, lambda record: bool(record and record.name == str(name)))
        # Stock uses what an earlier job left for other sizes. What this job brought for a neighbour, it would not have.
        for file in folder.files_under(key, lambda record: bool(record and _is_for_other_sizes(record, name))):
            if file.written_at < context.cache.since:
                yield file
    yield from folder.files_under(key, lambda record: record is None)


def on_this_device(file: GraphFile, key: str, name: str, gpu: int | None) -> GraphFile:
    """An entry's graph as torch would have saved it under `key`. Raises `NotPlain` if it cannot be moved."""
    assert file.record
    source, data = file.record.gpu, file.data
    if source is None or gpu is None:
        return file
    if source != gpu and is_autograd_key(key):
        data = moving_trace.move(data, source, gpu)
    elif source != gpu:
        data = moving_graph.move(data, key, source, gpu)
    return GraphFile(data, replace(file.record, name=name, gpu=gpu), file.written_at)


def old_files(context: CompileContext, key: str, name: str, old_key: str | None = None) -> Iterator[GraphFile]:
    """What this script and rank archived in version 1. It may hold variables' values, so it is not passed on."""
    for data in context.old_graphs(folder_of_key(old_key or key)):
        record = GraphRecord(name)
        folder.put(key, data, record)
        yield GraphFile(data, record, 0.0)


def load_graph(
    context: CompileContext, key: str, files: Iterable[GraphFile], look_up: Callable[[], Found], label: str
) -> tuple[Found, GraphFile] | None:
    """Have Inductor load the first of these files whose guards hold."""
    cache = cache_of(context)
    for file in files:
        if file.entry:
            _count_entry(context, file, label)
        source = cache.source_of(file.entry or "")
        is_new_here = file.entry and can_be_restored(context) and source != "cached"
        has_configs = is_new_here and best_configs.restore(context, str(file.entry), key)
        with bundles.counted_as(source), folder.showing_only(key, file, context.run_dir):
            found = look_up()
        if found[0] is not None:
            if source != "cached":
                context.stats.add(f"graphs_{source}")
            if file.entry and is_archived(context) and not has_configs:
                best_configs.expect(context, file.entry, key, found[0])
            return found, file
    return None


def _count_entry(context: CompileContext, file: GraphFile, label: str) -> None:
    """Counts the entry of a file on the node, and tells the job that this node has it."""
    assert file.entry
    if not cache_of(context).get(entry_key(file.entry, label)):  # Eviction may have left only a device's copy.
        folder.keep_copy(key_in(file.entry), file)


def _is_for_other_sizes(record: GraphRecord, name: GraphName) -> bool:
    return record.name != str(name) and record.name.startswith(name.for_any_size())
