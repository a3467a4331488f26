"""Templates, fusions and coordinate descent. Timings are made up, and differ by rank."""

import shutil
import threading
import time
from collections import Counter

import pytest
import torch

import compile_once
from compile_once.core.compilers.autotune import results
from compile_once.core.compilers.context import current_context
from compile_once.core.compilers.inductor import compile_tasks, decisions
from compile_once.core.compilers.inductor.sources import identity_of
from rig import busy, inductor
from rig.stack import TORCH

pytestmark = [
    pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU"),
    pytest.mark.inductor_imported,
]
NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def model(x, weight):
    return (x @ weight).sin(), x[:8].cos()


def tuning(*, own_devices=False, prepare=lambda rank: None, **settings):
    """Each rank gives its code, its winners, and what it timed."""

    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate(**settings):
            if rank.world > 1:
                rank.init_group()
            timed = inductor.install_timers(rank, device_index=rank.index if own_devices else None)
            programs = inductor.programs()
            prepare(rank)
            weight = torch.ones(32, 32)
            torch.compile(model, mode="max-autotune-no-cudagraphs")(torch.ones(32, 32), weight)
            rank.meet("done")
        winners = {name: configs for name, configs in inductor.winners().items() if f"def {name}(" in "".join(programs)}
        return programs, winners, Counter(timed + [name for name, _ in rank.gpu.timed])

    return scenario


@pytest.mark.any_stack
def test_stock_ranks_end_with_different_code(cluster):
    first, second = cluster.run(tuning(disable=True), ranks=2, nodes=2, env=NO_WORKERS)
    assert first[:2] != second[:2] and first[2]["template"] == second[2]["template"] > 1


def test_ranks_on_different_devices_decide_each_thing_once_and_a_later_job_decides_nothing(cluster):
    outcome = cluster.run(tuning(own_devices=True), ranks=2, nodes=2, env=NO_WORKERS)
    (programs, winners, timed), (others_programs, others_winners, others_timed) = outcome
    assert programs == others_programs and winners == others_winners and winners
    outcome.assert_compiled_once()
    choices = [each for each in outcome.compiles if each.name == "triton_mm"]
    assert (timed + others_timed)["template"] == len(choices) > 1
    assert TORCH < (2, 10) or (timed + others_timed)["fusion"]  # Before, Inductor times no fusion of CPU tensors.
    (descended,) = (name for name in winners if "cos" in name)
    assert 2 < (timed + others_timed)[descended] <= len([each for each in outcome.compiles if each.name == descended])
    assert not outcome.warnings

    shutil.rmtree(cluster.folder / "node0/inductor")
    again = cluster.run(tuning(own_devices=True), env=NO_WORKERS)
    assert again[0] == (programs, winners, {}) and not again.compiles


@pytest.mark.any_stack
def test_a_rank_that_waits_for_a_graph_compiles_its_candidates_and_a_dropped_one_gets_no_note(cluster):
    def prepare(rank):
        import compile_log

        def in_last_stage(stage, _, args, kwargs):
            if "cos" in (name := args[1]["name"]) and threading.current_thread() is not threading.main_thread():
                rank.signal(f"ahead-{args[1]['hash']}")
            if name == "triton_mm":
                rank.meet("choices")  # So neither rank can compile them all by itself.
                if args[2].num_warps == 1:
                    raise RuntimeError("Internal Triton PTX codegen error")
            return stage(*args, **kwargs)

        compile_log.around_last_stage(in_last_stage)
        inductor.watch_lowerings(lambda _: rank.signal(f"lowers-{rank.index}"))

    outcome = cluster.run(tuning(prepare=prepare), ranks=2, nodes=2, env=NO_WORKERS)
    assert len(list(cluster.folder.glob("run0/signal-lowers-*"))) == 1
    assert len(list(cluster.folder.glob("run0/signal-choices-*"))) == 2
    assert len(list(cluster.folder.glob("run0/signal-ahead-*"))) > 2  # Its two configs, and neighbours of theirs.
    assert outcome[0][:2] == outcome[1][:2]
    assert "PTX codegen error" in outcome.output and "Likely cause" not in outcome.output and not outcome.warnings


def decide(rank):
    """Gives the rank that timed the decision."""

    def measure(_):
        return results.AutotuneResult(0, [float(rank.index)])

    return decisions.decide(current_context(), results.Tuning("mm", 1, ("mm",)), measure).timings[0]


@pytest.mark.any_stack
def test_the_rank_that_times_a_decision_starts_no_compile_of_another_graph_for_which_it_would_wait(cluster):
    def scenario(rank):
        started = []
        compile_tasks._run = started.append
        rank.gpu.synchronize = lambda: time.sleep(0.5)  # Before the claim, and long enough to take a task.
        with compile_once.activate():
            rank.init_group()
            if rank.index == 1:
                compile_tasks.post(current_context(), ["a slow choice of the backward"])
                assert decide(rank) == 1
            rank.meet("done")
        return started

    assert cluster.run(scenario, ranks=2, env=NO_WORKERS).values == [[], []]


@pytest.mark.any_stack
@pytest.mark.parametrize("idle_rank_comes", [True, False])
def test_a_rank_that_is_compiling_leaves_a_decision_to_an_idle_one_but_not_for_long(cluster, idle_rank_comes):
    def scenario(rank):
        if idle_rank_comes:
            results.IDLE_HEAD_START_S = 100
        with compile_once.activate():
            rank.init_group()
            if rank.index == 0:
                busy.run_as_a_compile(lambda: rank.wait_for("decided"))
                threading.Timer(0.5, rank.signal, ["late"]).start()
            else:
                rank.wait_for("late" if idle_rank_comes else "decided")
            timer = decide(rank)
            rank.signal("decided")
            rank.meet("done")
        return timer

    assert cluster.run(scenario, ranks=2, env=NO_WORKERS).values == [int(idle_rank_comes)] * 2


def test_the_identity_of_gpu_code_leaves_out_the_device_index_and_nothing_else():
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
    from torch._inductor.runtime.hints import DeviceProperties

    def code(index, multiprocessors=132, size=8):
        operations, device = CUDADeviceOpOverrides(), torch.device("cuda", index)
        properties = DeviceProperties("cuda", index, multiprocessors, cc=90)
        lines = [
            operations.device_guard(index),
            operations.set_device(index),
            f"stream{index} = get_raw_stream({index})",
        ]
        return "\n".join(
            [*lines, f"rand_strided(({size},), device='{device}')", repr(properties), repr(repr(properties))]
        )

    assert len({identity_of(code(index)) for index in (0, 3, 12)}) == 1
    assert len({identity_of(each) for each in (code(0), code(0, multiprocessors=114), code(0, size=9))}) == 3
