"""`job.choose`: all ranks take the same implementation, or say why not."""

import os
import random

import pytest
import torch
import triton

import compile_once
from rig import kernels

any_stack = pytest.mark.any_stack


def fast(x):
    return kernels.SquareInBackward.apply(x, 32)


def safe(x):
    return x * 1


def probe(implementation):
    return implementation(torch.randn(4, requires_grad=True))


def failing_on(rank, *ranks, message="no"):
    def fragile(x):
        if rank.index in ranks:
            raise RuntimeError(message)
        return x * 2

    return fragile


def test_a_backward_kernel_that_one_rank_cannot_launch_makes_all_fall_back(cluster):
    def scenario(rank):
        if rank.index == 1:
            rank.gpu.shared_memory = 1 << 10
        with compile_once.activate() as job:
            rank.init_group()
            chosen = job.choose(fast, safe, probe=probe)
            with torch.no_grad():
                return chosen.__name__, job.choose(fast, safe, probe=probe).__name__

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.values == [("safe", "fast")] * 2
    outcome.assert_compiled_once(2)
    first, second = ("\n".join(lines) for lines in outcome.logs)
    assert "fast failed on rank 1 with OutOfResources" in first and "falling back to safe" in first
    assert "of shared memory, and this GPU has 1 KiB" in first and "Cure:" in second


@pytest.mark.parametrize("calls_backward", [False, True])
def test_probes_leave_no_trace(cluster, calls_backward):
    def scenario(rank):
        weight, fresh = torch.nn.Parameter(torch.ones(4)), torch.nn.Parameter(torch.ones(4))
        weight.grad = gradient = torch.full((4,), 7.0)
        norm, counts, passes = torch.nn.BatchNorm1d(4), [], []

        def drawing(implementation):
            counts.append(random.random())
            (x := torch.randn(3, 4) * weight * fresh).register_hook(lambda _: passes.append(implementation))
            loss = implementation(x).square().sum()
            if calls_backward:
                loss.backward()
            return {"loss": loss}

        before = random.getstate(), torch.get_rng_state()
        with compile_once.activate() as job:
            assert job.choose(failing_on(rank, 0), norm, probe=drawing, preserve=[counts]) is norm
        assert passes == [norm] and not counts
        assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
        assert weight.grad is gradient and gradient.tolist() == [7] * 4 and fresh.grad is norm.weight.grad is None
        assert norm.num_batches_tracked == 0 and not norm.running_mean.any()

    assert "fragile failed on rank 0 with RuntimeError: no" in cluster.run(scenario).log


@any_stack
def test_repeated_calls_and_calls_by_some_ranks_are_decided_apart(cluster):
    def scenario(rank):
        with compile_once.activate(wait_timeout_s=3600) as job:
            rank.init_group()
            chosen = [job.choose(failing_on(rank, *bad), safe, probe=probe) for bad in ([2], [], [0, 1], [])]
            stage = [0] if rank.index == 0 else [1, 2]
            chosen.append(job.choose(failing_on(rank, 2), safe, probe=probe, ranks=stage))
            rank.meet("done")
        return [each.__name__ for each in chosen]

    outcome = cluster.run(scenario, ranks=3, timeout_s=100)
    assert outcome.values == [["safe", "fragile"] * 2 + [last] for last in ("fragile", "safe", "safe")]
    assert "fragile failed on ranks 0, 1 with" in outcome.log


@any_stack
def test_if_nothing_works_everywhere_every_rank_raises_and_says_why(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            with pytest.raises(RuntimeError) as caught:
                job.choose(failing_on(rank, 0, message="one"), failing_on(rank, 1, message="two"), probe=probe)
            rank.meet("done")
        return type(caught.value), "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])

    outcome = cluster.run(scenario, ranks=2)
    assert [kind for kind, _ in outcome] == [compile_once.CompileOnceError, RuntimeError]
    assert all(
        "rank 0 with RuntimeError: one" in text and "rank 1 with RuntimeError: two" in text for _, text in outcome
    )


@any_stack
def test_a_lost_cuda_context_is_raised_and_peers_name_the_rank(cluster):
    def scenario(rank):
        tried = []
        if rank.index == 1:
            rank.gpu.real_launchers = True
            rank.gpu.fault()
        with compile_once.activate(wait_timeout_s=3600) as job:
            rank.init_group()
            with pytest.raises(RuntimeError) as caught:
                job.choose(fast, tried.append, probe=probe)
            rank.meet("done")
        assert not tried
        return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])

    peers, own = cluster.run(scenario, ranks=2, timeout_s=100)
    assert own.startswith("Triton Error [CUDA]: an illegal memory") and "CUDA context of rank 1 unusable" in own
    assert "rank 1 failed for good" in peers and "The CUDA context is lost" in peers


@any_stack
@pytest.mark.parametrize("fails_on", [0, 1])
def test_a_late_rank_is_held_to_what_the_others_decided(cluster, fails_on):
    def scenario(rank):
        with compile_once.activate(wait_timeout_s=0.3) as job:
            rank.init_group()
            if rank.index == 1:
                rank.wait_for("decided")
            try:
                return job.choose(failing_on(rank, fails_on), safe, probe=probe).__name__
            except RuntimeError as error:
                return error.__notes__[0]
            finally:
                rank.signal("decided")
                rank.meet("done")

    outcome = cluster.run(scenario, ranks=2)
    assert "rank 1 did not try fragile in time" in outcome.warnings[0]
    if fails_on == 0:
        assert outcome.values == ["safe", "safe"]
    else:
        assert outcome[0] == "fragile" and "The other ranks chose fragile before rank 1 had tried it" in outcome[1]


@any_stack
@pytest.mark.parametrize("dying", [0, 1])
def test_a_rank_that_dies_in_its_probe_holds_no_one_up(cluster, dying):
    """Rank 0 hosts the store, which dies with it."""

    def scenario(rank):
        def deadly(implementation):
            rank.meet("probing")
            return os._exit(0) if rank.index == dying else probe(implementation)

        with compile_once.activate(barrier_timeout_s=3600 if dying == 0 else 0.5, wait_timeout_s=1) as job:
            rank.init_group()
            return job.choose(failing_on(rank, 0, 1), safe, probe=deadly).__name__

    outcome = cluster.run(scenario, ranks=2, may_die=[dying], timeout_s=100)
    assert outcome[1 - dying] == "safe"
    assert ("rank 1 did not try" if dying else "rank 1 uses safe, with no store to tell") in outcome.log


@any_stack
def test_a_disabled_job_still_gives_what_works_and_bad_arguments_are_named(cluster):
    def scenario(rank):
        rank.gpu.shared_memory = 1 << 10
        job = compile_once.activate(disable=True)
        assert job.choose(fast, safe, probe=probe) is safe
        with pytest.raises(triton.OutOfResources):
            job.choose(fast, probe=probe)
        job = compile_once.activate()
        for arguments, keywords, message in [
            ((), {}, "0 implementations"),
            ((safe,), {"probe": None}, "probe=None"),
            ((safe,), {"ranks": [1]}, r"ranks=\[1\] cannot be used"),
            ((safe,), {"ranks": 0}, "ranks=0 cannot be used"),
            ((safe,), {"preserve": torch.nn.ReLU()}, "expected a list"),
            ((torch.nn.LazyLinear(4),), {}, "weight is lazy"),
        ]:
            with pytest.raises(compile_once.CompileOnceError, match=message):
                job.choose(*arguments, **{"probe": probe} | keywords)

    assert "falling back to safe" in cluster.run(scenario).log


@any_stack
@pytest.mark.parametrize("why", ["MemoryError", "weight is lazy"])
def test_no_rank_probes_if_one_cannot_save_its_state(cluster, why):
    class Large(torch.nn.Module):
        def get_extra_state(self):
            raise MemoryError

    def scenario(rank):
        kept = [Large() if why == "MemoryError" else torch.nn.LazyLinear(1)] * rank.index
        with compile_once.activate() as job:
            rank.init_group()
            with pytest.raises((MemoryError, compile_once.CompileOnceError)) as caught:
                job.choose(torch.distributed.all_reduce, probe=lambda reduce: reduce(torch.ones(1)), preserve=kept)
            torch.distributed.all_reduce(total := torch.tensor([10.0]))
        return repr(caught.value), total.item()

    (told, first), (own, second) = cluster.run(scenario, ranks=2, timeout_s=60)
    assert first == second == 20
    assert why in own and why in told and "before the first probe, rank 1 failed" in told


@any_stack
def test_a_disabled_job_takes_rank_0_from_the_process_group_and_not_from_a_variable(cluster):
    def scenario(rank):
        rank.init_group()
        return compile_once.activate(disable=True).choose(safe, probe=probe, ranks=[0]).__name__

    assert cluster.run(scenario, env={"SLURM_PROCID": "3"})[0] == "safe"
