"""Keeps AOTAutograd's entries in the archive, which spares a later job their tracing.

An entry is saved only after the first backward pass, so no rank ever waits for one to be made. It is named in a job
with no archive too, since the ranks of a node share its folder.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .... import patch_table
from ....cache.graph_record import GraphRecord
from ....patches import Patches
from ....utils.faults import user_code
from ....utils.log import log
from ....utils.signals import suppress
from ... import verify
from ...context import CompileContext, sharing_context
from . import cache, comparison, donated_buffers, folder, naming
from .cache import Found
from .folder import GraphFile
from .moving.key import MakeKey, key_of_entry
from .name import GraphName, key_in
from .plain import NotPlain, rank_use

_LABEL = "the tracing of a graph"
_GUARD = ("archiving AOTAutograd's entry", "the graph is traced")
_MAX_UNSAVED = 1000  # A backward that never runs leaves its entry unsaved.


@dataclass(frozen=True)
class UsedGraph:
    """A graph that Inductor has just loaded or lowered."""

    key: str
    entry: str | None
    name: GraphName | None


@dataclass
class _Trace:
    """What AOTAutograd makes of one graph of Dynamo's."""

    key: str = ""
    name: GraphName | None = None
    entry: str | None = None  # Under which it is archived: the first variant that the archive lacks.
    why_not_plain: str | None = None  # Found while it was traced.
    graphs: dict[str, UsedGraph] = field(default_factory=dict)
    loading: GraphRecord | None = None  # Of the entry that torch has found.
    copy: GraphFile | None = None  # That entry for this device, which is kept once all its graphs have loaded.
    keys: Sequence[str] = ()  # torch's, of that entry's graphs, in the order of the record.
    to_compare: Any = None  # For `verify`: the entry that it would have found.


class _ThreadState(threading.local):
    """The innermost call of AOTAutograd on this thread."""

    trace: _Trace | None = None
    name_of: Callable[[str], GraphName] | None = None
    make_key: MakeKey | None = None
    last_graph: UsedGraph | None = None


_thread = _ThreadState()
_unsaved: list[_Trace] = []


def install(patches: Patches) -> None:
    patches.apply(patch_table.TRACE, _trace)
    patches.apply(patch_table.TRACE_KEY, _make_key)
    patches.apply(patch_table.TRACE_FIND, _look_up)
    patches.apply(patch_table.TRACE_SAVE, _save)
    patches.on_undo(_unsaved.clear)


def note_graph(graph: UsedGraph) -> None:
    """A backward is lowered at its first use, on any thread, and its entry is saved right after."""
    _thread.last_graph = graph
    if _thread.trace:
        _thread.trace.graphs[graph.key] = graph


def find_graph(context: CompileContext, key: str, look_up: Callable[[], Found]) -> Found | None:
    """For a graph of the entry that AOTAutograd has found. `None` leaves the look-up to torch."""
    trace = _thread.trace
    record = trace.loading if trace else None
    if trace is None or record is None:
        files = folder.files_under(key, lambda _: True)
    elif record.graphs:
        files = _named_graphs(context, key, record.graphs[trace.keys.index(key)], record.gpu)
    else:
        files = _old_graphs(context, key, record)
    loaded = cache.load_graph(context, key, files, look_up, "a traced graph")
    if not loaded:
        return (None, {}) if record else None
    if trace and trace.copy and key == trace.keys[-1]:
        folder.keep_copy(trace.key, trace.copy)
    return loaded[0]


def _named_graphs(context: CompileContext, key: str, entry: str, gpu: int | None) -> Iterator[GraphFile]:
    yield from folder.files_under(key, lambda each: bool(each and each.entry == entry))
    found = cache.cache_of(context).on_node(cache.entry_key(entry, _LABEL)) if key_in(entry) != key else None
    if found and (copy := _moved(GraphFile.of_entry(entry, found.files), key, entry, gpu)):
        folder.keep_copy(key, copy)
        yield copy


def _moved(file: GraphFile, key: str, name: str, gpu: int | None) -> GraphFile | None:
    with suppress(NotPlain):
        return cache.on_this_device(file, key, name, gpu)
    return None


def _old_graphs(context: CompileContext, key: str, record: GraphRecord) -> Iterator[GraphFile]:
    yield from folder.files_under(key, lambda each: bool(each and each.name == record.name))
    yield from cache.old_files(context, key, record.name)


def _trace(original: Callable[..., Any], backend: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
    context = sharing_context()
    if not context or not context.settings.share_graphs:
        return original(backend, graph, inputs, **kwargs)
    trace = _Trace()

    def on_use(use: str) -> None:
        if trace.name and not (use == rank_use.READ_RANK and trace.name.has_rank):
            trace.why_not_plain = f"tracing one {use}"

    outer = _thread.trace, _thread.name_of, _thread.make_key
    _thread.trace, _thread.name_of = trace, lambda key: naming.of_trace(key, graph, inputs, backend.kwargs)
    try:
        with rank_use.watching(on_use):
            return original(backend, graph, inputs, **kwargs)
    finally:
        _thread.trace, _thread.name_of, _thread.make_key = outer
        trace.copy = None


def _make_key(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.trace:
        _thread.make_key = lambda: str(original(*args, **kwargs)[0])
    return original(*args, **kwargs)


def _look_up(original: Callable[..., Any], key: str, local: bool, *args: Any) -> Any:
    def look_up() -> Any:
        with user_code():
            return original(key, local, *args)

    context, trace = sharing_context(), _thread.trace
    if context and trace and local:
        with context.faults.guard(*_GUARD):
            return _find(context, trace, key, look_up)
    return None if context and context.settings.verify else look_up()


def _find(context: CompileContext, trace: _Trace, key: str, look_up: Callable[[], Any]) -> Any:
    assert _thread.name_of
    trace.key = key
    try:
        trace.name = _thread.name_of(key)
    except NotPlain as reason:
        _note_not_archived(context, str(reason))
    _unsaved[:] = [*_unsaved[-_MAX_UNSAVED:], trace]
    for file in _candidates(context, trace):
        with folder.showing_only(key, file, context.run_dir):
            found = look_up()
        if found is None:
            continue
        entry = found[0] if isinstance(found, tuple) else found
        trace.entry = file.entry
        if context.settings.verify:
            trace.to_compare = entry if file.entry else None
            return None
        trace.loading, trace.keys = file.record, list(map(_key_of, _parts_of(entry)))
        if file.record:
            donated_buffers.allow_retain_graph(entry)
        return found
    with folder.showing_only(key, None, context.run_dir):
        return None if context.settings.verify else look_up()  # The user may have a remote cache.


def _candidates(context: CompileContext, trace: _Trace) -> Iterator[GraphFile]:
    """The entries that may serve. The graphs of each are fetched first."""
    name, shared = trace.name, cache.cache_of(context)

    def fetch_graphs(file: GraphFile) -> bool:
        entries = [file.entry, *file.record.graphs] if file.record and file.entry else []
        return all(shared.get(cache.entry_key(entry, _LABEL)) for entry in entries)

    for file in cache.files_for(context, trace.key, name):
        fetch_graphs(file)  # One that is missing may still be in a read-only cache.
        yield file
    if name is None:
        return
    get = shared.get if cache.can_be_restored(context) else shared.on_node
    entry_key = key_of_entry(name, _thread.make_key)
    for variant in range(cache.MAX_VARIANTS):
        entry = name.entry(entry_key, variant)
        found = get(cache.entry_key(entry, _LABEL))
        if found is None:
            trace.entry = entry
            break
        file = GraphFile.of_entry(entry, found.files)
        if fetch_graphs(file) and (copy := _moved(file, trace.key, str(name), name.gpu)):
            trace.copy = copy
            yield copy
            trace.copy = None
    if name.may_use_old:
        yield from cache.old_files(context, trace.key, str(name))


def _save(original: Callable[..., None], key: str, entry: Any, remote: bool) -> None:
    # Two traces can have equal keys and different names. torch gives back the very string that it looked up.
    trace = next((each for each in _unsaved if each.key is key), None)
    context, record = sharing_context(), None
    if context and trace:
        _unsaved[:] = [each for each in _unsaved if each is not trace]
        with context.faults.guard(*_GUARD):
            record = _prepare(context, trace, entry)
    with folder.recording(record):
        original(key, entry, remote)
    if context and record and record.entry:
        with context.faults.guard(*_GUARD):
            cache.store_as_entry(key, record.entry)
        cache.keep_for_later_jobs(context, cache.entry_key(record.entry, _LABEL))


def _prepare(context: CompileContext, trace: _Trace, entry: Any) -> GraphRecord | None:
    """Returns the record under which the entry is passed on, or `None` if it stays on the node as on stock."""
    if trace.name is None or trace.entry is None:
        return None
    if trace.to_compare is not None:
        key = cache.entry_key(trace.entry, _LABEL)
        verify.compare(context, key, comparison.of_trace(entry), comparison.of_trace(trace.to_compare))
        return None
    used = trace.graphs | ({_thread.last_graph.key: _thread.last_graph} if _thread.last_graph else {})
    parts = _parts_of(entry)
    graphs = [used.get(_key_of(part)) for part in parts]
    entries = [graph.entry for graph in graphs if graph and graph.entry]
    if len(entries) < len(parts):
        return None
    names = [graph.name for graph in graphs if graph and graph.name]
    gpus = {name.gpu for name in names}
    if len(gpus) > 1 or trace.name.gpu not in (None, *gpus):  # The record has one index for all of them.
        return None
    unnamed = {operator for name in names for operator in name.operators} - trace.name.operators
    if unnamed or trace.why_not_plain:
        _note_not_archived(context, trace.why_not_plain or f"no code that was named shows the use of {min(unnamed)}")
        return None
    for part in parts:
        if hasattr(part, "fx_graph_cache_info"):  # Its lines are for logs, and have settings that came from variables.
            part.fx_graph_cache_info = _key_of(part), []
    return GraphRecord(str(trace.name), trace.entry, str(trace.name.sizes), entries, gpu=gpus.pop())


def _parts_of(entry: Any) -> list[Any]:
    return [part for part in (entry.compiled_fw, entry.compiled_bw) if part is not None]


def _key_of(part: Any) -> str:
    return str(part.fx_graph_cache_info[0] if hasattr(part, "fx_graph_cache_info") else part.fx_graph_cache_key)


def _note_not_archived(context: CompileContext, reason: str) -> None:
    if cache.can_be_restored(context) and reason not in context.not_archived:
        context.not_archived.append(reason)
        if context.rank == 0:
            log.debug("a later job traces a graph again, as %s", reason)
