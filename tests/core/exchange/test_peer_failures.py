"""Every wait ends: peers die or freeze, and so does the store."""

import os
import signal
import sys
import textwrap

import filelock
import pytest
import torch.distributed as dist

import compile_log
import compile_once
from compile_once.core.cache import node_cache
from compile_once.core.cache.node_cache import NodeCache
from rig import kernels, machines, programs


def halt(how):
    os.kill(os.getpid(), how)


@pytest.mark.any_stack
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_peer_compiles_if_the_owner_dies_or_freezes(cluster, how, nodes):
    def scenario(rank):
        if nodes == 2:
            machines.on_a_host_of_its_own(rank.index)
        with compile_once.activate(wait_timeout_s=2, leader_grace_s=0) as job:
            rank.init_group()
            if rank.index:
                rank.before_each_compile(lambda: (rank.signal("claimed"), halt(how)))
            else:
                rank.wait_for("claimed")
            kernels.launch(0, 1, 2)
            return job.report().ranks[0]

    outcome = cluster.run(scenario, ranks=2, nodes=nodes, may_die=[1], timeout_s=100)
    if (how, nodes) == (signal.SIGKILL, 1):  # On its own host a death can be seen, and no deadline is needed.
        assert (outcome[0].compiled, outcome[0].fallbacks, outcome.warnings) == (3, 0, [])
        return
    assert (outcome[0].compiled, outcome[0].fallbacks) == (3, 1)
    (warning,) = outcome.warnings
    assert "rank 1 has made no progress on kernel scale" in warning


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_ranks_go_on_if_the_stores_host_dies_or_freezes(cluster, how):
    def scenario(rank):
        with compile_once.activate(wait_timeout_s=2, leader_grace_s=60) as job:
            rank.init_group()
            if rank.index == 0:
                rank.before_each_compile(lambda: halt(how))
            with job.barrier("step"):
                kernels.launch(0, 1, 2)
                kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
            return job.report().ranks[1].compiled

    outcome = cluster.run(scenario, ranks=2, nodes=2, may_die=[0], timeout_s=100)
    assert outcome[1] == 5
    (warning,) = outcome.warnings
    assert "The job's store at 127.0.0.1" in warning


def test_the_default_deadline_is_half_the_shortest_collective_timeout(cluster):
    def scenario(rank):
        from datetime import timedelta

        with compile_once.activate() as job:
            deadline = job._activation.membership.wait_timeout_s
            seen = [deadline()]
            rank.init_group(timeout_s=100)
            seen.append(deadline())
            dist.new_group(timeout=timedelta(seconds=30))
            with job.barrier("step"):
                return [*seen, deadline()]

    assert cluster.run(scenario, ranks=2)[0] == [120, 50, 15]


def test_an_interrupted_owner_hands_its_claim_on(cluster):
    def scenario(rank):
        def interrupt():
            raise KeyboardInterrupt

        with compile_once.activate(wait_timeout_s=3600, leader_grace_s=0):
            rank.init_group()
            if rank.index:
                rank.wait_for("interrupted")
                kernels.launch(0)
            else:
                rank.before_each_compile(interrupt)
                with pytest.raises(KeyboardInterrupt):
                    kernels.launch(0)
                rank.signal("interrupted")
            rank.meet("done")

    assert cluster.run(scenario, ranks=3, nodes=3, timeout_s=100).compilers.total() == 1


@pytest.mark.any_stack
def test_a_claim_from_before_a_torchrun_restart_holds_no_one_up(cluster):
    script = cluster.folder / "train.py"
    script.write_text(
        textwrap.dedent("""
        import os, types
        import compile_log, compile_once
        from rig import driver, kernels, machines, ranks

        rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
        os.environ["TRITON_CACHE_DIR"] += f"-{rank}-{attempt}"  # Each attempt lands on new nodes.
        machines.on_a_host_of_its_own(rank)
        compile_log.install(rank)
        driver.Gpu(rank).install()
        with compile_once.activate(wait_timeout_s=3600, leader_grace_s=3600) as job:
            with job.barrier("train"):
                kernels.launch(0)
                if attempt == "0" and rank == 0:
                    ranks.Rank.before_each_compile(None, lambda: os.kill(os.getpid(), 9))
                kernels.launch(1)
        """)
    )
    command = [*programs.torchrun(2), "--max-restarts=1", "--monitor-interval=0.2", script]
    output = programs.run(cluster, *command, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert [each.rank for each in compile_log.read(cluster.folder / "compiles")] == [0, 0]
    assert "did not finish" not in output and "no progress" not in output


@pytest.mark.any_stack
@pytest.mark.parametrize("difference", ["gpu", "stack", "protocol"])
def test_unlike_ranks_exchange_only_what_is_valid_for_both(cluster, difference):
    def scenario(rank):
        from chaos.job import make_unlike

        make_unlike(rank, difference if rank.index >= 2 else None)
        with compile_once.activate(wait_timeout_s=3600, leader_grace_s=0.1):
            rank.init_group()
            kernels.launch(0, 1)
            rank.meet("done")
        return set(rank.gpu.loaded)

    outcome = cluster.run(scenario, ranks=4, nodes=4)
    assert sorted(each.rank // 2 for each in outcome.compiles) == [0, 0, 1, 1] and not outcome.warnings
    assert outcome[0] == outcome[1] and outcome[2] == outcome[3] and (outcome[0] == outcome[2]) == (difference != "gpu")


@pytest.mark.any_stack
def test_a_frozen_neighbours_locks_are_waited_for_once(tmp_path, monkeypatch):
    timeouts, acquire = [], filelock.FileLock.acquire
    frozen, waiter = NodeCache(tmp_path, tmp_path), NodeCache(tmp_path, tmp_path)
    monkeypatch.setattr(node_cache, "_AFTER_A_TIMEOUT_S", 0.01)
    with frozen.build_lock("a", 0), frozen.build_lock("b", 0):
        spy = lambda lock, timeout, **options: (timeouts.append(timeout), acquire(lock, 0, **options))
        monkeypatch.setattr(filelock.FileLock, "acquire", spy)
        for name in "ab":
            with waiter.build_lock(name, 120) as in_time:
                assert not in_time
    assert timeouts == [120, 0.01]
