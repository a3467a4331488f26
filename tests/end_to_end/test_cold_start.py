"""Training on three ranks, with a cold start that outlasts the collective timeout.

The tests on NCCL need one GPU, which the ranks share by posing as three hosts. Run them with `make test-gpu`.
"""

import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import compile_once
from rig import kernels
from rig.nccl import init_group, run_on_three_hosts

TIMEOUT_S = 8
SLOW_KERNELS = TIMEOUT_S + 4  # Each takes rank 0 over a second.
TIMED_OUT = {"nccl": "Watchdog caught collective operation timeout", "gloo": r"Timed out waiting \d+ms"}


def compile_slowly_on_rank_0(rank, device):
    """Kernels that only this rank needs, so that its peers get to their collective and wait there."""
    if rank.index == 0:
        for tag in range(SLOW_KERNELS):
            kernels.scale[(1,)](torch.ones(32, device=device), 32, TAG=tag, BLOCK=32)


def slow_down_compiles_on_rank_0(rank):
    if rank.index == 0:
        rank.before_each_compile(lambda: time.sleep(1))


def wrap(model, strategy, device):
    if strategy == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if strategy == "fsdp":
        return torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=device)
    torch.distributed.fsdp.fully_shard(model.head)
    return torch.distributed.fsdp.fully_shard(model)


def train(backend, strategy, *, library, winner=None):
    """Gives the rank's weights and its winner. With a `winner` there is no tuning, no delay and no short timeout."""

    def scenario(rank):
        import torch.distributed.fsdp

        with compile_once.activate(disable=not library, wait_timeout_s=60) as job:
            import toy_model

            tuner = toy_model.kernels.matmul
            if winner is None:
                slow_down_compiles_on_rank_0(rank)
            else:
                tuner.configs = [config for config in tuner.configs if str(config) == winner]
            device = init_group(rank, backend, TIMEOUT_S if winner is None else 300)
            torch.manual_seed(0)
            model = wrap(toy_model.ToyModel().to(device), strategy, device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            # Batches as long as the model is wide, so that all three products have one autotune key.
            x, y = (each.to(device).split(toy_model.WIDTH) for each in toy_model.dataset(seed=rank.index).tensors)
            for step in range(4):
                with job.step("train", step):
                    optimizer.zero_grad()
                    loss = cross_entropy(model(x[step]), y[step])
                    if step == 0 and winner is None:
                        compile_slowly_on_rank_0(rank, device)
                    loss.backward()
                    optimizer.step()
            weights = [getattr(each, "_local_tensor", each).detach().flatten().cpu() for each in model.parameters()]
            rank.meet("done")
        return torch.cat(weights).tolist(), str(tuner.best_config)

    return scenario


@pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        *(pytest.param("nccl", strategy, marks=pytest.mark.gpu) for strategy in ("ddp", "fsdp", "fsdp2")),
        pytest.param("gloo", "ddp", marks=pytest.mark.any_stack),
    ],
)
def test_stock_times_out_where_the_library_trains_to_stocks_weights(cluster, capsys, backend, strategy):
    with pytest.raises(AssertionError, match="exit codes"):
        run_on_three_hosts(cluster, train(backend, strategy, library=False), backend)
    assert re.search(TIMED_OUT[backend], capsys.readouterr().out)

    ours = run_on_three_hosts(cluster, train(backend, strategy, library=True), backend)
    ours.assert_compiled_once(SLOW_KERNELS + 5)  # The model has four candidates and one plain kernel.
    assert not ours.warnings

    stock = run_on_three_hosts(cluster, train(backend, strategy, library=False, winner=ours[0][1]), backend)
    assert ours.values == stock.values


@pytest.mark.gpu
@pytest.mark.parametrize("library", [False, True])
def test_nccl_connects_with_a_rank_that_compiles_before_the_first_collective(cluster, library):
    def scenario(rank):
        with compile_once.activate(disable=not library) as job:
            slow_down_compiles_on_rank_0(rank)
            device = init_group(rank, "nccl", TIMEOUT_S)
            with job.barrier("train"):
                compile_slowly_on_rank_0(rank, device)
                if rank.index == 0 and not library:
                    return rank.meet("gave up")
                try:
                    dist.all_reduce(total := torch.ones(1, device=device))
                except dist.DistError as error:
                    rank.meet("gave up")
                    return str(error)
            return total.item()

    outcome = run_on_three_hosts(cluster, scenario)
    assert outcome.values == [3, 3, 3] if library else all("timeout" in error for error in outcome.values[1:])


@pytest.mark.gpu
def test_a_rank_that_queues_its_second_step_on_nccl_waits_for_a_peer_that_compiles_in_the_first(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            slow_down_compiles_on_rank_0(rank)
            device = init_group(rank, "nccl", TIMEOUT_S)
            dist.all_reduce(total := torch.ones(1, device=device))  # Connecting would block the host.
            for step in range(2):
                with job.step("train", step):
                    if step == 0:
                        compile_slowly_on_rank_0(rank, device)
                    dist.all_reduce(total)
            total = total.item()
            rank.meet("done")
        return total

    assert run_on_three_hosts(cluster, scenario).values == [27] * 3


@pytest.mark.gpu
def test_the_ranks_that_remain_after_nccl_shrinks_go_on_sharing(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            device = init_group(rank, "nccl", 60, device_id=torch.device("cuda", 0))
            dist.barrier()
            if rank.index == 2:
                return rank.meet("done")
            dist.shrink_group([2])
            with job.barrier("train"):
                kernels.scale[(1,)](x := torch.ones(32, device=device), 32, TAG=0, BLOCK=32)
                dist.all_reduce(x)
            total = x[0].item()
            rank.meet("done")
        return total

    outcome = run_on_three_hosts(cluster, scenario)
    outcome.assert_compiled_once(1)
    assert outcome.values == [4, 4, None] and not outcome.warnings
