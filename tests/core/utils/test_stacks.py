"""Reading another thread's stack neither crashes the rank nor shows in it. Both were faults on Python 3.11."""

import gc
import sys
import threading
import time

import pytest

from compile_once.core.reporting import activity
from compile_once.core.utils import stacks

pytestmark = pytest.mark.any_stack


def descend(depth, at_bottom):
    return descend(depth - 1, at_bottom) if depth else at_bottom()


def overwrite(depth, number=1.5, text="other", *, third=None):
    """Its frames have another layout, and take the memory that those of `descend` had."""
    return overwrite(depth - 1) if depth else time.sleep(0)


def start_moving_thread(stop):
    """Gives the id of a thread whose stack keeps changing, at times below a frame that counts as timing."""
    timer = {"__name__": "triton.testing"}
    exec("def do_bench(function): return function()", timer)

    def move():
        while not stop.is_set():
            timer["do_bench"](lambda: descend(300, lambda: time.sleep(0)))
            overwrite(200)

    (thread := threading.Thread(target=move)).start()
    return thread.ident


def read_part(thread):
    return activity.current_part(thread)


def read_orphans(thread):
    from compile_once.core.compilers.triton.open_builds import OpenBuilds

    builds = OpenBuilds()
    builds._builds["a build"] = thread, sys._getframe()
    return tuple(builds._orphaned())


@pytest.mark.parametrize(("read", "expected"), [(read_part, {"timing_s", None}), (read_orphans, {("a build",)})])
def test_a_thread_that_moves_on_during_a_collection_is_read_safely(cluster, read, expected):
    def scenario(rank):
        thread, reader = start_moving_thread(stop := threading.Event()), threading.get_ident()
        gc.callbacks.append(lambda *_: time.sleep(0.0002 * (threading.get_ident() == reader)))  # As a finalizer may.
        gc.freeze()
        gc.set_threshold(50)
        seen = [read(thread) for _ in range(200) if not time.sleep(0)]
        stop.set()
        return set(seen)

    assert cluster.run(scenario, stand_in=False)[0] == expected


def test_the_program_never_finds_the_collector_switched(cluster):
    """Whoever saves its state and restores it later, as the fork guard does, would otherwise leave it off for good."""

    def scenario(rank):
        program, stop, wrong = threading.get_ident(), threading.Event(), []

        def read():
            while not stop.is_set():
                activity.current_part(program)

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
            stacks.calls_of(threading.get_ident())
        return gc.isenabled()

    assert cluster.run(scenario, stand_in=False)[0]
