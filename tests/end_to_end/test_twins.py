"""A sample of the generated programs. `make test-twins` runs hundreds."""

import pytest

from rig.graph_jobs import needs_graph_hooks
from twins import jobs

pytestmark = [needs_graph_hooks, pytest.mark.any_stack, pytest.mark.inductor_imported]


@pytest.mark.parametrize(("seeds", "verify"), [((0, 1, 11, 12), True), ((6, 9, 10, 14), False)])
def test_results_and_code_equal_stocks(cluster, seeds, verify):
    counts, faults, _ = jobs.check(cluster, seeds, verify=verify)
    assert not faults and counts["programs"] == len(seeds)
    assert counts["verified" if verify else "not lowered"] >= len(seeds)
