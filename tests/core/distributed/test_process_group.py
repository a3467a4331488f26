"""Process groups: their timeouts in a compile scope, backends of every kind, and a group that shrinks."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import compile_once
from rig import kernels
from rig.ranks import wait_until
from rig.stack import TORCH

needs_stretchable_gloo = pytest.mark.skipif(TORCH < (2, 9), reason="this gloo cannot be stretched")


def timeout_s(group):
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def all_reduce_with_a_late_rank(rank, job):
    subgroup = dist.new_group(timeout=timedelta(seconds=2))
    rank.meet("ready")
    try:
        with job.barrier("train"):
            time.sleep(4 * rank.index)
            dist.all_reduce(torch.ones(1), group=subgroup)
    except RuntimeError:
        return "timed out"
    return timeout_s(subgroup)


@needs_stretchable_gloo
@pytest.mark.parametrize("library", [False, True])
def test_collective_timeouts_are_stretched_inside_on_every_group(cluster, library):
    def scenario(rank):
        with compile_once.activate(disable=not library) as job:
            rank.init_group()
            return all_reduce_with_a_late_rank(rank, job)

    assert cluster.run(scenario, ranks=2)[0] == (2 if library else "timed out")


@needs_stretchable_gloo
def test_a_backend_with_only_the_public_setter_is_stretched(cluster):
    """Such is NCCL in torch 2.16."""

    def scenario(rank):
        for backend in dist.ProcessGroupGloo.__mro__:
            if "_set_default_timeout" in vars(backend):
                del backend._set_default_timeout
        with compile_once.activate() as job:
            rank.init_group()
            return all_reduce_with_a_late_rank(rank, job)

    assert cluster.run(scenario, ranks=2)[0] == 2


def test_the_stores_timeout_is_stretched_too_as_nccl_waits_there_in_a_groups_first_collective(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            store = dist.distributed_c10d._get_default_store()
            store.set_timeout(timedelta(seconds=1))
            with job.barrier("train"):
                rank.meet("inside")
                if rank.index == 0:
                    time.sleep(2)
                    store.set("communicator", "ready")
                found = store.get("communicator")
            return found, store.timeout.total_seconds()

    assert cluster.run(scenario, ranks=2).values == [(b"ready", 1)] * 2


@needs_stretchable_gloo
def test_a_timeout_that_the_program_sets_inside_stands(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group(timeout_s=300)
            with job.barrier("train"):
                dist.group.WORLD.set_timeout(timedelta(seconds=100))
            return timeout_s(dist.group.WORLD)

    assert cluster.run(scenario)[0] == 100


def ignore_new_timeouts():
    """As torch's base class of backends does."""
    dist.ProcessGroupGloo.set_timeout = dist.ProcessGroupGloo._set_default_timeout = lambda *_: None


def refuse_new_timeouts():
    def refuse(*_):
        raise RuntimeError("Backend gloo does not support setting timeout")

    dist.ProcessGroupGloo.set_timeout = dist.ProcessGroupGloo._set_default_timeout = refuse


def check_each_collective():
    """As TORCH_DISTRIBUTED_DEBUG=DETAIL does, through a second group that is out of reach."""
    dist.set_debug_level(dist.DebugLevel.DETAIL)


@pytest.mark.parametrize("prepare", [ignore_new_timeouts, refuse_new_timeouts, check_each_collective])
def test_a_long_compile_names_a_timeout_that_cannot_be_stretched(cluster, prepare):
    def scenario(rank):
        prepare()
        rank.before_each_compile(lambda: wait_until(lambda: "stretch" in (rank.run / "log0").read_text(), 20))
        with compile_once.activate() as job:
            rank.init_group(timeout_s=3)
            with job.barrier("train"):
                kernels.launch(0)

    assert "cannot stretch the 3 s timeout" in cluster.run(scenario).log


def gloo_without_options():
    def refuse(_):
        raise RuntimeError("Backend gloo does not implement getBackendOptions.")

    dist.init_process_group("gloo")
    dist.ProcessGroupGloo.options = property(refuse)


def group_written_in_python():
    class Group(dist.ProcessGroup):
        def getBackendName(self):
            return "python"

    dist.Backend.register_backend("python", lambda store, rank, size, timeout: Group(rank, size), devices=["cpu"])
    dist.init_process_group("python")


@pytest.mark.parametrize("init_group", [gloo_without_options, group_written_in_python])
def test_a_timeout_that_cannot_be_read_is_named_once_and_kernels_are_shared(cluster, init_group):
    def scenario(rank):
        rank.export_variables()
        init_group()
        with compile_once.activate() as job:
            for tag in range(2):
                with job.barrier("train"):
                    kernels.launch(tag)
        return str(dist.get_backend())

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(2)
    assert len(outcome.warnings) == 2
    assert all(f"cannot read the timeout of the process group backend '{outcome[0]}'" in w for w in outcome.warnings)


def test_a_fake_group_has_no_timeout_to_warn_of(cluster):
    def scenario(rank):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        with compile_once.activate() as job:
            rank.init_group()
            dist.new_group(backend="fake")
            with job.barrier("train"):
                kernels.launch(0)

    assert not cluster.run(scenario).warnings


@pytest.mark.skipif(TORCH < (2, 10), reason="needs shrink_group")
@pytest.mark.parametrize("dropped", [1, 2])
def test_the_ranks_that_remain_after_shrink_group_go_on_sharing(cluster, dropped):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            # Only NCCL can shrink, so gloo is taught to. All that `shrink_group` does around that call is real.
            store = dist.PrefixStore("shrunk", dist.distributed_c10d._get_default_store())
            dist.ProcessGroupGloo.supports_shrinking = True
            dist.ProcessGroupGloo.shrink = lambda *_: dist.ProcessGroupGloo(store, min(rank.index, 1), 2)
            with job.barrier("train"):
                kernels.launch(0)
            if rank.index == dropped:
                return None
            dist.shrink_group([dropped])
            with job.barrier("train"):
                kernels.launch(1)
            return dist.get_world_size(), job._activation.membership.session.claims.attempt

    outcome = cluster.run(scenario, ranks=3, nodes=3)
    outcome.assert_compiled_once(2)
    assert outcome[0] == outcome[3 - dropped] and outcome[0][0] == 2 and not outcome.warnings
