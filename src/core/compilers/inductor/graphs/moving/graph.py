"""Moves a graph that Inductor has saved to another device index."""

import ast
import dataclasses
import re
import sys
from typing import Any

from ...cache_dir import codecache
from ..plain import NotPlain
from . import pickles
from .code import CodeMover, rename_files

_KERNEL_STRING = re.compile(r"async_compile\.triton\('\w+', ('''.*?'''), device_str=", re.DOTALL)


def move(data: bytes, key: str, source: int, target: int) -> bytes:
    """`key` is torch's for the graph on the target. Raises `NotPlain` if the index is in a place that is not known."""
    graph, mover = pickles.load(data, target), CodeMover(source, target)
    if set(graph.device_idxs) != {source} or graph.torchbind_constants:
        raise NotPlain("one may hold a device's index in a place that is not known")
    mover.check(graph.source_code, graph.constants or {})
    _move_constants(graph, mover)
    _move_code(graph, mover)
    for launcher in _launchers_of(graph):
        _move_tuner(launcher.kernel, target)
    graph.device_idxs, graph._fx_graph_cache_key = type(graph.device_idxs)([target]), key
    return pickles.dump(graph, source, target)


def _move_constants(graph: Any, mover: CodeMover) -> None:
    """Only their names. They were loaded onto the target."""
    for name in list(graph.constants or ()):
        graph.constants[new_name := mover.name_of_constant(name)] = graph.constants.pop(name)
        if new_name != name:
            graph.source_code = re.sub(rf"\b{name}\b", new_name, graph.source_code)
    for partition in graph.partition_maps or ():
        partition.constant_names[:] = map(mover.name_of_constant, partition.constant_names)


def _move_code(graph: Any, mover: CodeMover) -> None:
    """A kernel's source has the index, and its file and its launcher are named after that source."""
    functions = getattr(graph, "kernel_sources", {})  # From torch 2.16.
    sources = [*map(ast.literal_eval, _KERNEL_STRING.findall(graph.source_code))]
    sources += [source for _, source in functions.values()]
    moved = {source: mover.move(source) for source in sources}
    files = {_file_name(old): _file_name(new) for old, new in moved.items()}
    for name, (symbol, source) in functions.items():
        functions[name] = symbol, moved[source]
    graph.source_code = rename_files(mover.move(graph.source_code), files)
    graph.cache_key = _file_name(graph.source_code)
    graph.inductor_post_grad_graph_str = mover.move(graph.inductor_post_grad_graph_str)

    key_of = sys.modules["torch._inductor.async_compile"].CompiledTritonKernels.key
    keys = {key_of(old): key_of(new) for old, new in moved.items()}
    launchers = _launchers_of(graph)
    known = [each for each in launchers if each.cache_key in keys]
    launchers[:] = [dataclasses.replace(each, cache_key=keys[each.cache_key]) for each in known]
    for tuner in (each.kernel for each in launchers if each.kernel.filename):  # A template has none.
        tuner.filename, tuner.kernel_hash = rename_files(tuner.filename, files), rename_files(tuner.kernel_hash, files)


def _launchers_of(graph: Any) -> list[Any]:
    """Those that Inductor has saved, which spare a rank the loading of each kernel from its source."""
    return getattr(graph._triton_bundle, "static_autotuners", None) or []


def _move_tuner(tuner: Any, target: int) -> None:
    """These say on which device a binary is loaded."""
    for facts in (tuner.triton_meta, *(result.compile_meta for result in tuner.compile_results)):
        facts["device"] = target


def _file_name(source: str) -> str:
    return str(codecache().get_hash(source.strip()))
