"""Our wrappers put a compiler at another depth of the stack than on stock. No depth may be slow."""

import resource

import torch

import compile_once

CALLS = 200


def most_page_faults(depths=400):
    """Of a loop of calls, at each depth. At the end of one of CPython's blocks of frames, each call has one."""

    def faults():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

    before = faults()
    for _ in range(CALLS):
        faults()
    return max(faults() - before, most_page_faults(depths - 1) if depths else 0)


def test_calls_within_torch_compile_map_no_memory_at_any_depth(cluster):
    def scenario(rank):
        def backend(graph, inputs):
            found.append(most_page_faults())
            return graph

        found = []
        with compile_once.activate():
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        return found

    ((faults,),) = cluster.run(scenario, 1)
    assert faults < CALLS / 2
