"""A sample of the generated programs. `make test-twins` runs hundreds."""

import pytest

from rig.graph_jobs import needs_graph_hooks
from rig.stack import needs_triton_3
from twins.kinds import KINDS


@needs_graph_hooks
@pytest.mark.any_stack
@pytest.mark.inductor_imported
@pytest.mark.parametrize(("seeds", "verify"), [((0, 1, 11, 12), True), ((6, 9, 10, 14), False)])
def test_results_and_code_equal_stocks(cluster, seeds, verify):
    counts, faults, _ = KINDS["graphs"].check(cluster, seeds, verify=verify)
    assert not faults and counts["programs"] == len(seeds)
    assert counts["verified" if verify else "not lowered"] >= len(seeds)


@needs_triton_3
def test_a_tuner_has_stocks_effects_with_fewer_timings(cluster):
    counts, faults, _ = KINDS["tuners"].check(cluster, range(24))
    assert not faults and 0 < counts["cold timings"] < counts["stock timings"]


@pytest.mark.parametrize(
    "trainer", [pytest.param("lightning", marks=pytest.mark.any_stack), "transformers", "composer"]
)
def test_a_trainers_program_sees_what_it_sees_on_stock(cluster, trainer):
    if not KINDS[trainer].is_installed():
        pytest.skip(f"needs {KINDS[trainer].needs}")
    counts, faults, _ = KINDS[trainer].check(cluster, range(4))
    assert not faults and 0 < counts["compiled"] < counts["compiled on stock"]
