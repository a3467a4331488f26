"""Shared autotuning. Timings are made up, and differ by rank."""

import os
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
import triton
from triton.runtime.autotuner import Autotuner

import compile_once
from rig import kernels
from rig.ranks import wait_until
from rig.stack import TRITON, needs_triton_3

SIZES = (32, 64, 96)


def tuning(make=kernels.tuned, prepare=lambda rank: None, sizes=SIZES, **settings):
    def scenario(rank):
        prepare(rank)
        with compile_once.activate(**settings) as job:
            rank.init_group()
            tuner = make()
            with job.barrier("step"):
                winners = [kernels.launch_tuned(tuner, n) for n in sizes]
        return winners, len(rank.gpu.timed)

    return scenario


def winners_of(outcome):
    return {tuple(winners) for winners, _ in outcome}


def timings_of(outcome):
    return [timed for _, timed in outcome]


@pytest.mark.any_stack
def test_stock_ranks_pick_different_winners(cluster):
    assert len(winners_of(cluster.run(tuning(disable=True), ranks=2))) == 2


@pytest.mark.parametrize("on_own_device", [False, True])
def test_one_winner_on_all_ranks_and_the_same_after_a_restart(cluster, on_own_device):
    def scenario(rank):
        rank.gpu.device = rank.index + 1 if on_own_device else 0
        result = tuning(leader_grace_s=60)(rank)
        assert rank.gpu.devices_seen == {rank.gpu.device}
        return result

    first = cluster.run(scenario, ranks=4, nodes=2)
    first.assert_compiled_once(len(kernels.BLOCKS))
    assert len(winners_of(first)) == 1
    assert timings_of(first)[0] and timings_of(first)[1:] == [0, 0, 0]

    again = cluster.run(scenario, ranks=4, nodes=2)
    assert winners_of(again) == winners_of(first)
    assert not again.compiles and not any(timings_of(again))


@pytest.mark.any_stack
def test_nodes_that_bring_different_cached_winners_agree_and_keep_the_agreed_one(cluster):
    def alone(rank):
        with compile_once.activate():
            tuner = kernels.tuned()
            return [kernels.launch_tuned(tuner, n) for n in SIZES]

    assert not cluster.run(alone, ranks=2, nodes=2).agree()
    together = cluster.run(tuning(), ranks=2, nodes=2)
    assert len(winners_of(together)) == 1 and not any(timings_of(together))
    assert cluster.run(alone, ranks=2, nodes=2).values == [together[0][0]] * 2


def test_a_cold_rank_0_takes_a_warm_nodes_winner(cluster):
    first = cluster.run(tuning(), ranks=2, nodes=2)
    shutil.rmtree(cluster.folder / "node0")
    again = cluster.run(tuning(), ranks=2, nodes=2)
    assert winners_of(again) == winners_of(first)
    assert not again.compiles and not any(timings_of(again))


@pytest.mark.any_stack
def test_each_gpu_model_has_its_own_winner(cluster):
    def prepare(rank):
        rank.gpu.multiprocessors = (132, 114)[rank.index % 2]

    outcome = cluster.run(tuning(prepare=prepare, leader_grace_s=0.2, sizes=[32]), ranks=4, nodes=2)
    assert outcome[0][0] == outcome[2][0] and outcome[1][0] == outcome[3][0]
    timed = [bool(count) for count in timings_of(outcome)]
    assert timed[0] != timed[2] and timed[1] != timed[3]


@needs_triton_3
def test_candidates_compile_side_by_side_on_all_ranks_and_a_node_gets_only_the_winner(cluster):
    def prepare(rank):  # No compile ends until every rank is in one.
        rank.before_each_compile(lambda: rank.meet("compiling"))

    outcome = cluster.run(tuning(prepare=prepare, sizes=[32], leader_grace_s=60), ranks=3, nodes=3)
    outcome.assert_compiled_once(len(kernels.BLOCKS))
    assert set(outcome.compilers) == {0, 1, 2}
    assert len(list((cluster.folder / "node2").rglob("*.cubin"))) <= outcome.compilers[2] + 1


@needs_triton_3
@pytest.mark.parametrize("slots", [1, 3])
def test_without_share_work_rank_0_compiles_as_many_at_once_as_it_may(cluster, slots):
    def scenario(rank):
        from compile_once.core.utils import resources

        resources.compile_slots = lambda: slots
        running, at_once = set(), [0]

        def linger():
            running.add(threading.get_ident())
            at_once.append(len(running))
            wait_until(lambda: max(at_once) >= slots)
            time.sleep(0.2)  # For one compile too many to show.
            running.remove(threading.get_ident())

        rank.before_each_compile(linger)
        tuning(sizes=[32], share_work=False, leader_grace_s=60)(rank)
        return max(at_once)

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.compilers == {0: len(kernels.BLOCKS)}
    assert outcome.values == [slots, 0]


class WithOwnRun(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class WithOwnPruning(Autotuner):
    def prune_configs(self, kwargs):
        return [triton.Config(dict(config.kwargs)) for config in self.configs[1:]]


class WithOwnSearch(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.best_config = min(kernels.configs((8, 16, 2048)), key=lambda c: self._bench(*args, config=c, **kwargs))


@pytest.mark.parametrize("kind", [WithOwnRun, WithOwnPruning, WithOwnSearch])
def test_subclasses_that_leave_the_timing_alone_agree(cluster, kind):
    def make():
        return kind(kernels.scale, kernels.scale.arg_names, kernels.configs(), ["n"], None, None)

    outcome = cluster.run(tuning(make), ranks=2, nodes=2)
    assert len(winners_of(outcome)) == 1
    assert len({each.key for each in outcome.compiles}) == len(outcome.compiles)


@pytest.mark.parametrize("case", ["config hook", "empty key", "heuristics", "cache_results"])
def test_winners_are_cached(cluster, case):
    if case == "cache_results" and TRITON < (3, 4):
        pytest.skip("this Triton has no cache of its own")

    def make():
        if case == "heuristics":
            return triton.autotune(kernels.configs(), ["n"])(triton.heuristics({"TAG": lambda _: 5})(kernels.scale))
        if case == "config hook":
            return kernels.tuned(kernels.configs(pre_hook=lambda arguments: arguments["x"].zero_()))
        return kernels.tuned(key=[]) if case == "empty key" else kernels.tuned(cache_results=True)

    first, again = (cluster.run(tuning(make), ranks=2, nodes=2) for _ in range(2))
    assert len(winners_of(first) | winners_of(again)) == 1
    assert any(timings_of(first)) and not any(timings_of(again))


@needs_triton_3
@pytest.mark.parametrize("library", [False, True])
def test_an_update_in_place_has_the_effect_of_one_launch_on_every_rank(cluster, library):
    def scenario(rank):
        rank.gpu.effect = lambda x, *_: x.add_(1)
        with compile_once.activate(disable=not library):
            rank.init_group()
            whole = torch.zeros(4, 64)
            kernels.launch_tuned(kernels.tuned(), x=whole[1:3, ::2])
            rank.meet("done")
        return whole.sum().item()

    assert cluster.run(scenario, ranks=2).values == [64 if library else 64 * 7] * 2


@pytest.mark.any_stack
def test_a_candidate_that_fails_after_writing_leaves_no_trace(cluster):
    def scenario(rank):
        def effect(x, *_):
            x.add_(1)
            if rank.gpu.launches[-1].BLOCK == 32:
                raise RuntimeError("Triton Error [CUDA]: invalid argument")

        rank.gpu.effect = effect
        with compile_once.activate():
            return kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))), x=(x := torch.zeros(32))), x.tolist()

    assert cluster.run(scenario)[0] == (64, [1] * 32)


@needs_triton_3
def test_every_rank_runs_the_reset_hook_once(cluster):
    def scenario(rank):
        rank.gpu.effect = lambda x, *_: x.add_(1)
        with compile_once.activate():
            rank.init_group()
            tuner, x = kernels.tuned(reset_to_zero=["x"]), torch.full((32,), 100.0)
            for _ in range(2):
                kernels.launch_tuned(tuner, x=x)
            rank.meet("done")
        return x[0].item()

    assert cluster.run(scenario, ranks=2).values == [2, 2]


@needs_triton_3
@pytest.mark.parametrize("how", ["quick", "setting off", "own do_bench"])
def test_all_candidates_are_timed_briefly_and_the_best_in_full(cluster, how):
    def scenario(rank):
        brief = {32: 9.0, 64: 1.0, 128: 1.1, 256: 1.2, 512: 5.0, 1024: 7.0}
        full = brief | {64: 1.6, 128: 1.5, 256: 1.7}
        rank.gpu.milliseconds = lambda launch: (brief if rank.gpu.timed[-1][1].get("rep") else full)[launch.BLOCK]
        own = {"do_bench": lambda launch, quantiles: rank.gpu.time(launch, quantiles)} if how == "own do_bench" else {}
        with compile_once.activate(quick_tuning=how != "setting off"):
            winner = kernels.launch_tuned(kernels.tuned(**own))
        return winner, [launch.BLOCK for launch, options in rank.gpu.timed if not options]

    assert cluster.run(scenario)[0] == (128, [64, 128, 256] if how == "quick" else list(kernels.BLOCKS))


@needs_triton_3
def test_a_candidate_that_does_not_fit_is_dropped_and_a_winner_that_does_not_is_replaced(cluster):
    def scenario(rank):
        rank.gpu.shared_memory = (9 << 10, 3 << 10)[rank.index]
        rank.gpu.milliseconds = lambda launch: 100 / launch.BLOCK
        with compile_once.activate(leader_grace_s=0):
            rank.init_group()
            tuner = triton.autotune(kernels.configs((16, 32, 64)), [])(kernels.square)
            if rank.index:
                rank.wait_for("tuned")
            tuner[(1,)](torch.ones(64, 64), TAG=0)
            rank.signal("tuned")
            rank.meet("done")
        return tuner.best_config.kwargs["BLOCK"]

    outcome = cluster.run(scenario, ranks=2)
    assert outcome.values == [32, 16]
    assert "does not fit this rank's arguments" in outcome.log


@pytest.mark.parametrize("library", [False, True])
def test_a_candidate_that_fails_to_compile_or_launch_is_dropped(cluster, library):
    def scenario(rank):
        rank.gpu.refuse_shared_memory_above(2 << 10)
        with compile_once.activate(disable=not library, leader_grace_s=60):
            rank.init_group()
            tuner = triton.autotune(kernels.configs((64, 17, 16)), [])(kernels.square)
            try:
                tuner[(1,)](torch.ones(64, 64, dtype=torch.float16), TAG=0)
            except RuntimeError as error:
                return str(error)
            finally:
                rank.meet("done")
        return tuner.best_config.kwargs["BLOCK"]

    outcome = cluster.run(scenario, ranks=1 + library)
    assert outcome.values == ([16, 16] if library else ["Triton Error [CUDA]: invalid argument"])
    assert len(outcome.warnings) == library
    assert not library or "2 of the 3 autotune candidates of square failed" in outcome.log


def test_if_no_candidate_works_every_rank_raises_the_tuners_error_with_the_reason_for_each(cluster):
    error = triton.compiler.CompilationError if TRITON >= (3, 0) else RuntimeError

    def scenario(rank):
        rank.gpu.shared_memory = 1 << 10
        with compile_once.activate(wait_timeout_s=3600):
            rank.init_group()
            with pytest.raises(error) as caught:
                triton.autotune(kernels.configs((32, 33)), [])(kernels.square)[(1,)](torch.ones(64, 64), TAG=0)
            rank.meet("failed")
        return type(caught.value).__name__, caught.value.__notes__[-1]

    for name, note in cluster.run(scenario, ranks=3, nodes=2, timeout_s=120):
        title, first, too_large, second, misshapen = note.splitlines()
        assert name == error.__name__ and "None of the 2 autotune candidates of square works" in title
        assert "BLOCK=32" in first and "OutOfResources" in too_large and "this GPU has 1 KiB" in too_large
        assert "BLOCK=33" in second and "failed to compile" in misshapen
    assert not list(cluster.folder.rglob("winner.json"))


@pytest.mark.any_stack
def test_a_fault_on_the_gpu_or_an_error_in_a_hook_drops_no_candidate(cluster):
    def scenario(rank):
        tried = []

        def fault(*_):
            tried.append(rank.gpu.launches[-1].BLOCK)
            raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")

        with compile_once.activate():
            hooked = [triton.Config({"BLOCK": 32}, pre_hook=lambda _: 1 / 0), *kernels.configs([64])]
            with pytest.raises(ZeroDivisionError):
                kernels.launch_tuned(kernels.tuned(hooked))
            rank.gpu.effect = fault
            with pytest.raises(RuntimeError, match="CUDA context is lost"):
                kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
        return tried

    assert len(cluster.run(scenario)[0]) == 1


@needs_triton_3
def test_a_pending_receive_does_not_deadlock_the_timing(cluster):
    """Rank 0's device is busy until rank 1, which needs the winner first, has sent to it."""

    def scenario(rank):
        with compile_once.activate(leader_grace_s=0.2, wait_timeout_s=3600):
            rank.init_group()
            if rank.index == 0:
                rank.gpu.synchronize = lambda: rank.wait_for("sent")
                rank.gpu.effect = lambda *_: rank.gpu.synchronize()
            winner = kernels.launch_tuned(kernels.tuned())
            rank.signal("sent")
            dist.barrier()
        return winner, len(rank.gpu.timed)

    (first, timed_by_0), (second, timed_by_1) = cluster.run(scenario, ranks=2, timeout_s=100)
    assert first == second and timed_by_1 and not timed_by_0


@pytest.mark.any_stack
@needs_triton_3
def test_a_rank_that_tuned_alone_after_a_timeout_adopts_the_first_winner(cluster):
    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: launch.BLOCK if rank.index else 1e4 / launch.BLOCK
        if rank.index == 0:
            rank.gpu.effect = lambda *_: rank.wait_for("rank 1 is done")
        with compile_once.activate(wait_timeout_s=3, leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                winner = kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
                rank.signal("rank 1 is done")
        return winner

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.values == [32, 32]
    assert "rank 0 has made no progress on the tuning of scale" in outcome.log


def test_launching_a_known_kernel_runs_none_of_our_code(cluster):
    def scenario(rank):
        import sys

        with compile_once.activate():
            rank.init_group()
            tuner = kernels.tuned()
            launch = lambda: (kernels.launch(0), kernels.launch_tuned(tuner))
            launch()
            files = set()
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            launch()
            sys.setprofile(None)
            rank.meet("done")
        return files

    ours = os.path.dirname(compile_once.__file__)
    for files in cluster.run(scenario, ranks=2):
        assert any("autotuner.py" in file for file in files)
        assert not [file for file in files if file.startswith(ours)]
