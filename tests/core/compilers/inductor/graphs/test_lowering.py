"""Who lowers a graph, and what the others do when that goes wrong. Kernels run in Triton's interpreter."""

import builtins
import importlib
import os
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import compile_once
from rig import inductor
from rig.ranks import wait_until
from rig.stack import TORCH

pytestmark = [
    pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU"),
    pytest.mark.inductor_imported,
]
needs_early_backward = pytest.mark.skipif(TORCH < (2, 11), reason="the backward is lowered early from torch 2.11")
NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def config(package="_inductor"):
    """By name, since a scenario that refers to such a module cannot be pickled."""
    return sys.modules[f"torch.{package}.config"]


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
    """Each rank gives the graphs that it lowered, and its own figures."""

    def scenario(rank):
        inductor.install(rank)
        rank.gpu.computes = True
        with compile_once.activate(**settings) as job:
            if rank.world > 1:
                rank.init_group()
            lowered = inductor.watch_lowerings(lambda direction: before(rank, direction))
            work(rank)
            figures = job.report().ranks.get(rank.index)
            rank.signal(f"end-{rank.index}")
            wait_until(lambda: all(has_ended(rank, index) for index in range(rank.world)))
        return lowered, figures

    return scenario


def has_ended(rank, index):
    return any((rank.run / f"signal-{how}-{index}").exists() for how in ("end", "gone"))


def after_rank_1_has_claimed(work):
    def ordered(rank):
        if rank.index != 1:
            rank.wait_for("claimed")
        work(rank)

    return ordered


def wait_for_a_waiter(rank):
    """Keeps moving, as a compiler does."""
    from compile_once.core.compilers.context import current_context
    from compile_once.core.compilers.inductor.graphs import lowering

    rank.signal("claimed")
    name = lowering.current()._claim[0].key.name
    wait_until(lambda: current_context().membership.claims().count(name, 0))


@pytest.mark.skipif(TORCH < (2, 16), reason="compile_on_one_rank is new in torch 2.16")
def test_ranks_under_compile_on_one_rank_share_a_graph_that_no_other_rank_gets(cluster):
    """Tensors on the CPU have no device index, so this does not show that the setting removes it."""

    def work(rank):
        config("compiler").compile_on_one_rank = rank.index < 2
        builtins._coor_device_idx = 0  # The generated code reads this, and defines it only for a GPU.
        check_output()

    lowered = [graphs for graphs, _ in cluster.run(job_of(work), ranks=3, nodes=3, env=NO_WORKERS)]
    assert lowered[0] + lowered[1] == lowered[2] == ["forward"]


@pytest.mark.skipif(TORCH >= (2, 11), reason="the backward is lowered early from torch 2.11")
def test_an_older_torch_says_that_the_backward_is_not_lowered_early(cluster):
    outcome = cluster.run(job_of(lambda _: check_output()), ranks=2, nodes=2, env=NO_WORKERS)
    assert outcome.log.count("backward graphs are not lowered beside the forward, as that needs torch 2.11") == 1


@pytest.mark.parametrize("library", [False, True])
def test_a_backward_graph_cached_with_donated_buffers_is_not_used_under_retain_graph(cluster, library):
    def training(passes):
        def work(rank):
            config("_functorch").enable_autograd_cache = False  # As under DDP with several buckets.
            config().bundle_triton_into_fx_graph_cache = library  # Stock needs a GPU to read a bundle.
            try:
                check_gradients(passes=passes)
            except (AssertionError, RuntimeError):  # torch 2.7 notices that a saved tensor was overwritten.
                rank.signal("wrong")

        # With the library the second job has new nodes, and the first one's graphs from the archive.
        folders = {"archive": cluster.folder / "archive", "cache_dir": cluster.folder / f"job{passes}"}
        return job_of(work, disable=not library, **folders)

    assert [cluster.run(training(passes), env=NO_WORKERS)[0][0] for passes in (1, 2)] == [
        ["forward", "backward"],
        ["backward"] * library,
    ]
    assert not (cluster.folder / "run0/signal-wrong").exists()
    assert (cluster.folder / "run1/signal-wrong").exists() != library


@needs_early_backward
def test_a_waiting_rank_lowers_the_backward_while_the_forward_is_lowered_and_guesses_its_padding(cluster):
    def long_rows(x, y):
        return (torch.nn.functional.pad(x, (0, 1)).sin() @ y).sin().sum()

    def work(rank):
        config().disable_padding_cpu = False
        check_gradients(long_rows, [(2, 1024), (1025, 2)])
        assert sys.modules["torch._inductor.metrics"].num_comprehensive_padding

    def each_waits_for_the_other(rank, direction):
        rank.signal(direction)
        rank.wait_for("backward" if direction == "forward" else "forward")

    outcome = cluster.run(job_of(work, each_waits_for_the_other), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(lowered for lowered, _ in outcome) == [["backward"], ["forward"]]
    assert [(figures.lowered, figures.graphs_received) for _, figures in outcome] == [(1, 1)] * 2
    outcome.assert_compiled_once()
    assert not outcome.warnings and "2 graphs lowered, 2 received" in outcome.log


@needs_early_backward
@pytest.mark.any_stack
def test_an_error_in_an_early_backward_and_a_wrong_guess_cost_only_a_miss(cluster):
    def before(rank, direction):
        from compile_once.core.compilers.inductor.graphs import backward

        if direction == "forward":
            rank.wait_for(f"early {rank.round}")
        elif backward.is_early():
            rank.signal(f"early {rank.round}")
            assert rank.round == "wrong guess"

    def work(rank):
        rank.round = "error"
        check_gradients()
        rank.round = "wrong guess"
        check_gradients(lambda *inputs: model(*inputs) * 2, passes=2)

    outcome = cluster.run(job_of(work, before), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(outcome[0][0] + outcome[1][0]) == ["backward"] * 3 + ["forward"] * 2
    assert not outcome.warnings


@pytest.mark.any_stack
@pytest.mark.parametrize("fate", ["raises", "is killed", "freezes"])
def test_the_others_lower_a_graph_whose_owner_does_not_deliver(cluster, fate):
    def before(rank, direction):
        if rank.index == 1:
            wait_for_a_waiter(rank)
            rank.signal("gone-1")
            if fate == "raises":
                raise ValueError("a fault of this rank alone")
            os.kill(os.getpid(), signal.SIGKILL if fate == "is killed" else signal.SIGSTOP)

    def work(rank):
        if rank.index == 1:
            with pytest.raises(Exception, match="a fault of this rank alone"):
                check_output()
        else:
            check_output()

    job = job_of(after_rank_1_has_claimed(work), before, wait_timeout_s=2 if fate == "freezes" else 600)
    outcome = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS, may_die=[1] * (fate != "raises"), timeout_s=100)
    assert outcome[0][0] == ["forward"]
    assert ("rank 1 has made no progress on the forward" in outcome.log) == (fate == "freezes")


@pytest.mark.any_stack
def test_a_long_lowering_keeps_its_claim_and_one_that_blocks_in_a_collective_gives_it_up(cluster):
    def before(rank, direction):
        if rank.round == "long":
            wait_for_a_waiter(rank)
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                sorted(range(1000), key=lambda number: -number)
        else:
            dist.barrier()

    def work(rank):
        from compile_once.core.compilers.inductor import watchdog

        rank.round = "long"
        check_output()
        rank.round, watchdog.BLOCKED_S = "collective", 0.5
        rank.meet("second")
        check_output(torch.cos)

    outcome = cluster.run(job_of(work, before, wait_timeout_s=3), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(len(lowered) for lowered, _ in outcome) == [1, 2]
    assert "it was blocked in barrier" in outcome.log and not outcome.warnings


@pytest.mark.any_stack
def test_a_rank_whose_gpu_waits_for_a_peer_claims_no_graph(cluster):
    """As a pipeline's later stage does. Its GPU is stood in for: a receive is pending until rank 0 has its output."""

    def before(rank, direction):
        if rank.index == 1:
            rank.signal("claimed")
            rank.gpu.synchronize()

    def work(rank):
        from compile_once.core.compilers.inductor import watchdog

        watchdog.BLOCKED_S = 1000  # It cannot run while a call that holds the GIL loads a kernel.
        if rank.index == 1:
            rank.gpu.synchronize = lambda: rank.wait_for("sent")
        check_output()
        rank.signal("sent")

    job = job_of(after_rank_1_has_claimed(work), before, wait_timeout_s=20)
    outcome = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"]] * 2 and not outcome.warnings


@pytest.mark.any_stack
def test_graphs_are_not_shared_under_settings_that_may_put_the_rank_in_them(cluster):
    def work(rank):
        from torch._inductor.custom_graph_pass import CustomGraphPass

        class AddRank(CustomGraphPass):
            def __call__(self, graph):
                (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
                node.args = (node.args[0], rank.index + 2)

            def uuid(self):
                return "the same on every rank"

        with config().patch(post_grad_custom_pre_pass=AddRank()):
            assert torch.compile(lambda x: x + 9)(torch.zeros(4)).tolist() == [rank.index + 2] * 4
        with config().patch(reorder_for_compute_comm_overlap=True):
            check_output()

    outcome = cluster.run(job_of(work), ranks=2, nodes=2, env=NO_WORKERS)
    for lowered, figures in outcome:
        assert lowered == ["forward"] * 2
        assert [reason.split()[0].rpartition(".")[2] for reason in figures.not_shared] == [
            "post_grad_custom_pre_pass",
            "reorder_for_compute_comm_overlap",
        ]
    assert "graphs were not shared, as torch._inductor.config.reorder_for_compute_comm_overlap issues" in outcome.log


def test_every_setting_that_stops_sharing_is_one_that_a_torch_has(cluster):
    def scenario(rank):
        import operator

        from compile_once.core.compilers.inductor.graphs import key

        importlib.import_module("torch._inductor.compile_fx")

        def exists(path):
            try:
                operator.attrgetter(path)(sys.modules["torch._inductor"])
            except AttributeError:
                return False
            return True

        return key.why_not_shared(), [path.rpartition(".")[2] for path in key._UNSHARED_SETTINGS if not exists(path)]

    reason, missing = cluster.run(scenario, env=NO_WORKERS)[0]
    assert reason is None
    assert TORCH < (2, 16) or missing == ["aten_fx_overlap_scheduling"]  # torch 2.9's name.


@pytest.mark.any_stack
@pytest.mark.parametrize("is_newer", [False, True], ids=["share_graphs=False", "a newer torch"])
def test_sharing_is_switched_off(cluster, is_newer):
    def scenario(rank):
        from compile_once.core import patch_table

        if is_newer:
            real = patch_table.version_of
            patch_table.version_of = lambda package: (2, 99) if package == "torch" else real(package)
        return job_of(lambda _: check_output(), share_graphs=is_newer)(rank)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"]] * 2
    assert ["graphs are not shared, as that is done on torch 2.7" in line for line in outcome.warnings] == [
        True
    ] * is_newer
    outcome.assert_compiled_once()


@pytest.mark.any_stack
def test_after_a_graph_that_is_too_large_to_send_the_others_lower_it_side_by_side(cluster):
    def before(rank, direction):
        if rank.index == 1:
            wait_for_a_waiter(rank)
        else:
            rank.signal(f"lowering-{rank.index}")
            rank.wait_for(f"lowering-{2 - rank.index}")

    def work(rank):
        from compile_once.core.cache import entry
        from compile_once.core.compilers.inductor.graphs import cache

        cache.entry_format = SimpleNamespace(**vars(entry) | {"MAX_BYTES": 100})
        check_output()

    outcome = cluster.run(job_of(after_rank_1_has_claimed(work), before), ranks=3, nodes=3, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"]] * 3 and not outcome.warnings


def test_a_warm_node_serves_a_cold_one_and_a_deleted_folder_is_a_cold_start(cluster):
    def work(rank):
        if rank.node:
            rank.wait_for("warm")
        check_gradients()
        rank.signal("warm")

    cluster.run(job_of(work), env=NO_WORKERS)
    outcome = cluster.run(job_of(work), ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [[], []] and outcome[1][1].graphs_received == 2
    assert not outcome.compiles and not outcome.warnings
    graphs = [path.read_bytes() for path in cluster.folder.glob("node1/inductor/fxgraph/*/*/*")]
    assert any(b".cubin" in data for data in graphs) and not any(b".ttir" in data for data in graphs)

    shutil.rmtree(cluster.folder / "node1/inductor")
    shutil.rmtree(cluster.folder / "node0/inductor")
    assert cluster.run(job_of(work), env=NO_WORKERS)[0][0] == ["forward", "backward"]


@pytest.mark.any_stack
def test_ranks_whose_shapes_do_not_meet_a_graphs_guards_share_another(cluster):
    def before(rank, direction):
        from torch._guards import TracingContext

        shapes = TracingContext.get().fake_mode.shape_env
        shapes.evaluate_expr(next(iter(shapes.var_to_range)) > 10)

    def work(rank):
        if rank.index:
            rank.wait_for(f"end-{rank.index - 1}")
        check_output(size=[8, 20, 30][rank.index], dynamic=True)

    outcome = cluster.run(job_of(work, before), ranks=3, nodes=3, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"], ["forward"], []]
