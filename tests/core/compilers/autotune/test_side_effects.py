"""The program cannot tell that only one rank times a tuner's candidates. Timings are made up."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import compile_once
from compile_once.core.compilers.source.written_arguments import written_by
from rig import kernels, pointer_kernels
from rig.stack import TORCH, TRITON, needs_triton_3

needs_hooks = pytest.mark.skipif(TRITON < (3, 3), reason="this Triton's tuner takes no timer")
BLOCKS = (32, 64, 128)


def communicating(where, rank, sums):
    def talk(*_, **__):
        value = torch.ones(1)
        if where == "functional collective":
            from torch.distributed._functional_collectives import all_reduce

            value = all_reduce(value, "sum", dist.group.WORLD) + 0
        elif where == "batch":
            with dist.distributed_c10d._coalescing_manager():
                dist.all_reduce(value)
        else:
            dist.all_reduce(value)
        sums.append(value.item())

    if where == "last config's hook":
        return kernels.tuned([*kernels.configs(BLOCKS[:-1]), *kernels.configs(BLOCKS[-1:], pre_hook=talk)])
    if where in ("pre_hook", "post_hook"):
        return kernels.tuned(kernels.configs(BLOCKS), **{where: talk})
    timer = lambda launch, quantiles: (talk(), rank.gpu.time(launch, quantiles))[1]
    return kernels.tuned(kernels.configs(BLOCKS), do_bench=timer)


@needs_hooks
def test_a_tuner_that_communicates_is_timed_on_every_rank_as_on_stock_and_compiled_once(cluster):
    places = ["do_bench", "pre_hook", "post_hook", "last config's hook", "functional collective", "batch"]

    def scenario(rank, **settings):
        rank.gpu.milliseconds = lambda launch: launch.BLOCK
        rank.gpu.effect = lambda x, *_: x.add_(1)
        seen = {}
        with compile_once.activate(**settings):
            rank.init_group(timeout_s=60)
            for size, where in enumerate(places, start=1):
                sums, x = [], torch.zeros(32)
                winner = kernels.launch_tuned(communicating(where, rank, sums), 32 * size, x=x)
                dist.all_reduce(gradient := torch.tensor([10.0 * (rank.index + 1)]))
                seen[where] = winner, sums, gradient.item(), x[0].item()
        return seen

    stock = cluster.run(lambda rank: scenario(rank, disable=True), ranks=3, nodes=3)
    assert all(sums and gradient == 60 for _, sums, gradient, _ in stock[0].values())
    cluster.run(scenario)  # With one rank, and so with no one to communicate with.
    for path in list(cluster.folder.rglob("*.cubin")):
        shutil.rmtree(path.parent)
    cold, warm = (cluster.run(scenario, ranks=3, nodes=3) for _ in range(2))
    assert cold.values == warm.values == stock.values
    cold.assert_compiled_once(len(BLOCKS))
    said = [line for line in warm.log.splitlines() if "scale is timed on every rank, as its timer" in line]
    assert not warm.compiles and len(said) == 1 and "0 kernels compiled" in warm.log


@needs_hooks
@pytest.mark.any_stack
@pytest.mark.parametrize("where", ["do_bench", "last config's hook"])
def test_a_warm_up_keeps_the_ranks_of_a_tuner_that_communicates_in_step(cluster, where):
    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: launch.BLOCK
        with compile_once.activate() as job:
            rank.init_group(timeout_s=60)
            tuner = communicating(where, rank, sums := [])
            assert job.warm_up(lambda: kernels.launch_tuned(tuner), torch.nn.Linear(1, 1))
            dist.all_reduce(gradient := torch.tensor([10.0]))
        return set(sums), gradient.item(), len(rank.gpu.timed) >= len(BLOCKS)

    outcome = cluster.run(scenario, ranks=3, nodes=2)
    assert outcome.values == [({3}, 30, True)] * 3 and not outcome.warnings


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **kwargs or {})


def test_a_dispatch_mode_sees_nothing_of_a_tuning(cluster):
    def scenario(rank):
        x = torch.ones(32)
        with compile_once.activate():
            rank.init_group()
            with Recording() as mode:
                kernels.launch_tuned(kernels.tuned(kernels.configs(BLOCKS), restore_value=["x"]), x=x)
                x.neg()
            rank.meet("done")
        return mode.seen

    assert cluster.run(scenario, ranks=2).values == [["aten.neg.default"]] * 2


def casts_and_clones():
    return [torch.ops.aten._to_copy.default, torch.ops.aten.clone.default]


@pytest.mark.skipif(TORCH < (2, 4), reason="needs selective checkpointing")
def test_a_first_tuning_inside_selective_checkpointing_leaves_the_gradient_right(cluster):
    def scenario(rank):
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

        def block(x):
            kernels.launch_tuned(tuner, x=x.detach())
            return x.double().sin().sum()

        tuner, x = kernels.tuned(kernels.configs(BLOCKS)), torch.ones(32, requires_grad=True)
        with compile_once.activate():
            contexts = lambda: create_selective_checkpoint_contexts(casts_and_clones())
            checkpoint(block, x, use_reentrant=False, context_fn=contexts).backward()
        return x.grad

    torch.testing.assert_close(cluster.run(scenario)[0], torch.ones(32).cos())


def test_the_written_arguments_are_found_through_loops_and_helpers():
    written = written_by(pointer_kernels.many_ways, pointer_kernels.many_ways.arg_names[:-1])
    assert written == {"plain", "returned", "in_helper", "atomic", "late", "unknown"}


@needs_triton_3
def test_a_winner_that_arrives_in_the_first_pass_of_a_warm_up_is_not_tuned_again(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            kernels.launch_tuned(kernels.tuned(kernels.configs(BLOCKS)), 64)
            tuner = kernels.tuned(kernels.configs(BLOCKS))
            job.warm_up(lambda: [kernels.launch_tuned(tuner, n) for n in (32, 64)], torch.nn.Linear(1, 1))
            return job.report().total.tuned

    assert cluster.run(scenario)[0] == 2


@pytest.mark.parametrize("warm_up", [False, pytest.param(True, marks=needs_triton_3)])
def test_a_pruning_function_runs_once_for_each_key_as_on_stock(cluster, warm_up):
    def scenario(rank, **settings):
        calls = []
        prune = lambda configs, arguments, **_: calls.append(arguments["n"]) or configs[1:]
        with compile_once.activate(**settings) as job:
            rank.init_group()
            tuner = kernels.tuned(kernels.configs(BLOCKS), prune_configs_by={"early_config_prune": prune})
            step = lambda: [kernels.launch_tuned(tuner, n) for n in (32, 64, 32)]
            if warm_up:
                assert job.warm_up(step, torch.nn.Linear(1, 1)) != job.settings.disable
            step()
            rank.meet("done")
        return calls

    stock = cluster.run(lambda rank: scenario(rank, disable=True))
    assert cluster.run(scenario, ranks=2).values == stock.values * 2 == [[32, 64]] * 2
