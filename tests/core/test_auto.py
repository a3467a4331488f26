"""What an automatic activation does. These ranks have imported torch already, so they begin where that ends."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

import compile_once
from compile_once.core import activation, auto, unnamed_steps
from rig import kernels, traces
from rig.ranks import wait_until
from rig.stack import TORCH

AUTO = {"COMPILE_ONCE_AUTO": "1", "COMPILE_ONCE_STRICT": "0"}
SHORT_S = 3
stretches_gloo = pytest.mark.skipif(TORCH < (2, 9), reason="this gloo cannot change its timeout")


def timeout_s(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def new_optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)


def logged(rank):
    return (rank.run / "log0").read_text()


@stretches_gloo
def test_timeouts_are_long_until_the_first_optimizer_step_and_then_there_is_a_summary(cluster):
    def scenario(rank):
        auto.watch()
        rank.init_group(timeout_s=SHORT_S)
        group = dist.new_group(timeout=datetime.timedelta(seconds=SHORT_S + 1))
        if rank.index == 0:
            rank.before_each_compile(lambda: time.sleep(SHORT_S + 2))
            kernels.launch(0)
        dist.barrier(group)
        during = timeout_s(), timeout_s(group)
        new_optimizer().step()
        after = timeout_s(), timeout_s(group)
        wait_until(lambda: "first train step done after" in logged(rank), timeout_s=20)
        return during, after

    outcome = cluster.run(scenario, ranks=2, env=AUTO)
    assert outcome.values == [((1800, 1800), (SHORT_S, SHORT_S + 1))] * 2 and not outcome.warnings
    assert "2 ranks: 1 kernel compiled" in outcome.log


@stretches_gloo
def test_with_no_optimizer_they_are_long_only_near_a_compile(cluster):
    def scenario(rank):
        unnamed_steps.QUIET_S = 1.5
        auto.watch()
        rank.init_group(timeout_s=60)
        wait_until(lambda: timeout_s() == 60)
        rank.before_each_compile(lambda: wait_until(lambda: timeout_s() == 1800, timeout_s=20))
        kernels.launch(rank.index)
        wait_until(lambda: timeout_s() == 60 and "2 kernels compiled" in logged(rank), timeout_s=30)

    assert not cluster.run(scenario, ranks=2, env=AUTO | {"COMPILE_ONCE_LEADER_GRACE_S": "0"}).warnings


@pytest.mark.parametrize("when", ["before the group", "after it"])
def test_the_programs_own_call_takes_over_with_its_settings_and_sharing_goes_on_after_it(cluster, when):
    def scenario(rank):
        auto.watch()
        if when == "after it":
            rank.init_group(timeout_s=60)
        with compile_once.activate(cache_dir=rank.folder / f"own{rank.node}") as job:
            if when == "before the group":
                rank.init_group(timeout_s=60)
            with job.barrier("train"):
                kernels.launch(0)
            inside = timeout_s(), logged(rank).count("sharing Triton kernels") if rank.index == 0 else 1
        rank.meet("closed")
        kernels.launch(1)
        rank.meet("done")
        return inside

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=AUTO)
    outcome.assert_compiled_once(2)
    assert outcome.values == [(60, 1)] * 2 and not outcome.warnings and "nothing was compiled" not in outcome.log
    assert len(list(cluster.folder.glob("own?/**/*.cubin"))) == len(list(cluster.folder.glob("node?/**/*.cubin"))) == 2


@pytest.mark.any_stack
@pytest.mark.parametrize("how", ["keyword", "variable", "off"])
def test_switched_off_it_leaves_no_patch(cluster, how):
    def scenario(rank):
        auto.watch()
        if how == "keyword":
            compile_once.activate(disable=True).close()
        kernels.launch(0)
        new_optimizer().step()
        return traces.patches(), traces.threads()

    changes = {"variable": {"COMPILE_ONCE_DISABLE": "1"}, "off": {"COMPILE_ONCE_AUTO": ' "False"\r'}}.get(how, {})
    outcome = cluster.run(scenario, env=AUTO | changes)
    assert outcome[0] == ([], []) and not outcome.log and not cluster.entries()


@pytest.mark.any_stack
@pytest.mark.parametrize("fault", ["a failure of ours", "a misspelt switch"])
def test_it_is_never_fatal_even_if_strict(cluster, fault):
    def scenario(rank):
        if fault == "a failure of ours":
            activation.StartClock = None  # Its turn comes when every patch is in place.
        auto.watch()
        kernels.launch(0, 1)
        new_optimizer().step()
        return traces.patches(), traces.threads()

    outcome = cluster.run(scenario, env={"COMPILE_ONCE_AUTO": "ture" if "switch" in fault else "1"})
    (warning,) = outcome.logs[0]
    assert "runs without compile-once" in warning and outcome[0] == ([], []) and len(outcome.compiles) == 2


def test_a_tuner_that_is_the_first_kernel_is_shared_and_a_late_one_is_named_by_the_optimizers_step(cluster):
    def scenario(rank):
        auto.watch()
        optimizer, tuner = new_optimizer(), kernels.tuned(kernels.configs((32, 64)))
        for n in (32, 32, 64):
            kernels.launch_tuned(tuner, n)
            optimizer.step()
        kernels.normalise[(1,)](torch.ones(64), TAG=0)  # As in a first evaluation, which is no cause for a warning.

    outcome = cluster.run(scenario, env=AUTO)
    assert outcome.warnings == ["WARNING tuned kernel scale compiled at train step 2: n changed from 32 to 64"]
    assert sum(entry.name.startswith("winner-") for entry in cluster.entries()) == 2
