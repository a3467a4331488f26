"""`background_tuning`. The background's compiles are held in `ptxas` until a test lets them go. Timings are made up."""

import itertools
import os

import psutil
import pytest
import torch
import torch.distributed as dist

import compile_once
from rig import assembler, kernels
from rig.ranks import wait_until
from rig.stack import TRITON, needs_triton_3

BLOCKS = (32, 64, 128)
QUICKEST, WINNER = 32, 64
ENDED = "background tuning has ended"


def prepare(rank):
    assembler.install(rank, before=f"[ $(nice) = {os.nice(0)} ] || {{ {assembler.until('go')}; }}")
    rank.gpu.milliseconds = lambda launch: 1 + abs(launch.BLOCK - WINNER)


def tuner_of(**options):
    return kernels.tuned(kernels.configs(BLOCKS), **options)


def train_until_tuned(rank, tuner, **arguments):
    """Steps that end in a collective, as a job's do. Gives the configs that they launched."""
    rank.meet("provisional")
    rank.signal("go")
    launched = []

    def step():
        launched.append(kernels.launch_tuned(tuner, **arguments))
        dist.all_reduce(waiting := torch.tensor(int(type(tuner.cache) is not dict)))
        return not waiting

    wait_until(step)
    return launched


@needs_triton_3
@pytest.mark.parametrize("share_work", [True, False])
def test_ranks_start_on_the_quickest_candidate_and_all_move_to_one_winner(cluster, share_work):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(background_tuning=True, share_work=share_work) as job:
            rank.init_group()
            tuner = tuner_of()
            own_cache = tuner.cache
            with job.barrier("step"):
                first = kernels.launch_tuned(tuner), len(rank.gpu.timed), list(cluster.folder.rglob("winner.json"))
            launched = train_until_tuned(rank, tuner)
        assert tuner.cache is own_cache and launched == sorted(launched)
        return first, launched[-1], bool(rank.gpu.timed), [each.niceness for each in assembler.assemblies(rank)]

    outcome = cluster.run(scenario, ranks=3, nodes=2)
    firsts, winners, has_timed, niceness = zip(*outcome, strict=True)
    assert firsts == ((QUICKEST, 0, []),) * 3 and winners == (WINNER,) * 3 and sum(has_timed) == 1
    assert niceness[0] == [os.nice(0), 19, 19]
    assert outcome.log.count(f"{ENDED}, with 1 winner") == 1 and not outcome.warnings

    again = cluster.run(scenario, ranks=3, nodes=2)
    assert [(first[:2], niceness) for first, _, _, niceness in again] == [((WINNER, 0), [])] * 3


@pytest.mark.any_stack
def test_a_new_key_in_mid_run_starts_provisionally_and_no_rank_waits_for_a_compile_of_low_priority(cluster):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(background_tuning=True, wait_timeout_s=3600):
            rank.init_group()
            tuner = tuner_of()
            kernels.launch_tuned(tuner)
            wait_until(lambda: any(each.niceness == 19 for each in assembler.assemblies(rank)))
            for block in BLOCKS:  # At least one of these is held in the background now.
                kernels.scale[(1,)](torch.ones(32), 32, TAG=0, BLOCK=block)
            train_until_tuned(rank, tuner)
            first = kernels.launch_tuned(tuner, n=33)
            wait_until(lambda: kernels.launch_tuned(tuner, n=33) == WINNER)
            rank.meet("done")
        return first, kernels.launch_tuned(tuner)

    assert cluster.run(scenario, ranks=2, nodes=2).values == [(QUICKEST, WINNER)] * 2


@needs_triton_3
def test_a_job_that_ends_early_stops_its_workers_keeps_its_kernels_and_leaves_no_choice_behind(cluster):
    def scenario(rank):
        prepare(rank)
        tuner = tuner_of()
        with compile_once.activate(background_tuning=True):
            kernels.launch_tuned(tuner)
            wait_until(lambda: len(assembler.assemblies(rank)) > 1)
        return type(tuner.cache), tuner.cache, psutil.Process().children(recursive=True)

    outcome = cluster.run(scenario)
    assert outcome[0] == (dict, {}, []) and not outcome.warnings and ENDED not in outcome.log
    assert [path.name for entry in cluster.entries() for path in entry.glob("*.cubin")] == ["scale.cubin"]
    assert not list(cluster.folder.rglob("winner.json"))


@needs_triton_3
def test_the_launch_that_times_has_the_effect_of_one_launch_and_resets_nothing(cluster):
    def scenario(rank):
        prepare(rank)
        rank.gpu.effect = lambda x, *_: x.add_(1)
        with compile_once.activate(background_tuning=True):
            rank.init_group()
            tuner, x = tuner_of(reset_to_zero=["x"]), torch.full((32,), 100.0)
            first = kernels.launch_tuned(tuner, x=x)
            launched = train_until_tuned(rank, tuner, x=x)
        return first, launched[-1], x[0].item() - len(launched)

    assert cluster.run(scenario, ranks=2).values == [(QUICKEST, WINNER, 1)] * 2


@pytest.mark.any_stack
@pytest.mark.parametrize("where", ["timer", "config's hook"])
def test_a_tuner_that_may_communicate_is_tuned_at_once(cluster, where):
    def scenario(rank):
        prepare(rank)

        def timer(launch, quantiles):
            dist.barrier()
            return rank.gpu.time(launch, quantiles)

        hooked = kernels.configs(BLOCKS, pre_hook=lambda _: dist.barrier())
        with compile_once.activate(background_tuning=True):
            rank.init_group()
            winner = kernels.launch_tuned(tuner_of(do_bench=timer) if where == "timer" else kernels.tuned(hooked))
            rank.meet("done")
        return winner

    assert cluster.run(scenario, ranks=2).values == [WINNER] * 2


@pytest.mark.any_stack
def test_a_rank_that_leaves_or_dies_with_a_candidate_does_not_keep_the_other_provisional(cluster):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(background_tuning=True, leader_grace_s=0, barrier_timeout_s=2):
            rank.init_group()
            tuner = tuner_of()
            if rank.index:
                kernels.launch_tuned(tuner)
                wait_until(lambda: any(each.niceness == 19 for each in assembler.assemblies(rank)))
                rank.signal("taken")
                os._exit(0)
            rank.wait_for("taken")
            first = kernels.launch_tuned(tuner)
            rank.signal("go")
            wait_until(lambda: kernels.launch_tuned(tuner) == WINNER)
        return first

    assert cluster.run(scenario, ranks=2, nodes=2)[0] == QUICKEST


@pytest.mark.any_stack
def test_nothing_is_timed_during_a_capture_and_a_config_that_the_program_sets_stays(cluster):
    """The capture is a stand-in."""

    def scenario(rank):
        from compile_once.core.compilers import device

        prepare(rank)
        rank.signal("go")
        with compile_once.activate(background_tuning=True):
            tuner = tuner_of()
            kernels.launch_tuned(tuner)
            ((key, pending),) = tuner.cache.pending.items()
            wait_until(lambda: pending.is_ready)
            device.is_capturing = lambda: True
            captured = kernels.launch_tuned(tuner)
            device.is_capturing = lambda: False
            tuner.cache[key] = tuner.configs[-1]
            return captured, kernels.launch_tuned(tuner), rank.gpu.timed

    outcome = cluster.run(scenario)
    assert outcome[0] == (QUICKEST, BLOCKS[-1], [])
    assert "a CUDA graph is being captured with a provisional autotune config" in outcome.log


@pytest.mark.any_stack
def test_a_warm_up_does_not_wait_for_the_candidates(cluster):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(background_tuning=True) as job:
            rank.init_group()
            tuner = tuner_of()
            assert job.warm_up(lambda: kernels.launch_tuned(tuner), torch.nn.Linear(1, 1))
            return kernels.launch_tuned(tuner), train_until_tuned(rank, tuner)[-1]

    assert cluster.run(scenario, ranks=2, nodes=2).values == [(QUICKEST, WINNER)] * 2


@pytest.mark.any_stack
def test_only_a_key_that_is_new_counts_as_late(cluster):
    def scenario(rank):
        prepare(rank)
        rank.signal("go")
        with compile_once.activate(background_tuning=True) as job:
            tuner, steps = tuner_of(), itertools.count()

            def step(n):
                with job.step("train", next(steps)):
                    return kernels.launch_tuned(tuner, n) == WINNER

            wait_until(lambda: step(32))
            late = job.report().total.late
            wait_until(lambda: step(64))
        return late, [each.cause for each in job.report().total.late]

    assert cluster.run(scenario)[0] == ((), ["n changed from 32 to 64"])


@pytest.mark.skipif(TRITON >= (3, 0), reason="is about Triton 2.3")
def test_a_triton_that_cannot_queue_candidates_tunes_at_once(cluster):
    def scenario(rank):
        timings = iter([2.0, 1.0, 3.0])  # On this Triton the stand-in is not told which candidate it times.
        rank.gpu.milliseconds = lambda _: next(timings)
        with compile_once.activate(background_tuning=True):
            return kernels.launch_tuned(tuner_of())

    outcome = cluster.run(scenario)
    assert outcome[0] == WINNER and "background_tuning needs Triton 3" in outcome.log
