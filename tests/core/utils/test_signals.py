"""What a signal handler raises reaches the program, from every wait of ours."""

import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import pytest

import compile_once
from compile_once.core.compilers.pool.board import Runner
from compile_once.core.compilers.pool.queue import Priority
from compile_once.core.entries.kinds import Home
from compile_once.core.utils import threads
from compile_once.core.utils.faults import Faults
from compile_once.core.utils.signals import suppress
from rig import kernels
from rig.ranks import wait_until
from rig.stack import TRITON
from rig.store import store_client


def signal_when_in(function, ended, delay_s=0):
    """Sends SIGTERM once the main thread is inside a function of that name."""

    def is_there():
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code.co_name == function for frame, _ in frames)

    def send():
        wait_until(is_there)
        time.sleep(delay_s)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        # Python does not notice a signal that comes just before it blocks, until another one interrupts the wait.
        while not ended.wait(0.2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    gc.disable()  # On Python 3.11 a collection can crash the reader of another thread's stack.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    threading.Thread(target=send, daemon=True).start()


def stopped_in(function, action, kind, delay_s=0):
    """Gives whether the handler's own exception, unchanged, came out of `action`."""
    error, ended = kind("preempted"), threading.Event()

    def handler(*_):
        raise error

    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(kind) as caught:
        signal_when_in(function, ended, delay_s)
        action()
    ended.set()
    return caught.value is error and not hasattr(error, "__notes__")


# An alarm's TimeoutError is an OSError, and also what a future or a lock raises at its deadline.
@pytest.mark.parametrize("kind", [RuntimeError, TimeoutError])
def test_it_passes_the_waits_for_peers_and_a_compile_of_its_own(cluster, kind):
    def scenario(rank):
        def meet_at_barrier():
            with job.barrier("step"):
                pass

        def held():
            # `Path.touch` and `os.path.exists` would swallow the handler's `TimeoutError`.
            wait_until(lambda: os.access(rank.run / "signal-stopped", os.F_OK))

        tuner = kernels.tuned(kernels.configs((32, 64)))
        tune = functools.partial(kernels.launch_tuned, tuner, tag=1)
        rank.before_each_compile(held)
        with compile_once.activate(strict=False, wait_timeout_s=3600, leader_grace_s=3600) as job:
            rank.init_group()
            if rank.index == 0:
                with job.barrier("step"):
                    passed = [stopped_in("held", lambda: kernels.launch(0), kind)]
                    rank.signal("released")
                    rank.wait_for("rank 1 has waited")
                    passed.append(stopped_in("held" if TRITON < (3, 0) else "_ready_candidates", tune, kind))
                    rank.signal("stopped")
            else:
                rank.wait_for("released")
                passed = [
                    stopped_in("acquire", lambda: kernels.launch(2), kind),
                    stopped_in("acquire", tune, kind),
                    stopped_in("leave", meet_at_barrier, kind),
                    stopped_in("result", lambda: job._activation.membership.client().call(lambda _: held()), kind),
                ]
                rank.signal("rank 1 has waited")
                rank.wait_for("stopped")
            with job.step("train", 0):  # No claim was left behind, and the store is still in use.
                kernels.launch(0)
                result = passed, tune()
            rank.meet("done")
        return result

    outcome = cluster.run(scenario, ranks=2, nodes=2, timeout_s=100)
    assert [passed for passed, _ in outcome] == [[True] * 2, [True] * 4]
    assert outcome[0][1] == outcome[1][1] and not outcome.warnings


@pytest.mark.any_stack
def test_it_passes_a_neighbours_lock_the_archive_a_probe_and_a_timing(cluster):
    def scenario(rank):
        from compile_once.core.archive import storage
        from compile_once.core.cache import node_cache

        with compile_once.activate(strict=False) as job:
            cache = job._activation.context.cache.places[Home.KERNELS].node._cache
            build_lock = cache.build_lock
            cache.build_lock = lambda name, timeout_s: build_lock("held", timeout_s)
            # The signal comes between two attempts. During one, filelock takes any OSError for a lock that is held.
            with build_lock("held", 0), mock.patch.object(node_cache, "_POLL_S", 20):
                passed = [stopped_in("_lock", lambda: kernels.launch(0), TimeoutError, delay_s=1)]
            del cache.build_lock
            passed.append(stopped_in("stuck", lambda: job.choose(stuck, abs, probe=lambda f: f(1)), RuntimeError))
            kernels.launch(0)
            rank.gpu.effect = stuck
            passed.append(stopped_in("stuck", lambda: kernels.launch_tuned(kernels.tuned()), RuntimeError))
        storage._FileStorage.list = stuck
        with compile_once.activate(strict=False, archive=rank.folder / "archive", archive_timeout_s=5):
            passed.append(stopped_in("_guarded", lambda: kernels.launch(9), TimeoutError))
        return passed

    assert cluster.run(scenario, timeout_s=100)[0] == [True] * 4


@pytest.mark.any_stack
def test_a_rank_that_is_stopped_on_its_way_out_of_a_barrier_is_not_waited_for(cluster):
    def scenario(rank):
        def leave():
            with job.barrier("step"):
                rank.meet("inside")

        with compile_once.activate() as job:
            rank.init_group()
            if rank.index:
                job._activation.note_unsupported = stuck
            passed = stopped_in("stuck", leave, RuntimeError) if rank.index else leave() is None
            vars(job._activation).pop("note_unsupported", None)  # Closing calls it too.
            rank.meet("done")
        return passed

    assert cluster.run(scenario, ranks=2, timeout_s=30).values == [True, True]


def interruptions(action):
    """Runs `action` again and again, raising at the next place where Python can run a handler. Yields after each."""
    for chosen in itertools.count():
        places = itertools.count()

        def interrupt(_, event, __, chosen=chosen, places=places):
            if event in ("call", "c_return") and next(places) == chosen:
                raise Stop

        try:
            try:
                sys.setprofile(interrupt)
                action()
            finally:
                sys.setprofile(None)
        except Stop:
            yield  # The traceback still holds the frames, as it does while a job closes.
        else:
            return


def ends_on_another_thread(action):
    (thread := threading.Thread(target=action, daemon=True)).start()
    thread.join(10)
    return not thread.is_alive()


@pytest.mark.any_stack
def test_the_store_answers_wherever_a_call_was_interrupted():
    with store_client(timeout_s=10) as client:
        counts = [client.add("count", 1) for _ in interruptions(lambda: client.call(lambda _: time.sleep(0.01)))]
    assert counts[:3] == [1, 2, 3]


@pytest.mark.any_stack
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It may land in a weak set's callback.
def test_other_threads_can_run_tasks_wherever_one_was_interrupted():
    def run_a_task():
        assert threads.run("test", bool).wait(60)

    assert {ends_on_another_thread(run_a_task) for _ in interruptions(run_a_task)} == {True}


@pytest.mark.any_stack
def test_other_threads_can_use_the_queue_wherever_one_was_interrupted(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            post = functools.partial(job._activation.context.board.post, Runner(len, None, 1), ["a"], str, Priority.NOW)
            return {ends_on_another_thread(post) for _ in interruptions(post)}

    assert cluster.run(scenario, timeout_s=60)[0] == {True}


def stuck(*_, **__):
    threading.Event().wait()


class Stop(OSError):
    pass


def plain(number, frame):
    del number, frame
    raise Stop


def restoring_the_default(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise Stop


class Composed:
    """As Lightning's, which calls several handlers."""

    def __call__(self, number, frame):
        plain(number, frame)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "handler", [plain, restoring_the_default, Composed(), Composed().__call__, functools.partial(plain)]
)
def test_a_handler_of_any_shape_is_told_from_a_failure_of_ours(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with Faults(strict=False).guard("a step", "it is skipped"), suppress(OSError):
            raise Stop
        with pytest.raises(Stop), Faults(strict=False).guard("a step", "it is skipped"), suppress(OSError):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
