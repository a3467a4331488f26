"""A loader's workers can use fsspec beside an archive at a URL."""

import os
import sys
import threading
from unittest import mock

import pytest
import torch

import compile_once
from rig.ranks import wait_until

pytestmark = pytest.mark.any_stack

CLIENT = """
import threading
from fsspec.asyn import AsyncFileSystem

imported_on = threading.current_thread()
listed = threading.Event()

class Client(AsyncFileSystem):
    async def _ls(self, path, **options):
        listed.set()
        return []

    async def _cat_file(self, path, **options):
        return path.encode()
"""


def test_a_forked_worker_reads_during_and_after_the_job(cluster):
    (cluster.folder / "client.py").write_text(CLIENT)

    def scenario(rank):
        import fsspec

        # As up to fsspec 2025.3.0, which does nothing at a fork.
        sys.modules.pop("fsspec.asyn", None)
        with mock.patch.object(os, "register_at_fork"):
            __import__("fsspec.asyn")
        sys.path.append(str(rank.folder))
        fsspec.register_implementation("client", "client.Client")

        def load():
            read = lambda names: fsspec.filesystem("client").cat_file(names[0])
            return list(torch.utils.data.DataLoader(["a", "b"], num_workers=1, collate_fn=read, timeout=30))

        with compile_once.activate(archive="client://bucket/kernels"):
            wait_until(lambda: hasattr(sys.modules.get("client"), "Client"))
            wait_until(sys.modules["client"].listed.is_set)
            during = load()
        return during, load(), sys.modules["client"].imported_on is threading.main_thread()

    assert cluster.run(scenario, env={"COMPILE_ONCE_STRICT": "0"})[0] == ([b"a", b"b"], [b"a", b"b"], True)
