"""Tasks run when they are due, never delay each other, and leave no thread behind."""

import random
import threading

import pytest

from compile_once.core.utils import threads
from rig import traces
from rig.ranks import wait_until

pytestmark = pytest.mark.any_stack


def test_a_blocked_task_delays_no_other_and_a_cancelled_one_never_runs(cluster):
    def scenario(rank):
        release, ran = threading.Event(), []
        blocked = threads.every(0.001, "blocked", release.wait)
        ticking = threads.every(0.001, "ticking", lambda: ran.append("tick"))
        threads.run("cancelled", lambda: ran.append("cancelled"), after_s=3600).cancel()
        wait_until(lambda: len(ran) > 20 and "compile-once-blocked" in traces.threads())
        in_time = blocked.wake_and_wait(0.01)
        release.set()
        for task in (blocked, ticking):
            task.cancel(wait_s=60)
        threads.wait_until_ended(60)
        return set(ran), in_time, traces.threads()

    assert cluster.run(scenario, stand_in=False)[0] == ({"tick"}, False, [])


def test_whatever_the_order_each_wake_is_followed_by_a_run_and_runs_never_overlap(cluster):
    def scenario(rank):
        dice, alone, wanted, seen = random.Random(0), threading.Lock(), [0], []

        def read():
            assert alone.acquire(blocking=False)
            seen.append(wanted[0])
            alone.release()

        task = threads.every(3600, "reader", read)
        for number in range(500):
            wanted[0] = number
            if dice.random() < 0.5:
                task.wake()
                threads.run("other", bool, after_s=dice.random() / 1000)
            else:
                assert task.wake_and_wait(60) and seen[-1] == number
        task.cancel(wait_s=60)
        threads.wait_until_ended(60)
        return traces.threads()

    assert cluster.run(scenario, stand_in=False)[0] == []
