"""The ranks of an elastic job are one job after every restart. They use one store throughout, as under torchrun."""

import os
import signal

import pytest
import torch.distributed as dist

import compile_once
from rig import kernels


@pytest.mark.any_stack
@pytest.mark.parametrize("why", ["the job has grown", "it never joined the last attempt"])
def test_a_rank_that_finds_no_trace_of_itself_and_starts_first_is_in_the_others_job(cluster, why):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = str(store.port)

    def as_under_torchrun(rank, world_size):
        rank.export_variables()
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=port, WORLD_SIZE=str(world_size))

    def first_attempt(rank):
        as_under_torchrun(rank, 2 if why == "the job has grown" else 3)
        compile_once.activate(strict=False)
        rank.meet("joined")

    def second_attempt(rank):
        as_under_torchrun(rank, 3)
        rank.gpu.milliseconds = lambda launch: 1.0 + ((32 if rank.index < 2 else 64) == launch.BLOCK)
        if rank.index < 2:
            rank.wait_for("the last has joined")
        with compile_once.activate(strict=False) as job:
            rank.signal("the last has joined")
            dist.init_process_group("gloo")
            with job.barrier("train"):
                winner = kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            dist.barrier()
        return winner, bool(rank.gpu.timed)

    cluster.run(first_attempt, ranks=2, nodes=2)
    outcome = cluster.run(second_attempt, ranks=3, nodes=3)
    winners, timed = zip(*outcome, strict=True)
    assert len(set(winners)) == sum(timed) == 1 and not outcome.warnings


@pytest.mark.any_stack
@pytest.mark.parametrize("nodes", [1, 2])
def test_with_no_process_group_such_a_rank_does_not_wait_for_one_that_died_in_a_barrier(cluster, nodes):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = str(store.port)

    def as_under_torchrun(rank, restarts):
        rank.export_variables()
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=port, WORLD_SIZE="2")
        os.environ.update(GROUP_RANK=str(rank.index % nodes), TORCHELASTIC_RESTART_COUNT=str(restarts))

    def first_attempt(rank):
        if rank.index == 1:
            return rank.wait_for("inside")
        as_under_torchrun(rank, 0)
        with compile_once.activate(strict=False).barrier("train"):
            kernels.launch(0)
            rank.signal("inside")
            os.kill(os.getpid(), signal.SIGKILL)

    def second_attempt(rank):
        as_under_torchrun(rank, 1)
        if rank.index == 0:
            rank.wait_for("entered")
        with compile_once.activate(strict=False) as job, job.barrier("train"):
            kernels.launch(0)
            rank.signal("entered")

    cluster.run(first_attempt, ranks=2, nodes=nodes, may_die=[0])
    outcome = cluster.run(second_attempt, ranks=2, nodes=nodes, timeout_s=40)
    assert nodes == 2 or not outcome.warnings  # A node that left no trace learns of the restart too late for this one.
