"""Jobs that compile graphs, for the tests of who lowers them. Kernels run in Triton's interpreter."""

import shutil
import sys

import pytest
import torch

import compile_once

from . import inductor
from .ranks import wait_until
from .stack import TORCH

needs_graph_hooks = pytest.mark.skipif(TORCH < (2, 7), reason="graphs are shared from torch 2.7")
needs_early_backward = pytest.mark.skipif(TORCH < (2, 11), reason="the backward is lowered early from torch 2.11")
NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def config(package="_inductor"):
    """By name, since a scenario that refers to such a module cannot be pickled."""
    return sys.modules[f"torch.{package}.config"]


def counters(group):
    return sys.modules["torch._dynamo.utils"].counters[group]


def model(x, a, b):
    return ((x @ a).sin() @ b).sin().sum()


def check_output(function=torch.sin, size=8, **options):
    x = torch.arange(float(size))
    torch.testing.assert_close(torch.compile(lambda x: function(x) * 2, **options)(x), function(x) * 2)


def check_gradients(function=model, shapes=[(16, 16)] * 3, passes=1, **options):
    inputs = [torch.randn(shape, requires_grad=True) / 4 for shape in shapes]
    expected, loss = torch.autograd.grad(function(*inputs), inputs), torch.compile(function, **options)(*inputs)
    for _ in range(passes):
        found = torch.autograd.grad(loss, inputs, retain_graph=passes > 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def job_of(work, before=lambda rank, direction: None, **settings):
    """Each rank gives the graphs that it lowered, and its own figures. `work` finds those graphs in `rank.lowered`."""

    def scenario(rank):
        inductor.install(rank)
        rank.gpu.computes = True
        with compile_once.activate(**settings) as job:
            if rank.world > 1:
                rank.init_group()
            rank.lowered = inductor.watch_lowerings(lambda direction: before(rank, direction))
            work(rank)
            figures = job.report().ranks.get(rank.index)
            rank.signal(f"end-{rank.index}")
            wait_until(lambda: all(_has_ended(rank, index) for index in range(rank.world)))
        return rank.lowered, figures

    return scenario


def in_turn(rank, name, work):
    """Ranks do the work one after another, so that a later one is offered an earlier one's graph."""
    if rank.index:
        rank.wait_for(f"{name}-turn-{rank.index - 1}")
    torch._dynamo.reset()
    config("compiler").cache_key_tag = name
    result = work()
    rank.signal(f"{name}-turn-{rank.index}")
    rank.meet(f"{name}-done")
    return result


def on_new_nodes(cluster, scenario, ranks=1, env=None):
    """Runs a job whose nodes have no caches."""
    for node in cluster.folder.glob("node*"):
        shutil.rmtree(node)
    return cluster.run(scenario, ranks=ranks, nodes=ranks, env=NO_WORKERS | (env or {}))


def _has_ended(rank, index):
    return any((rank.run / f"signal-{how}-{index}").exists() for how in ("end", "gone"))
