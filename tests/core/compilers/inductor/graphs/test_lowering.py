"""Who lowers a graph, and what the others do when that goes wrong. Kernels run in Triton's interpreter."""

import builtins
import os
import random
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import wrapt

from rig import inductor
from rig.graph_jobs import (
    NO_WORKERS,
    check_gradients,
    check_output,
    config,
    job_of,
    model,
    needs_early_backward,
    needs_graph_hooks,
)
from rig.ranks import wait_until
from rig.stack import TORCH

pytestmark = [needs_graph_hooks, pytest.mark.inductor_imported]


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
    wait_until(lambda: current_context().peers.count(name, 0))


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


def long_backward(rank, direction):
    """It ends only if it is left, or if the test says so."""
    if direction == "forward":
        rank.wait_for("early")
    elif not (rank.run / "signal-finish").exists():
        rank.signal("early")
        rank.began = getattr(rank, "began", 0) + 1
        while not (rank.run / "signal-finish").exists():
            time.sleep(0.05)


@needs_early_backward
@pytest.mark.any_stack
def test_an_early_backward_that_no_rank_asks_for_is_left_and_changes_nothing(cluster):
    def work(rank):
        inputs = [torch.randn(16, 16, requires_grad=True) / 4 for _ in range(3)]
        state, handler = torch.get_rng_state(), signal.getsignal(signal.SIGURG)
        loss = torch.compile(model)(*inputs)
        dist.all_reduce(loss.detach().clone(), group=dist.new_group(timeout=timedelta(seconds=60)))
        assert "backward" not in rank.lowered and torch.equal(state, torch.get_rng_state())
        assert signal.getsignal(signal.SIGURG) == handler and torch.is_grad_enabled()
        check_output()  # Inductor is in order.
        rank.meet("evaluated")
        rank.signal("finish")
        expected = torch.autograd.grad(model(*inputs), inputs)
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected, atol=1e-4, rtol=1e-4)

    outcome = cluster.run(job_of(work, long_backward), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(outcome[0][0] + outcome[1][0]) == ["backward", "forward", "forward"] and not outcome.warnings


@needs_early_backward
@pytest.mark.any_stack
def test_an_early_backward_that_a_rank_waits_for_is_finished_however_long_it_takes(cluster):
    def work(rank):
        from compile_once.core.compilers.inductor.graphs import demand

        x = torch.ones(4, 4, requires_grad=True)
        output = torch.compile(lambda x: x @ x)(x)
        threading.Timer(2 * demand.GRACE_S, rank.signal, ["finish"]).start()
        output.sum().backward()
        assert x.grad.tolist() == [[8.0] * 4] * 4 and getattr(rank, "began", 0) == rank.lowered.count("backward")

    outcome = cluster.run(job_of(work, long_backward), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(lowered for lowered, _ in outcome) == [["backward"], ["forward"]]


@needs_early_backward
@pytest.mark.any_stack
def test_a_lowering_that_is_left_at_any_moment_leaves_inductor_in_order(cluster):
    """A real lowering is asked to leave after a random time, again and again. Each later one must give stock's code."""

    def work(rank):
        from compile_once.core.compilers.inductor.graphs.interruption import Interruption

        class Left(BaseException):
            pass

        def lower(number):
            torch._dynamo.reset()
            config("compiler").cache_key_tag = str(number)
            torch.compile(model)(*[torch.ones(16, 16) for _ in range(3)])

        def leaving(original, _, args, kwargs):
            interruption, is_done, graphs = Interruption(Left), threading.Event(), []

            def ask(delay_s):
                while not is_done.wait(delay_s):
                    interruption.request()
                    delay_s = 0.002

            (asker := threading.Thread(target=ask, args=[delays.pop()])).start()
            try:
                interruption.run(lambda: graphs.append(original(*args, **kwargs)))
            finally:
                is_done.set()
                asker.join()
            return graphs[0]

        rank.gpu.computes, code, dice, left = False, inductor.programs(), random.Random(0), 0
        delays = [1000, *(dice.uniform(0, 0.08) for _ in range(25)), 0.01]
        wrapt.wrap_function_wrapper(sys.modules["torch._inductor.compile_fx"], "fx_codegen_and_compile", leaving)
        for number in range(len(delays)):
            try:
                lower(number)
            except Left:
                left += 1
            assert torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack()
            assert type(torch.ones(1)) is torch.Tensor
        assert left and len(set(code)) == 1

    assert not cluster.run(job_of(work), env=NO_WORKERS).warnings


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
    """Neither calls any hook meanwhile. That is why the watchdog looks at where the lowering thread is."""

    def before(rank, direction):
        if rank.round == "long":
            wait_for_a_waiter(rank)
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                sorted(range(1000), key=lambda number: -number)
        else:
            dist.group.WORLD.barrier().wait()  # Not through c10d's functions, which are seen at once.

    def work(rank):
        from compile_once.core.compilers import watchdog

        rank.round = "long"
        check_output()
        rank.round, watchdog.BLOCKED_S = "collective", 0.5
        rank.meet("second")
        check_output(torch.cos)

    outcome = cluster.run(job_of(work, before, wait_timeout_s=3), ranks=2, nodes=2, env=NO_WORKERS)
    assert sorted(len(lowered) for lowered, _ in outcome) == [1, 2]
    assert "it was blocked in before" in outcome.log and not outcome.warnings


@pytest.mark.any_stack
def test_a_rank_whose_gpu_waits_for_a_peer_claims_no_graph(cluster):
    """As a pipeline's later stage does. Its GPU is stood in for: a receive is pending until rank 0 has its output."""

    def before(rank, direction):
        if rank.index == 1:
            rank.signal("claimed")
            rank.gpu.synchronize()

    def work(rank):
        from compile_once.core.compilers import watchdog

        watchdog.BLOCKED_S = 1000  # It cannot run while a call that holds the GIL loads a kernel.
        if rank.index == 1:
            rank.gpu.synchronize = lambda: rank.wait_for("sent")
        check_output()
        rank.signal("sent")

    job = job_of(after_rank_1_has_claimed(work), before, wait_timeout_s=20)
    outcome = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"]] * 2 and not outcome.warnings


@pytest.mark.any_stack
@pytest.mark.parametrize("is_newer", [False, True], ids=["share_graphs=False", "a newer torch"])
def test_sharing_is_switched_off(cluster, is_newer):
    def scenario(rank):
        from compile_once.core import patch_table

        if is_newer:
            real = patch_table.version_of
            patch_table.version_of = lambda package, *rest: (2, 99) if package == "torch" else real(package, *rest)
        return job_of(lambda _: check_output(), share_graphs=is_newer)(rank)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"]] * 2
    assert ["sharing of graphs; " in line for line in outcome.warnings] == [True] * is_newer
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
        from compile_once.core.compilers.inductor.graphs import folder

        folder.entry_format = SimpleNamespace(**vars(entry) | {"MAX_BYTES": 100})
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
        check_output(size=[9, 13, 15][rank.index], dynamic=True)

    outcome = cluster.run(job_of(work, before), ranks=3, nodes=3, env=NO_WORKERS)
    assert [lowered for lowered, _ in outcome] == [["forward"], ["forward"], []]
