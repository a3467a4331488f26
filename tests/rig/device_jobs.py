"""Jobs on one node whose ranks each have a device of their own, and their comparison with stock."""

import difflib
import enum
import functools
import inspect
import itertools
import os
import pickle
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
import wrapt

import compile_once

from . import fake_cuda, inductor

DEVICES = (1, 12)  # By rank.
VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


@dataclass
class Result:
    """Of one program on one rank."""

    values: list  # The sum and a checksum of each tensor.
    traced: int
    lowered: list
    code: list
    saved: list  # The graphs that it has loaded from a cache, each as the text of every value in it.


def run(cluster, programs, devices=DEVICES, **settings):
    """Each rank gives a `Result` for each program, its figures, and on fake GPUs the devices that it has used."""
    scenario = functools.partial(_rank, programs=programs, devices=devices, settings=settings)
    return cluster.run(scenario, len(devices), stand_in=False, env=VARIABLES, timeout_s=380)


def forget_graphs(cluster):
    """The winners of their kernels stay, in Inductor's own files, so a stock job takes the same."""
    for name in ("fxgraph", "aotautograd"):
        shutil.rmtree(cluster.folder / "node0" / "inductor" / name, ignore_errors=True)


def of_each_rank(outcome, field):
    return [{name: getattr(result, field) for name, result in results.items()} for results, *_ in outcome]


def assert_same_code(one, other):
    for ours, theirs in zip(of_each_rank(one, "code"), of_each_rank(other, "code"), strict=True):
        for name in ours:
            lines = difflib.unified_diff(*(list(itertools.chain(*each[name])) for each in (ours, theirs)), n=0)
            assert ours[name] == theirs[name], "\n".join([name, *itertools.islice(lines, 12)])


def differences_in_files(one, other):
    """The names of the values in which the loaded graphs differ."""
    found = set()
    for ours, theirs in zip(of_each_rank(one, "saved"), of_each_rank(other, "saved"), strict=True):
        for pair in zip(*(itertools.chain(*each.values()) for each in (ours, theirs)), strict=True):
            found |= {path for path, _ in pair[0].items() ^ pair[1].items()}
    return {re.sub(r"\.\d+", "", path) for path in found}


def lowerings(outcome):
    """For each program, those of all ranks together."""
    by_rank = of_each_rank(outcome, "lowered")
    return {name: sum(len(each[name]) for each in by_rank) for name in by_rank[0]}


def _rank(rank, programs, devices, settings):
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    torch.cuda.set_device(devices[rank.index])
    torch.backends.cudnn.deterministic = True
    _set_triton_ptxas_path()  # Stock does that only after it has put a digest of the assembler into its code.
    if fake_cuda.is_loaded():
        fake_cuda.avoid_cudnn()
    results, counters = {}, torch._dynamo.utils.counters
    with compile_once.activate(**settings) as job:
        _init_group(rank)
        lowered, code, saved = inductor.watch_lowerings(), _watch_code(), _watch_files()
        for program in programs:
            torch.manual_seed(0)
            torch._dynamo.reset()
            counters.clear()
            values = [(each.sum().item(), zlib.crc32(each.numpy().tobytes())) for each in program()]
            results[program.__name__] = Result(
                values, counters["aot_autograd"]["autograd_cache_miss"], lowered[:], code[:], saved[:]
            )
            del lowered[:], code[:], saved[:]
            rank.meet(program.__name__)
        figures = job.report().ranks.get(rank.index)
        rank.meet("done")
    return results, figures, fake_cuda.is_loaded() and fake_cuda.devices_in_use()


def _init_group(rank):
    os.environ["NCCL_HOSTID"] = f"node{rank.index}"  # NCCL refuses two ranks of one host on one GPU.
    rank.export_variables()
    rank.meet("init")
    dist.init_process_group("gloo" if fake_cuda.is_loaded() else "nccl")


def _watch_files():
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    def load(original, _, args, kwargs):
        found = original(*args, **kwargs)
        if found[0] is not None:
            saved.append(dict(_values_in(graph := pickle.loads(found[1]), type(graph).__name__)))
        return found

    saved = []
    for cache in (FxGraphCache, AOTAutogradCache):
        wrapt.wrap_function_wrapper(cache, "find_guarded_entry", load)
    return saved


def _values_in(value, path, outer=()):
    if isinstance(value, torch.Tensor):
        yield path, f"{value.device} {value.tolist()}"
    elif isinstance(value, str | bytes | int | float | enum.Enum | type | None) or id(value) in outer:
        yield path, repr(value) if id(value) not in outer else "a cycle"
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from _values_in(part, f"{path}.{name}", (*outer, id(value)))
    elif isinstance(value, Collection):
        for number, part in enumerate(value):
            yield from _values_in(part, f"{path}.{number}", (*outer, id(value)))
    elif hasattr(value, "__dict__") and not inspect.isroutine(value):
        yield from _values_in(vars(value), path, (*outer, id(value)))
    else:
        yield path, re.sub(r"0x\w+", "", repr(value))


def _watch_code():
    """The code of each graph that is prepared to run, without comments."""
    from torch._inductor.output_code import CompiledFxGraph

    def prepare(original, graph, args, kwargs):
        code.append([line for line in re.sub(r"(?m)(^|\s)# .*", "", graph.source_code).splitlines() if line.strip()])
        return original(*args, **kwargs)

    code = []
    wrapt.wrap_function_wrapper(CompiledFxGraph, "post_compile", prepare)
    return code
