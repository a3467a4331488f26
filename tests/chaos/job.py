"""Runs a schedule on real ranks, with a real store and real compiles, and checks what each rank loaded.

Deadlines are cut to about a second, so that a schedule with a dead peer ends in a few.
"""

import errno
import faulthandler
import itertools
import os
import random
import shutil
import signal
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch
import triton
from torch.distributed import TCPStore

import compile_once
from rig import inductor, kernels
from rig.damage import DAMAGE, damage
from rig.ranks import Cluster, wait_until

from .schedule import BLOCKS, BROKEN, GRAPH, STORE, TAGS, TUNED

HANG_S = 90


class Reference:
    """The binaries that stock Triton makes for each piece of work, and a warm node and archive to copy."""

    def __init__(self, folder, libcuda):
        self.folder, self.libcuda = folder, libcuda
        (folder / "reference").mkdir()
        cluster = Cluster(folder / "reference", libcuda)

        def everything(arch, *more, **settings):
            def scenario(rank):
                rank.gpu.arch, rank.gpu.real_launchers = arch, not settings.get("disable")
                with compile_once.activate(**settings):
                    return {work: _do(rank, work)[0] for work in [*TAGS, TUNED, *more]}

            return scenario

        self.binaries = {arch: cluster.run(everything(arch, disable=True))[0] for arch in (80, 90)}
        cluster.run(everything(90, GRAPH, cache_dir=folder / "warm-node", archive=folder / "warm-archive"))


def run(schedule, reference, name):
    """Raises `AssertionError` if a rank hung, met an error, or loaded other bytes than stock's. Gives what happened."""
    (folder := reference.folder / name).mkdir()
    try:
        _prepare(schedule, reference, folder)
        ranks, hosts_alone = len(schedule.work), not schedule.rank_0_hosts
        unwaited = schedule.victims | {ranks}
        outcome = Cluster(folder, reference.libcuda).run(
            lambda rank: _rank(rank, schedule), ranks + hosts_alone, may_die=unwaited, timeout_s=HANG_S
        )
        errors = [path.read_text() for path in folder.glob("run0/error-*")]
        assert not errors, errors[0]
        _check(schedule, reference, outcome)
        return {
            "halts": len(list(folder.glob("run0/signal-halted-*"))),
            "graphs": int(any(GRAPH in work for work in schedule.work)),
            "compiles": len(outcome.compiles),
            "damage found": sum(result[1] for result in outcome if result),
            "warnings": len(outcome.warnings),
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _prepare(schedule, reference, folder):
    for node_cache in schedule.warm:
        shutil.copytree(reference.folder / "warm-node", folder / f"cache{node_cache}")
    if schedule.archive == "warm":
        shutil.copytree(reference.folder / "warm-archive", folder / "archive")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    chosen = random.Random(schedule.seed).sample(files, min(len(files), len(schedule.damage_on_disk)))
    for path, how in zip(chosen, schedule.damage_on_disk, strict=False):
        damage(path, how)


def _check(schedule, reference, outcome):
    winners = set()
    for rank, result in enumerate(outcome.values[: len(schedule.work)]):
        assert result or rank in schedule.victims
        for work, (loaded, winner) in (result[0] if result else {}).items():
            if work == GRAPH:  # The rank has checked its gradients.
                continue
            stocks = reference.binaries[80 if schedule.unlike.get(rank) == "gpu" else 90].get(work, set())
            assert loaded <= stocks and bool(loaded) == (work != BROKEN), f"rank {rank} loaded other bytes for {work}"
            if winner and rank not in schedule.unlike:
                winners.add(winner)
    is_cut_off = "The job's store" in outcome.log or schedule.damage_in_transit or "store_limit_mb" in schedule.settings
    assert len(winners) <= 1 or is_cut_off, f"ranks that share a store ran the winners {winners}"


def _do(rank, work):
    rank.gpu.loaded.clear()
    winner = None
    if work == TUNED:
        tuner = kernels.tuned(kernels.configs(BLOCKS))
        wait_until(lambda: kernels.launch_tuned(tuner) and type(tuner.cache) is dict)  # No config is provisional.
        winner = tuner.best_config.kwargs["BLOCK"]
    elif work == GRAPH:
        _check_compiled_gradients(rank)
    elif work == BROKEN:
        with pytest.raises(triton.CompilationError):
            kernels.launch(-1)
    else:
        kernels.launch(work)
    return set(rank.gpu.loaded), winner


def _check_compiled_gradients(rank):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    inductor.install(rank)
    model, inputs = lambda x, weight: (x @ weight).sin(), [torch.rand(8, 8, requires_grad=True) for _ in range(2)]
    with mock.patch.multiple(rank.gpu, computes=True, real_launchers=False):
        found, expected = (torch.autograd.grad(each(*inputs).sum(), inputs) for each in (torch.compile(model), model))
    torch.testing.assert_close(found, expected)


def _rank(rank, schedule):
    ranks = len(schedule.work)
    if rank.index == (0 if schedule.rank_0_hosts else ranks):
        rank.store = TCPStore("127.0.0.1", rank.port, is_master=True, wait_for_workers=False)
        (rank.run / "host").write_text(str(os.getpid()))
    rank.meet("store")
    if rank.index == ranks:
        signal.pause()
    rank.export_variables()
    os.environ.update(WORLD_SIZE=str(ranks), TORCHELASTIC_USE_AGENT_STORE="True")
    rank.gpu.real_launchers = schedule.launchers
    faulthandler.dump_traceback_later(HANG_S - 10)
    _shorten_deadlines()
    if schedule.as_large_job:
        _behave_as_a_large_job()
    make_unlike(rank, schedule.unlike.get(rank.index))
    _inject(rank, schedule)
    try:
        return _train(rank, schedule)
    except Exception:
        (rank.run / f"error-{rank.index}").write_text(traceback.format_exc())
        raise


def _train(rank, schedule):
    cache = rank.folder / f"cache{schedule.nodes[rank.index]}"
    settings = {"cache_dir": cache, "wait_timeout_s": 1, "barrier_timeout_s": 2, "leader_grace_s": 0.2}
    settings |= {"archive": schedule.archive != "off" and rank.folder / "archive", "archive_timeout_s": 1}
    # A failing disk is one of the library's own failures, which a strict job asks to have raised.
    settings["strict"] = rank.index not in schedule.disk_errors and rank.index != schedule.wiped
    done = {}
    with compile_once.activate(**settings | schedule.settings) as job:
        with job.step("train", 0) if rank.index in schedule.skip_barrier else job.barrier("train"):
            for work in schedule.work[rank.index]:
                done[work] = _do(rank, work)
                if rank.index == schedule.wiped:
                    shutil.rmtree(cache, ignore_errors=True)
        job.report()
    return done, job.report().ranks[rank.index].damaged


def _shorten_deadlines():
    from compile_once.core.cache import node_cache, placement
    from compile_once.core.distributed import barrier
    from compile_once.core.exchange import session

    barrier.ABSENT_TIMEOUT_S = session.LEAVE_WAIT_S = node_cache.WRITE_LOCK_S = 1.0
    placement.local_bases = lambda: [os.environ["TMPDIR"]]


def _behave_as_a_large_job():
    from compile_once.core.distributed import store

    store.LARGE_JOB = 0


def make_unlike(rank, how):
    from compile_once.core.compilers import context, versions
    from compile_once.core.distributed import store

    if how == "gpu":
        rank.gpu.arch = 80
    elif how == "stack":
        versions.stack_id = context.stack_id = lambda: "f" * 16
    elif how == "protocol":
        store._PREFIX += "-other"


def _inject(rank, schedule):
    from compile_once.core.archive import storage
    from compile_once.core.distributed.store import StoreConnection

    steps, dice = itertools.count(), random.Random(f"{schedule.seed}/{rank.index}")

    def step():
        number = next(steps)
        for index, halt in enumerate(schedule.halts):
            if (halt.rank, halt.at) == (rank.index, number):
                rank.signal(f"halted-{index}")
                victim = int((rank.run / "host").read_text()) if halt.victim == STORE else os.getpid()
                if os.path.exists(f"/proc/{victim}"):
                    os.kill(victim, getattr(signal, f"SIG{halt.signal}"))

    def stepping(request):
        return lambda *args, **kwargs: (step(), request(*args, **kwargs))[1]

    for name in ("compare_set", "add", "set", "append", "read", "delete"):
        setattr(StoreConnection, name, stepping(getattr(StoreConnection, name)))
    rank.before_each_compile(step)

    if how := schedule.damage_in_transit.get(rank.index):
        spoil = lambda key, data: (
            DAMAGE[how](data) if key.startswith("blob/") and data and dice.random() < 0.5 else data
        )
        send, receive = StoreConnection.set, StoreConnection.read
        StoreConnection.set = lambda connection, key, value: send(connection, key, spoil(key, value) or b"")
        StoreConnection.read = lambda connection, key: (
            spoil(key, receive(connection, key)) or receive(connection, "a key that is not set")
        )

    if schedule.archive == "dead":
        storage._FileStorage.list = storage._FileStorage.put = lambda *_, **__: threading.Event().wait()

    if code := getattr(errno, schedule.disk_errors.get(rank.index, ""), None):
        folders = (str(rank.folder / "cache"), str(rank.folder / "archive"))

        def fail(event, arguments):
            is_a_write = event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & os.O_CREAT)
            if is_a_write and str(arguments[0]).startswith(folders) and dice.random() < 0.15:
                raise OSError(code, os.strerror(code))

        sys.addaudithook(fail)
