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
from ... import verify
from ...context import CompileContext, sharing_context
from . import cache, comparison, donated_buffers, folder, naming
from .cache import Found
from .folder import GraphFile
from .name import GraphName
from .plain import NotPlain, rank_use

_LABEL = "the tracing of a graph"
_GUARD = ("archiving AOTAutograd's entry", "the graph is traced")
_MAX_UNSAVED = 1000  # A backward that never runs leaves its entry unsaved.


@dataclass(frozen=True)
class UsedGraph:
    """A graph that Inductor has just loaded or lowered."""

    key: str
    entry: str | None
    operators: frozenset[str]


@dataclass
class _Trace:
    """What AOTAutograd makes of one graph of Dynamo's."""

    key: str = ""
    name: GraphName | None = None
    variant: int = 0  # The first that the archive lacks.
    why_not_plain: str | None = None  # Found while it was traced.
    graphs: dict[str, UsedGraph] = field(default_factory=dict)
    loading: GraphRecord | None = None  # Of the entry that torch has found.
    to_compare: Any = None  # For `verify`: the entry that it would have found.


class _ThreadState(threading.local):
    """The innermost call of AOTAutograd on this thread."""

    trace: _Trace | None = None
    name_of: Callable[[str], GraphName] | None = None
    last_graph: UsedGraph | None = None


_thread = _ThreadState()
_unsaved: list[_Trace] = []


def install(patches: Patches) -> None:
    patches.apply(patch_table.TRACE, _trace)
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
    record = _thread.trace.loading if _thread.trace else None
    if record is None:
        files = folder.files_under(key, lambda _: True)
    elif record.graphs:
        files = folder.files_under(key, lambda each: bool(each and each.entry in record.graphs))
    else:
        files = _old_graphs(context, key, record)
    loaded = cache.load_graph(context, key, files, look_up, "a traced graph")
    if loaded:
        return loaded[0]
    return (None, {}) if record else None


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

    outer = _thread.trace, _thread.name_of
    _thread.trace, _thread.name_of = trace, lambda key: naming.of_trace(key, graph, inputs, backend.kwargs)
    try:
        with rank_use.watching(on_use):
            return original(backend, graph, inputs, **kwargs)
    finally:
        _thread.trace, _thread.name_of = outer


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
        if context.settings.verify:
            trace.to_compare = entry if file.entry else None
            return None
        trace.loading = file.record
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
    while cache.can_be_restored(context) and trace.variant < cache.MAX_VARIANTS:
        key = cache.entry_key(name.entry(trace.variant), _LABEL)
        entry = shared.get(key)
        if entry is None:
            break
        file = GraphFile.of_entry(key.name, entry.files)
        if fetch_graphs(file):
            yield file
        trace.variant += 1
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
        cache.keep_for_later_jobs(context, cache.entry_key(record.entry, _LABEL))


def _prepare(context: CompileContext, trace: _Trace, entry: Any) -> GraphRecord | None:
    """Returns the record under which the entry is passed on, or `None` if it stays on the node as on stock."""
    if trace.name is None:
        return None
    if trace.to_compare is not None:
        key = cache.entry_key(trace.name.entry(trace.variant), _LABEL)
        verify.compare(context, key, comparison.of_trace(entry), comparison.of_trace(trace.to_compare))
        return None
    used = trace.graphs | ({_thread.last_graph.key: _thread.last_graph} if _thread.last_graph else {})
    parts = [part for part in (entry.compiled_fw, entry.compiled_bw) if part is not None]
    graphs = [used.get(_key_of(part)) for part in parts]
    entries = [graph.entry for graph in graphs if graph and graph.entry]
    if len(entries) < len(parts) or trace.variant == cache.MAX_VARIANTS:
        return None
    unnamed = {operator for graph in graphs if graph for operator in graph.operators} - trace.name.operators
    if unnamed or trace.why_not_plain:
        _note_not_archived(context, trace.why_not_plain or f"no code that was named shows the use of {min(unnamed)}")
        return None
    for part in parts:
        if hasattr(part, "fx_graph_cache_info"):  # Its lines are for logs, and have settings that came from variables.
            part.fx_graph_cache_info = _key_of(part), []
    return GraphRecord(str(trace.name), trace.name.entry(trace.variant), str(trace.name.sizes), entries)


def _key_of(part: Any) -> str:
    return str(part.fx_graph_cache_info[0] if hasattr(part, "fx_graph_cache_info") else part.fx_graph_cache_key)


def _note_not_archived(context: CompileContext, reason: str) -> None:
    if cache.can_be_restored(context) and reason not in context.not_archived:
        context.not_archived.append(reason)
        if context.rank == 0:
            log.debug("a later job traces a graph again, as %s", reason)
