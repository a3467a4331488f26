"""A claim ends on every path, and with its process. The deadline is an hour, so a test that waits it out fails."""

import os
import signal
import time

import pytest
import torch
import triton
import wrapt

import compile_once
from compile_once.core.distributed import blobs
from compile_once.core.distributed.store import StoreConnection
from compile_once.core.errors import StoreLostError
from compile_once.core.exchange.claims import Claims
from compile_once.core.exchange.records import Record, State
from compile_once.core.exchange.wait_policy import WaitPolicy
from rig import kernels, machines
from rig.stack import TRITON, needs_triton_3
from rig.store import store_client

NO_DEADLINE = {"wait_timeout_s": 3600, "leader_grace_s": 0}


@pytest.mark.parametrize("waiter", ["its rank", "a rank on another host"])
def test_the_claim_of_a_killed_child_ends_with_it(cluster, waiter):
    def scenario(rank):
        machines.on_a_host_of_its_own(rank.index)
        with compile_once.activate(**NO_DEADLINE):
            rank.init_group()
            if rank.index == 0 and not os.fork():
                rank.before_each_compile(lambda: (rank.signal("claimed"), os.kill(os.getpid(), signal.SIGKILL)))
                kernels.launch(0)
            if rank.index == (waiter != "its rank"):
                rank.wait_for("claimed")
                kernels.launch(0)
            rank.meet("done")

    outcome = cluster.run(scenario, ranks=2, nodes=2, timeout_s=100)
    assert len(outcome.compiles) == 1 and not outcome.warnings


def test_a_claim_ends_after_an_error_that_no_hook_sees_although_the_program_keeps_the_error(cluster):
    def scenario(rank):
        from compile_once.core.compilers.triton.cache_manager import SharedCacheManager

        with compile_once.activate(**NO_DEADLINE):
            rank.init_group()
            if rank.index:
                rank.wait_for("failed")
                kernels.launch(0)
            else:
                SharedCacheManager.put = lambda *args, **kwargs: 1 / 0  # Between two stages.
                with pytest.raises(ZeroDivisionError) as kept:
                    kernels.launch(0)
                rank.signal("failed")
            rank.meet("done")
        return rank.index or bool(kept.value.__traceback__)

    outcome = cluster.run(scenario, ranks=2, nodes=2, timeout_s=100)
    assert all(outcome) and outcome.compilers == {1: 1}


@pytest.mark.skipif(TRITON < (3, 4), reason="needs Gluon")
def test_a_gluon_candidate_that_fails_is_dropped_at_once(cluster):
    def scenario(rank):
        from rig.gluon_kernels import at_most_256

        with compile_once.activate(**NO_DEADLINE):
            rank.init_group()
            tuner = triton.autotune(kernels.configs((128, 512)), [])(at_most_256)
            tuner[(1,)](torch.ones(128))
            rank.meet("done")
        return tuner.best_config.kwargs["BLOCK"]

    assert cluster.run(scenario, ranks=2, nodes=2, timeout_s=100).values == [128, 128]


@pytest.mark.skipif(TRITON < (3, 2), reason="needs USE_IR_LOC to name a stage")
def test_candidates_compile_once_with_locations_in_their_ir_which_outlives_the_job(cluster):
    def scenario(rank):
        with compile_once.activate(**NO_DEADLINE):
            rank.init_group()
            tuner = kernels.tuned(kernels.configs((32, 64)))
            binary = tuner[(1,)](torch.ones(32), 32, TAG=0).asm["cubin"]
            rank.meet("done")
        return binary

    outcome = cluster.run(scenario, ranks=2, nodes=2, env={"USE_IR_LOC": "ttgir"}, timeout_s=100)
    outcome.assert_compiled_once(2)
    assert not outcome.warnings
    assert any(str(path.parent).encode() in outcome[0] for path in cluster.folder.rglob("scale.ttgir"))


@needs_triton_3
def test_a_candidate_that_is_released_without_an_error_is_taken_again(cluster):
    def scenario(rank):
        from compile_once.core.compilers.autotune import benchmark
        from compile_once.core.compilers.triton import compile_state

        def give_up():
            rank.signal("claimed")
            rank.wait_for("passed over")
            raise compile_state.Cancelled  # As when its rank closes.

        with compile_once.activate(wait_timeout_s=3600, leader_grace_s=3600) as job:
            rank.init_group()
            if rank.index:
                rank.before_each_compile(give_up)
            else:
                rank.wait_for("claimed")
                pool, as_compiled = job._activation.context.queue, benchmark._ready_candidates

                def after_our_pool(*args, **kwargs):
                    pool.wait_until_idle()
                    rank.signal("passed over")
                    return as_compiled(*args, **kwargs)

                benchmark._ready_candidates = after_our_pool
            winner = kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            rank.meet("done")
        return winner

    outcome = cluster.run(scenario, ranks=2, nodes=2, timeout_s=100)
    assert outcome.agree() and outcome.compilers == {0: 2}


@pytest.mark.any_stack
def test_the_grace_is_paid_once_by_a_rank_its_workers_and_its_later_activations(cluster):
    def scenario(rank):
        defers = WaitPolicy.should_wait_for_leader

        def noting(wait_policy, waited_s):
            if answer := defers(wait_policy, waited_s):
                rank.signal(f"deferred-{os.environ['TURN']}")
            return answer

        def in_worker(turn):
            os.environ["TURN"] = str(turn)
            if not (child := os.fork()):
                kernels.launch(turn)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        WaitPolicy.should_wait_for_leader = noting
        rank.init_group()
        for first in (0, 3):
            with compile_once.activate(leader_grace_s=0.5):
                if rank.index:
                    in_worker(first)
                    in_worker(first + 1)
                    os.environ["TURN"] = str(first + 2)
                    kernels.launch(first + 2)
                rank.meet(f"done {first}")
        return [path.name for path in rank.run.glob("signal-deferred-*")]

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome[1] == ["signal-deferred-0"] and len(outcome.compiles) == 6


@pytest.fixture
def client():
    with store_client(timeout_s=2) as client:
        yield client


def test_a_publication_ends_if_its_record_is_deleted_during_the_upload(client, monkeypatch):
    node = Record(State.OFFERED, 0, 0, "node")
    claims = Claims(client, stack="s", own_node=node, wait_policy=WaitPolicy(0, lambda: 60))
    upload = blobs.upload
    forget = lambda: client.call(lambda store: store.delete("entry/s/kernel"))
    monkeypatch.setattr(blobs, "upload", lambda *args, **more: (upload(*args, **more), forget()))
    assert claims.try_acquire("kernel")
    assert claims.publish("kernel", b"binary") is None
    assert claims.download(claims.find("kernel", "a kernel")) == b"binary"


@pytest.mark.any_stack
@pytest.mark.parametrize("is_warm", [False, True])
def test_an_upload_that_outlasts_the_deadline_keeps_its_claim(cluster, is_warm):
    def scenario(rank):
        def slowly(original, _, args, kwargs):
            time.sleep(0.2 * (args[0].startswith("blob/")))
            return original(*args, **kwargs)

        blobs.CHUNK_BYTES = blobs._BYTES_PER_CALL = 200
        wrapt.wrap_function_wrapper(StoreConnection, "set", slowly)
        with compile_once.activate(wait_timeout_s=2, leader_grace_s=0):
            rank.init_group()
            rank.before_each_compile(lambda: rank.signal("claimed"))
            if rank.index and not is_warm:
                rank.wait_for("claimed")
            if rank.index or not is_warm:
                kernels.launch(0)
            rank.meet("done")

    def alone(rank):
        with compile_once.activate():
            kernels.launch(0)

    if is_warm:
        cluster.run(alone)
    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert len(outcome.compiles) == (not is_warm) and not outcome.warnings


def test_a_reference_to_tritons_compile_from_before_the_activation_still_compiles_once(cluster):
    def scenario(rank):
        kernels.launch(0)  # The kernel keeps the function that it called.
        for tag in (1, 2):
            with compile_once.activate(**NO_DEADLINE):
                if tag == 1:
                    rank.init_group()
                rank.meet(f"joined {tag}")
                kernels.launch(tag)
                rank.meet(f"done {tag}")

    assert len(cluster.run(scenario, ranks=2, nodes=2).compiles) == 2 + 2


@pytest.mark.any_stack
def test_no_loop_on_the_store_outlives_close(client):
    def for_ever(store):
        while True:
            store.add("count", 1)
            time.sleep(0.001)

    reply = client.submit(for_ever)
    client.close()
    assert reply.wait(60) and isinstance(reply.error, StoreLostError)
    assert client._task.wait(60)
