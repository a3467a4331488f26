"""The process that forks a rank's compile workers, one for each compile, and that ends them.

The rank sends it one end of a socket for each compile. It imports Triton but not torch, and has one thread, so a fork
takes milliseconds and is safe. Only this process signals a worker, and only before reaping it, so no id is stale.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import tempfile
import traceback
from multiprocessing.connection import Connection

from . import worker

_CHECK_MS = 200
# A scheduler sends these to all of a job's processes, and the rank may go on to save a checkpoint.
_MEANT_FOR_THE_RANK = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Worker:
    """A forked process, with a process group and a temporary folder that also hold what `ptxas` adds."""

    def __init__(self, descriptor: int, parent_folder: str, others: list[socket.socket]) -> None:
        self.socket = socket.socket(fileno=descriptor)
        os.makedirs(parent_folder, exist_ok=True)  # The cache may have been deleted.
        self._folder = tempfile.mkdtemp(prefix="worker-", dir=parent_folder)
        self.has_ended, held_by_worker = os.pipe()  # Readable once the worker's end is closed.
        self._pid = os.fork()
        if not self._pid:
            try:
                self._run(others)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(held_by_worker)
        with contextlib.suppress(OSError), Connection(os.dup(descriptor)) as connection:
            connection.send(self._pid)  # The worker itself says nothing until the rank has answered this.

    def end(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):  # It had yet to make its group.
            os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self.has_ended)
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, others: list[socket.socket]) -> None:
        os.setpgid(0, 0)
        for other in others:
            other.close()
        tempfile.tempdir = self._folder
        with contextlib.suppress(EOFError, ConnectionError):
            worker.serve(Connection(self.socket.detach()))


def main(descriptor: int, rank_pid: int, folder: str) -> None:
    os.setpgid(0, 0)  # So that it outlives a signal to the rank's group for long enough to end the workers.
    for number in _MEANT_FOR_THE_RANK:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The rank may ignore it, and no child could then be reaped.
    requests = socket.socket(fileno=descriptor)
    workers: list[_Worker] = []
    try:
        worker.prepare(Connection(os.dup(descriptor)))
        # The socket alone would not tell: a killed rank's DataLoader workers hold copies of it.
        while os.getppid() == rank_pid and _serve(requests, workers, folder):
            pass
    finally:
        for each in workers:
            each.end()


def _serve(requests: socket.socket, workers: list[_Worker], folder: str) -> bool:
    """End the workers that have finished or that the rank has hung up on, and start one. False if the rank closed."""
    poll = select.poll()
    poll.register(requests, select.POLLIN)
    for each in workers:
        poll.register(each.socket, select.POLLRDHUP)
        poll.register(each.has_ended, select.POLLIN)
    ready = dict(poll.poll(_CHECK_MS))
    for each in [each for each in workers if each.socket.fileno() in ready or each.has_ended in ready]:
        workers.remove(each)
        each.end()
    if requests.fileno() in ready:
        if not (descriptors := socket.recv_fds(requests, 1, 1)[1]):
            return False
        workers.append(_Worker(descriptors[0], folder, [requests, *(each.socket for each in workers)]))
    return True
