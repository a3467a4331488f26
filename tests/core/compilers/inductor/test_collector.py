"""A model that the program has dropped may hold GPU memory that Inductor's timings need."""

import gc
import weakref

import pytest
import torch
import torch._dynamo

import compile_once

pytestmark = pytest.mark.skipif(
    hasattr(torch._dynamo.config, "gc_gen2_threshold_during_compile"), reason="this torch puts them off itself"
)


class Cycle:
    def __init__(self):
        self.itself = self


def dead_cycle_in_a_compile(rank, disable):
    """Whether it lives at the end of the compile and as the graph runs, and whether the thresholds are as before."""

    def backend(graph, inputs):
        kept.extend([] for _ in range(1_000_000))
        is_alive.append(cycle() is not None)
        return lambda *args: is_alive.append(cycle() is not None) or graph(*args)

    kept, is_alive, thresholds = [Cycle()], [], gc.get_threshold()
    with compile_once.activate(disable=disable):
        compiled, cycle = torch.compile(lambda x: x + 1, backend=backend), weakref.ref(kept[0])
        gc.collect()  # It is now in the oldest generation.
        kept.clear()
        compiled(torch.ones(1))
        return is_alive, gc.get_threshold() == thresholds


def test_what_stock_collects_within_a_compile_is_collected_there(cluster):
    stock = cluster.run(lambda rank: dead_cycle_in_a_compile(rank, disable=True), 1)
    ours = cluster.run(lambda rank: dead_cycle_in_a_compile(rank, disable=False), 1)
    assert list(ours) == list(stock) == [([False, False], True)]
