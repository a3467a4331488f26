"""Runs a function on several ranks, each a real process, spread over "nodes" that have cache folders of their own."""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections import Counter, deque
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import cloudpickle

import compile_log

_FORKS = multiprocessing.get_context("forkserver")
_ours = itertools.count()
_reservations = deque()


@functools.cache
def _fork_server(preload, variables):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([preload])
    # Before Python 3.12 the server is not told `sys.path`, and skips in silence what it cannot import.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), **dict(variables)):
        server.ensure_running()
    return server


def free_port():
    """Below the range that the kernel hands out by itself, so that no other connection takes it before it is used.

    A local socket named after the port keeps other test processes from choosing it meanwhile.
    """
    while len(_reservations) > 20:
        _reservations.popleft().close()
    while True:
        port = 10_000 + (os.getpid() * 97 + next(_ours)) % 20_000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            _reservations.append(socket.create_server(f"\0compile-once-tests-{port}", family=socket.AF_UNIX))
            return port


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(0.01)


class Rank:
    """What a scenario is given."""

    def __init__(self, index, world, nodes, folder, run, port):
        self.index, self.world, self.folder, self.run, self.port = index, world, folder, run, port
        self.node = index * nodes // world
        self.cache = folder / f"node{self.node}"
        self.gpu = None

    def init_group(self, timeout_s=300):
        """Returns once every rank has its group. Until then a node with a filled cache may not have listed it."""
        import torch.distributed as dist

        address = f"tcp://127.0.0.1:{self.port}"
        limit = timedelta(seconds=timeout_s)
        self.meet("init")
        dist.init_process_group("gloo", address, limit, world_size=self.world, rank=self.index)
        self.meet("has-group")

    def export_variables(self):
        """As a launcher would."""
        numbers = {"RANK": self.index, "LOCAL_RANK": self.index, "GROUP_RANK": 0, "NODE_RANK": 0}
        numbers |= {"WORLD_SIZE": self.world, "LOCAL_WORLD_SIZE": self.world, "MASTER_PORT": self.port}
        os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR="127.0.0.1")

    def signal(self, name):
        (self.run / f"signal-{name}").touch()

    def wait_for(self, name):
        wait_until((self.run / f"signal-{name}").exists)

    def meet(self, name):
        """A barrier that owes nothing to the store or the library."""
        self.signal(f"{name}-{self.index}")
        for index in range(self.world):
            self.wait_for(f"{name}-{index}")

    def before_each_compile(self, action):
        """Call `action` in the compiler's last stage, where the claim is held."""

        def hook(stage, _, args, kwargs):
            action()
            return stage(*args, **kwargs)

        compile_log.around_last_stage(hook)


@dataclass
class Outcome:
    values: list
    logs: list
    compiles: list
    links: list
    output: str

    def __iter__(self):
        return iter(self.values)

    def __getitem__(self, rank):
        return self.values[rank]

    @property
    def log(self):
        return "\n".join(itertools.chain(*self.logs))

    @property
    def warnings(self):
        return [line for line in itertools.chain(*self.logs) if line.startswith("WARNING")]

    @property
    def compilers(self):
        return Counter(each.rank for each in self.compiles)

    def agree(self):
        return all(value == self.values[0] for value in self.values)

    def assert_compiled_once(self, kernels=None):
        repeats = {key: n for key, n in Counter((each.name, each.key) for each in self.compiles).items() if n > 1}
        assert not repeats
        assert self.compiles if kernels is None else len(self.compiles) == kernels


class Cluster:
    """Its nodes keep their caches from one run to the next."""

    def __init__(self, folder, libcuda, preload="rig.preload", **at_start):
        """`at_start` has the variables that must be set before the ranks' Python starts."""
        self.folder, self._libcuda, self._server = folder, libcuda, (preload, tuple(at_start.items()))
        self._runs = 0  # Scenarios pickle the cluster, and from Python 3.14 an `itertools.count` does not pickle.

    def run(self, scenario, ranks=1, nodes=1, *, may_die=(), stand_in=True, env=None, timeout_s=200):
        """Ranks in `may_die` are not waited for, and give `None` if they did not finish."""
        (run := self.folder / f"run{self._runs}").mkdir()
        self._runs += 1
        connect = _fork_server(*self._server).connect_to_new_process
        port = free_port()
        variables = self.variables(run) | (env or {})
        if not stand_in:
            del variables["TRITON_LIBCUDA_PATH"]
        all_ranks = [Rank(index, ranks, nodes, self.folder, run, port) for index in range(ranks)]
        work = cloudpickle.dumps(scenario)
        processes = [_FORKS.Process(target=_main, args=(work, rank, variables, stand_in)) for rank in all_ranks]
        try:
            with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
                for process in processes:
                    process.start()
            _await([process for index, process in enumerate(processes) if index not in may_die], timeout_s)
        finally:
            codes = [process.exitcode for process in processes]
            for process in filter(lambda each: each.pid, processes):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        output = "".join(f"--- rank {index}\n{_text(run / f'output{index}')}" for index in range(ranks))
        print(output)
        assert all(code == 0 for index, code in enumerate(codes) if index not in may_die), f"exit codes {codes}"
        results = [run / f"result{index}" for index in range(ranks)]
        return Outcome(
            values=[pickle.loads(path.read_bytes()) if path.exists() else None for path in results],
            logs=[_text(run / f"log{index}").splitlines() for index in range(ranks)],
            compiles=compile_log.read(run / "compiles"),
            links=_text(run / "links").splitlines(),
            output=output,
        )

    def variables(self, run):
        """For a job on node 0 that touches no folder but the test's. The C compiler logs what it links."""
        (compiler := run / "cc").write_text('#!/bin/sh\nmd5sum < "$1" >> "$(dirname "$0")/links"\nexec gcc "$@"\n')
        compiler.chmod(0o755)
        (temporary := self.folder / "tmp").mkdir(exist_ok=True)
        return {
            "TRITON_CACHE_DIR": str(self.folder / "node0" / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "node0" / "inductor"),
            "TRITON_LIBCUDA_PATH": str(self._libcuda),
            "TRITON_DEFAULT_FP_FUSION": "1",  # The default. Triton 3.9 warns in every process where it is unset.
            "TMPDIR": str(temporary),
            "CC": str(compiler),
            compile_log.VARIABLE: str(run / "compiles"),
            "COMPILE_ONCE_STRICT": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "RES_OPTIONS": "attempts:0",
        }

    def entries(self, node=0):
        manifests = (self.folder / f"node{node}").glob("triton/*/v1/*/*/compile-once.manifest")
        return sorted(manifest.parent for manifest in manifests)


def _await(processes, timeout_s):
    """Until all have ended, one has failed, or the time is up. Those that hang then print their stacks."""
    deadline = time.monotonic() + timeout_s
    while (alive := [each.sentinel for each in processes if each.exitcode is None]) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes):
            return
        multiprocessing.connection.wait(alive, 1)
    if hanging := [each.pid for each in processes if each.exitcode is None]:
        for pid in hanging:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2)
        time.sleep(1)


def _text(path):
    return path.read_text(errors="replace") if path.exists() else ""


def _let_gloo_finish():
    """Before Python 3.12 a child hangs, on stock too, if it is forked while a thread of gloo's frees a tensor."""
    dist = sys.modules.get("torch.distributed")
    if sys.version_info < (3, 12) and dist and getattr(dist, "is_initialized", bool)():
        time.sleep(0.03)


def _main(work, rank, variables, stand_in):
    import faulthandler
    import tempfile

    os.setsid()
    os.chdir(rank.run)
    with open(f"output{rank.index}", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(before=_let_gloo_finish)
    on_node = {name: value.replace(str(rank.folder / "node0"), str(rank.cache)) for name, value in variables.items()}
    os.environ.update(on_node)
    tempfile.tempdir = None
    for handler in (logging.FileHandler(rank.run / f"log{rank.index}"), logging.StreamHandler()):
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        logging.getLogger("compile_once").addHandler(handler)
    logging.getLogger("compile_once").propagate = False
    try:
        if sys.modules.get("triton", True):
            from . import inductor

            compile_log.install(rank.index, in_worker=inductor.in_worker if stand_in else None)
        if stand_in:
            from .driver import Gpu

            rank.gpu = Gpu(seed=rank.index)
            rank.gpu.install()
        value = cloudpickle.loads(work)(rank)
        (draft := rank.run / f"draft{rank.index}").write_bytes(pickle.dumps(value))
        draft.rename(rank.run / f"result{rank.index}")  # The rank may be killed at any moment.
        code = 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
