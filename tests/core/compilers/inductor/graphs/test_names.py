"""Two ranks have one key for a graph, and differ in one thing that it leaves out. Each must get eager's result."""

import contextlib

import pytest
import torch

from rig.graph_jobs import NO_WORKERS, check_gradients, check_output, config, in_turn, job_of, needs_graph_hooks

pytestmark = [needs_graph_hooks, pytest.mark.inductor_imported]


def operator(name, body, schema="(Tensor x) -> Tensor", **options):
    custom = torch.library.custom_op(f"names::{name}", body, mutates_args=(), schema=schema, **options)
    custom.register_fake(body)
    return custom


def check(function, x=None):
    x = torch.arange(64.0).view(8, 8) if x is None else x
    torch.testing.assert_close(torch.compile(function)(x), function(x))


def shape_of_a_fake(differs):
    rows = operator("rows", lambda x: x[: 3 if differs else 5].clone())
    check(lambda x: rows(x) @ x)


def strides_of_a_fake(differs):
    arranged = operator("arranged", lambda x: x.t().contiguous().t() if differs else x.clone())
    check(lambda x: arranged(x) @ x)


def type_of_a_fake(differs):
    cast = operator("cast", lambda x: x.double() if differs else x.clone())
    check(lambda x: cast(x) * 2)


def default_in_a_schema(differs):
    shift = 2.0 if differs else 1.0
    shifted = operator("shifted", lambda x, by=shift: x + by, f"(Tensor x, float by={shift}) -> Tensor")
    check(lambda x: shifted(x) @ x)


def range_of_a_size(differs):
    compiled, largest = torch.compile(lambda x: x @ torch.eye(8)), 1024 if differs else 128
    for rows in (100, largest):
        torch._dynamo.mark_dynamic(x := torch.ones(rows, 8), 0, min=32, max=largest)
        with config("_dynamo").patch(error_on_recompile=True):
            assert torch.equal(compiled(x), x)


def much_larger_size(differs):
    check_output(size=4000 if differs else 8, dynamic=True)


def default_type(differs):
    torch.set_default_dtype(torch.float64 if differs else torch.float32)
    check(lambda x: x.int() / 3, torch.arange(8, dtype=torch.float32))
    torch.set_default_dtype(torch.float32)


def slightly_larger_size(differs):
    check_output(size=110 if differs else 100, dynamic=True)


DIFFERENT = [
    *(shape_of_a_fake, strides_of_a_fake, type_of_a_fake, default_in_a_schema),
    *(range_of_a_size, much_larger_size, default_type),
]


@pytest.mark.parametrize("nodes", [2, pytest.param(1, marks=pytest.mark.any_stack)])
def test_a_rank_that_differs_lowers_its_own_graph_and_one_that_does_not_receives_it(cluster, nodes):
    """Ranks 0 and 2 are alike. On one node all three have one folder, where stock would give rank 1 the wrong graph."""

    def work(rank):
        for case in [*DIFFERENT, slightly_larger_size]:
            rank.lowered.append(case.__name__)
            in_turn(rank, case.__name__, lambda: case(rank.index == 1))  # noqa: B023

    outcome = cluster.run(job_of(work), ranks=3, nodes=nodes, env=NO_WORKERS)
    each_lowered = [step for case in DIFFERENT for step in (case.__name__, "forward")]
    assert outcome[0][0] == [*each_lowered, "slightly_larger_size", "forward"]
    assert outcome[1][0] == [*each_lowered, "slightly_larger_size"]
    assert "forward" not in outcome[2][0] and not outcome.warnings


@pytest.mark.any_stack
def test_a_stale_node_passes_on_only_what_has_a_record_and_under_its_own_name(cluster):
    def job(differs, **settings):
        return job_of(lambda rank: in_turn(rank, "rows", lambda: shape_of_a_fake(differs)), **settings)

    cluster.run(job(False), env=NO_WORKERS)
    outcome = cluster.run(job(True), ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"], []]

    def on_stock_and_then_edited(rank):
        custom = operator("edited", lambda x: x[: 5 if rank.world == 1 else 3].clone())

        def run():
            with contextlib.suppress(AssertionError):
                return len(torch.compile(lambda x: custom(x) * 2)(torch.ones(8, 8)))

        # As on stock, node 0 goes on with the graph from before the edit, and fails its check of the size.
        assert in_turn(rank, "edited", run) == (5 if rank.world == 1 else [None, 3][rank.index])

    cluster.run(
        job_of(on_stock_and_then_edited, disable=True),
        env=NO_WORKERS | {"TRITON_CACHE_DIR": str(cluster.folder / "stock")},
    )
    outcome = cluster.run(job_of(on_stock_and_then_edited), ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [[], ["forward"]]


@pytest.mark.any_stack
def test_a_node_serves_other_sizes_from_an_earlier_jobs_graph_as_stock_does(cluster):
    jobs = [job_of(lambda _, size=size: check_output(size=size, dynamic=True)) for size in (8, 100)]
    assert [cluster.run(job, env=NO_WORKERS)[0][0] for job in jobs] == [["forward"], []]


@pytest.mark.any_stack
@pytest.mark.parametrize("stock_is_first", [False, True])
def test_torchs_key_is_unchanged_so_stock_and_the_library_use_each_others_graphs(cluster, stock_is_first):
    def work(rank):
        config("_functorch").enable_autograd_cache = False
        check_gradients(lambda x, a, b: (x @ a @ b).trace())

    jobs = [job_of(work, disable=on_stock) for on_stock in (stock_is_first, not stock_is_first)]
    assert [cluster.run(job, env=NO_WORKERS)[0][0] for job in jobs] == [["forward", "backward"], []]
