"""Jobs of one rank on each node, joined by a real TCPStore and gloo.

A new process costs the guest many times what a job does, so a rank serves job after job. Each job has an activation and
a process group of its own, and starts with nothing in memory or on the node's disk.
"""

import itertools
import logging
import multiprocessing
import os
import shutil
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist

import compile_once

from . import nodes, replay, work
from .plan import NODES

TIMEOUT_S = 400

_FORKS = multiprocessing.get_context("fork")
_ports = itertools.count(20_000)


@dataclass
class Result:
    error: str | None = None
    compiled: list = field(default_factory=list)
    loaded: set = field(default_factory=set)
    warnings: list = field(default_factory=list)
    is_lost: bool = False


class Ranks:
    def __init__(self):
        self._ranks = []

    def run(self, target, mode, home, **settings):
        """Gives the result of each rank."""
        self._ranks = self._ranks or [_start(rank) for rank in range(NODES)]
        order = target, mode, home, next(_ports), settings
        for _, pipe in self._ranks:
            pipe.send(order)
        deadline = time.monotonic() + TIMEOUT_S
        results = [_receive(process, pipe, deadline) for process, pipe in self._ranks]
        if any(result.is_lost for result in results):
            self.stop()
        return results

    def stop(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []


def _start(rank):
    ours, theirs = _FORKS.Pipe()
    (process := _FORKS.Process(target=_serve, args=(rank, theirs))).start()
    theirs.close()
    return process, ours


def _receive(process, pipe, deadline):
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        return Result(f"still running after {TIMEOUT_S} s", is_lost=True)
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return Result(f"exit code {process.exitcode}", is_lost=True)


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        # That one counts what is left of the stock jobs that this process has served.
        if "compiled before activation" not in record.getMessage():
            self.lines.append(record.getMessage())


def _serve(rank, pipe):
    nodes.enter(rank)
    disk = nodes.LOCAL / "tmp"
    os.environ.update(TMPDIR=str(disk), GLOO_SOCKET_IFNAME="eth0")
    tempfile.tempdir = None
    logging.getLogger("compile_once").addHandler(warnings := _Warnings())
    logging.getLogger("compile_once").propagate = False
    while True:
        target, mode, home, port, settings = pipe.recv()
        shutil.rmtree(disk, ignore_errors=True)
        disk.mkdir()
        work.begin(target, home)
        result = Result()
        warnings.lines = result.warnings
        try:
            result.error = _job(rank, mode, port, settings)
        except Exception:
            result.error, result.is_lost = traceback.format_exc(), True
        result.compiled, result.loaded = replay.compiled, set(work.gpu.loaded)
        pipe.send(result)


def _job(rank, mode, port, settings):
    """A rank whose work fails still meets the others, so that all are ready for the next job."""
    error = None
    with compile_once.activate(strict=True, **settings) as job:
        address = f"tcp://{nodes.FIRST_NODE}:{port}"
        dist.init_process_group("gloo", address, timedelta(seconds=TIMEOUT_S), world_size=NODES, rank=rank)
        try:
            with job.barrier("step"):
                work.run(mode)
        except Exception:
            error = traceback.format_exc()
        dist.barrier()
    dist.destroy_process_group()
    return error
