"""A rank's side of its compile workers: starts their server, and opens a connection for each compile."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import CompileOnceError
from ...utils.signals import suppress

_START_S = 30.0
_STOP_S = 5.0
_CHECK_S = 0.5
_MAX_STARTS = 3
# Unlike multiprocessing's start, this does not import the user's script again.
_PROGRAM = f"""import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from {__package__} import server
server.main(*arguments)"""


class WorkerProcesses:
    """Each compile gets a process of its own, so one that is stopped or crashes leaves nothing behind."""

    def __init__(self, folder: Path, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._folder = folder
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starts = 0
        self._closed = False
        self._open: set[socket.socket] = set()

    @property
    def running(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def worker(self, setup: Any) -> Iterator[Connection]:
        """A worker that has accepted `setup`. It is killed at the end of the block, in mid-compile if need be."""
        ours, theirs = socket.socketpair()
        for each in (ours, theirs):
            each.setblocking(True)  # The program may have set a default timeout.
        try:
            with theirs, self._lock:
                socket.send_fds(self._requests(setup), [b"."], [theirs.fileno()])
                self._open.add(ours)
            with Connection(os.dup(ours.fileno())) as connection:
                connection.send(setup)
                if refusal := self.receive(connection, _START_S):
                    raise CompileOnceError(refusal)
                yield connection
        finally:
            self._open.discard(ours)
            _hang_up(ours)

    def receive(self, connection: Connection, timeout_s: float = float("inf")) -> Any:
        """Raises `EOFError` if the worker has ended. Those who wait for a compile have their own deadline."""
        started = time.monotonic()
        while not connection.poll(_CHECK_S):
            if self._closed:
                raise EOFError
            if time.monotonic() - started > timeout_s:
                raise TimeoutError(f"it did not answer within {timeout_s:g} s")
        return connection.recv()

    def close(self) -> None:
        with self._lock:
            self._closed, self.is_enabled = True, False
            self._stop_server()

    def _requests(self, setup: Any) -> socket.socket:
        if self._closed:
            raise EOFError
        if self._server and self._server[0].poll() is None:
            return self._server[1]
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
        return ours

    def _stop_server(self) -> None:
        if self._server:
            (process, requests), self._server = self._server, None
            _hang_up(requests)
            try:
                process.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                process.kill()


def _hang_up(connected: socket.socket) -> None:
    """Closing is not enough, as a forked child of the rank may hold a copy."""
    with connected, suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
