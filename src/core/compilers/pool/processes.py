"""A rank's side of its compile workers: starts their server, and opens a connection for each compile."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from ...errors import CompileOnceError
from ...utils.signals import suppress

_CHECKS_PER_SAMPLE = 4  # A process that we wait for has stopped if it uses no CPU between two samples.
_SEND_S = 10  # A large module blocks its sender until the worker reads it.
_STOP_S = 5.0
_CHECK_S = 0.5
_MAX_STARTS = 3
# Unlike multiprocessing's start, this does not import the user's script again.
_PROGRAM = f"""import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from {__package__} import server
server.main(*arguments)"""


class WorkerStoppedError(OSError):
    """The process is frozen or deadlocked."""


class Worker:
    """The rank's end of the connection to one worker."""

    def __init__(self, connected: socket.socket, pid: int, is_closed: Callable[[], bool]) -> None:
        self.pid = pid  # Of the process that is to answer. At first that is the server.
        self._socket, self._is_closed = connected, is_closed
        self._connection = Connection(os.dup(connected.fileno()))
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_S, 0))

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except BlockingIOError:
            raise WorkerStoppedError(f"process {self.pid} does not read") from None

    def receive(self) -> Any:
        """Raises `EOFError` if the worker has ended, and `WorkerStoppedError` if it makes no progress."""
        cpu_s, checks = None, 0  # Checks are counted and not seconds, since the whole job may have been suspended.
        while not self._connection.poll(_CHECK_S):
            if self._is_closed():
                raise EOFError
            checks += 1
            if checks % _CHECKS_PER_SAMPLE == 0:
                before, cpu_s = cpu_s, _cpu_s_if_idle(self.pid)
                if cpu_s is not None and cpu_s == before:
                    raise WorkerStoppedError(f"process {self.pid} has stopped")
        return self._connection.recv()

    def end(self) -> None:
        """The server then kills the worker, in mid-compile if need be."""
        _hang_up(self._socket)
        self._connection.close()


class WorkerProcesses:
    """Each compile gets a process of its own, so one that is stopped or crashes leaves nothing behind."""

    def __init__(self, folder: Path, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._folder = folder
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starts = 0
        self._closed = False
        self._open: set[tuple[int, object]] = set()

    @property
    def running(self) -> int:
        return len({thread for thread, _ in self._open.copy()})

    @contextlib.contextmanager
    def worker(self, setup: Any) -> Iterator[Worker]:
        """A worker that has accepted `setup`. It is ended with the block."""
        with contextlib.ExitStack() as stack:
            use = threading.get_ident(), stack
            stack.callback(self._open.discard, use)
            self._open.add(use)
            for tries_left in reversed(range(_MAX_STARTS)):
                worker = self._fork(setup)
                stack.callback(worker.end)
                try:
                    worker.pid = worker.receive()
                    worker.send(setup)
                    refusal = worker.receive()
                    break
                except (WorkerStoppedError, EOFError, ConnectionError):
                    worker.end()
                    self._kill_if_server(worker.pid)
                    if not tries_left:
                        raise
            if refusal:
                raise CompileOnceError(refusal)
            yield worker

    def _fork(self, setup: Any) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs, self._lock, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            for each in (ours, theirs):
                each.setblocking(True)  # The program may have set a default timeout.
            process, requests = self._running_server(setup)
            socket.send_fds(requests, [b"."], [theirs.fileno()])
            on_error.pop_all()
        return Worker(ours, process.pid, lambda: self._closed)

    def _kill_if_server(self, pid: int) -> None:
        with self._lock:
            if self._server and self._server[0].pid == pid and not self._closed:
                self._server[0].kill()
                self._stop_server()

    def close(self) -> None:
        with self._lock:
            self._closed, self.is_enabled = True, False
            self._stop_server()

    def _running_server(self, setup: Any) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        if self._closed:
            raise EOFError
        if self._server and self._server[0].poll() is None:
            return self._server
        self._stop_server()
        if (starts := self._starts + 1) > _MAX_STARTS:
            raise CompileOnceError(f"the process that starts them has ended {_MAX_STARTS} times")
        self._starts = starts
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            for each in (ours, theirs):
                each.setblocking(True)
            arguments = [list(map(str, sys.path)), theirs.fileno(), os.getpid(), str(self._folder)]
            command = [sys.executable, "-c", _PROGRAM, json.dumps(arguments)]
            with Connection(os.dup(ours.fileno())) as connection:
                connection.send((setup.target, setup.options))
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours
            on_error.pop_all()
        return self._server

    def _stop_server(self) -> None:
        if self._server:
            (process, requests), self._server = self._server, None
            _hang_up(requests)
            try:
                process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                process.kill()


def _cpu_s_if_idle(pid: int) -> float | None:
    """The CPU seconds of a process and its children, such as `ptxas`. `None` if one waits for a CPU or a disk."""
    busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    with suppress(psutil.Error):  # One of them has just ended.
        process = psutil.Process(pid)
        if process.status() not in busy:  # Finding its children reads all of `/proc`.
            family = [process, *process.children(recursive=True)]
            if not any(each.status() in busy for each in family):
                return float(sum(sum(each.cpu_times()[:2]) for each in family))
    return None


def _hang_up(connected: socket.socket) -> None:
    """Closing is not enough, as a forked child of the rank may hold a copy."""
    with connected, suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
