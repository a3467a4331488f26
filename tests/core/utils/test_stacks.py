"""Reading another thread's position neither hangs the rank nor shows in it. Both were faults on Python 3.11."""

import gc
import sys
import threading
import time

import pytest

from compile_once.core.utils import stacks

pytestmark = pytest.mark.any_stack


def test_a_thread_that_runs_during_a_collection_does_not_deadlock_the_reader(cluster):
    def scenario(rank):
        stop, reader = threading.Event(), threading.get_ident()

        def move():
            while not stop.is_set():
                (child := threading.Thread(target=time.sleep, args=(0,))).start()
                child.join()

        (thread := threading.Thread(target=move)).start()
        gc.callbacks.append(lambda *_: time.sleep(0.0002 * (threading.get_ident() == reader)))  # As a finalizer may.
        gc.freeze()
        gc.set_threshold(1)
        seen = [stacks.top_frame(thread.ident) for _ in range(200) if not time.sleep(0)]
        stop.set()
        return all(seen)

    assert cluster.run(scenario, stand_in=False)[0]


def test_the_program_never_finds_the_collector_switched(cluster):
    """Whoever saves its state and restores it later, as the fork guard does, would otherwise leave it off for good."""

    def scenario(rank):
        program, stop, wrong = threading.get_ident(), threading.Event(), []

        def read():
            while not stop.is_set():
                stacks.top_frame(program)

        threading.Thread(target=read).start()
        sys.setswitchinterval(1e-6)
        for turn in range(1000):
            is_on = turn % 4 < 3
            if is_on != gc.isenabled():
                gc.enable() if is_on else gc.disable()
            time.sleep(0)
            wrong += [turn] * (gc.isenabled() != is_on)
        stop.set()
        return wrong

    assert cluster.run(scenario, stand_in=False)[0] == []


def test_a_read_that_an_audit_hook_refuses_leaves_the_collector_on(cluster):
    def scenario(rank):
        def refuse(event, _):
            if event == "sys._current_frames":
                raise PermissionError(event)

        sys.addaudithook(refuse)
        with pytest.raises(PermissionError):
            stacks.top_frame(threading.get_ident())
        return gc.isenabled()

    assert cluster.run(scenario, stand_in=False)[0]
