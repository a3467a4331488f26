"""A real store on loopback, for tests that need only one client of it."""

import contextlib

from torch.distributed import TCPStore

from compile_once.core.distributed.store import RankInfo, StoreClient


@contextlib.contextmanager
def store_client(timeout_s):
    """The client of rank 0 of 2, on a new store that lasts for the block."""
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with contextlib.closing(StoreClient(RankInfo("127.0.0.1", server.port, 0, 2), timeout_s)) as client:
        yield client
