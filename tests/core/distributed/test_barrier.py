"""`job.barrier`, with ranks that come late, never, or fail."""

import time

import pytest
import torch.distributed as dist

import compile_once
from compile_once.core.distributed import barrier


def test_ranks_enter_at_once_and_leave_together_every_time(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            store, sizes = dist.distributed_c10d._get_default_store(), []
            for turn in range(12):
                if rank.index == 1:
                    rank.wait_for(f"{turn} entered")
                with job.barrier("a/b c"):
                    rank.signal(f"{turn} entered")
                    time.sleep(0.02 * (rank.index == turn % 3))
                    rank.signal(f"{turn} done by {rank.index}")
                assert len(list(rank.run.glob(f"signal-{turn} done by *"))) == 3
                sizes.append(store.num_keys())
            rank.meet("end")
        return sizes

    outcome = cluster.run(scenario, ranks=3)
    assert not outcome.warnings
    assert all(sizes[-1] <= sizes[3] + 6 for sizes in outcome)


def test_a_rank_that_does_not_enter_is_named_and_is_in_step_next_time(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            barrier.ABSENT_TIMEOUT_S = 0.5
            if rank.index < 2:
                with job.barrier("eval"):
                    rank.signal(rank.index)
                    rank.wait_for(1 - rank.index)
            rank.meet("between")
            barrier.ABSENT_TIMEOUT_S = 3600
            with job.barrier("eval"):
                pass

    warnings = cluster.run(scenario, ranks=3, timeout_s=100).warnings
    assert len(warnings) == 2 and all("barrier 'eval': rank 2 did not enter" in line for line in warnings)


def test_a_rank_that_stays_inside_is_named_at_the_deadline(cluster):
    def scenario(rank):
        with compile_once.activate(barrier_timeout_s=1) as job:
            rank.init_group()
            with job.barrier("train"):
                rank.meet("inside")
                if rank.index:
                    rank.wait_for("left")
            rank.signal("left")

    assert "rank 1 did not finish; rank 0 goes on" in cluster.run(scenario, ranks=2).log


def test_an_exception_inside_frees_the_others_at_once(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            try:
                with job.barrier("train"):
                    job.report()  # Entering does not wait for the store. This does, and requests keep their order.
                    rank.meet("inside")
                    [1][rank.index]
            except IndexError:
                rank.wait_for("left")
            rank.signal("left")

    assert "rank 1 failed with IndexError: list index out of range" in cluster.run(scenario, ranks=2, timeout_s=100).log


@pytest.mark.parametrize("name", ["", None, 3, "x" * 201])
def test_a_bad_name_is_refused(cluster, name):
    def scenario(rank):
        with compile_once.activate() as job, pytest.raises(compile_once.CompileOnceError) as caught:
            job.barrier(name).__enter__()
        return str(caught.value)

    assert "expected 1 to 200 characters" in cluster.run(scenario)[0]
