"""A cache manager of the user's is obeyed whenever it is set. One that may wait for other ranks is left to stock."""

import importlib
import os
import sys
import textwrap

import psutil
import pytest
import torch
import torch.distributed as dist
import triton

import compile_once
from rig import kernels
from rig.namespaces import mounted
from rig.stack import TRITON, needs_triton_3

DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}
MANAGERS = """
    import os, random, socket, time
    import torch
    import torch.distributed as dist
    from triton.runtime.cache import FileCacheManager

    STORE = None

    class Elsewhere(FileCacheManager):
        def __init__(self, key):
            self.cache_dir = self.lock_path = os.path.join(os.path.dirname(__file__), "theirs", key)
            os.makedirs(self.cache_dir, exist_ok=True)

    class ByRank(FileCacheManager):
        def __init__(self, key):
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else random.random()
            super().__init__(f"{key}-{socket.gethostname()}-{rank}")

    class WritesInTurn(FileCacheManager):
        def put(self, data, filename, binary=True):
            if dist.get_rank() == 0:
                super().put(data, filename, binary)
            dist.barrier()
            return self._make_path(filename)

    def count_in():
        from torch.distributed import reduce
        reduce(None, 0)

    class ThroughHelper(ByRank):
        def get_group(self, filename):
            count_in()

    class Polls(FileCacheManager):
        def get_file(self, filename):
            while not self.has_file(filename):
                time.sleep(1)

    class ThroughStore(FileCacheManager):
        def get_file(self, filename):
            return STORE.get(filename)
"""


@pytest.fixture(autouse=True)
def managers(cluster):
    (cluster.folder / "site_cache.py").write_text(textwrap.dedent(MANAGERS))


def site_cache(rank):
    sys.path.insert(0, str(rank.folder))
    return importlib.import_module("site_cache")


@pytest.mark.parametrize("how", ["variable before", "variable after", "knob after"])
def test_a_manager_is_filled_and_read_and_the_ranks_still_share(cluster, how):
    if how == "knob after" and TRITON < (3, 4):
        pytest.skip("needs triton.knobs")

    def scenario(rank):
        module = site_cache(rank)
        if how == "variable before":
            os.environ["TRITON_CACHE_MANAGER"] = "site_cache:Elsewhere"
        with compile_once.activate(cache_dir=rank.run / f"empty{rank.index}"):
            rank.init_group()
            if how == "variable after":
                os.environ["TRITON_CACHE_MANAGER"] = "site_cache:Elsewhere"
            if how == "knob after":
                triton.knobs.cache.manager_class = module.Elsewhere
            winner = kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            rank.meet("done")
        return winner, bool(rank.gpu.timed)

    outcome = cluster.run(scenario, ranks=2, env=DEFAULTS)
    outcome.assert_compiled_once(2)
    assert outcome[0][0] == outcome[1][0] and outcome[0][1] != outcome[1][1] and not outcome.warnings
    assert [len(list(cluster.folder.glob(f"theirs/*/scale.{kind}"))) for kind in ("cubin", "ptx")] == [2, 2]
    assert not cluster.run(scenario, env=DEFAULTS).compiles


@needs_triton_3
def test_a_manager_that_holds_all_ranks_at_a_barrier_works_as_on_stock_in_the_users_network_folder(cluster):
    def scenario(rank):
        site_cache(rank)
        os.environ["TRITON_CACHE_DIR"] = str(rank.folder / "net")
        os.environ["TMPDIR"] = str(rank.cache)
        rank.cache.mkdir()
        psutil.disk_partitions = mounted((rank.folder / "net", "nfs"))
        with compile_once.activate(archive="off"):
            rank.init_group(timeout_s=60)
            os.environ["TRITON_CACHE_MANAGER"] = "site_cache:WritesInTurn"
            kernels.launch(0)
            kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
            dist.all_reduce(total := torch.ones(1))
        return total.item(), len(rank.gpu.timed)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert outcome.values == [(2, 2)] * 2 and outcome.compilers == {0: 3, 1: 3}
    assert len(list(cluster.folder.glob("net/*/scale.cubin"))) == 3
    assert len(outcome.warnings) == 2 and "WritesInTurn uses barrier" in outcome.warnings[0]


def test_only_a_manager_that_reaches_no_other_rank_is_plain(cluster):
    def scenario(rank):
        from compile_once.core.compilers import user_manager

        site_cache(rank).STORE = dist.HashStore()
        reasons = {}
        for name in ("Elsewhere", "ByRank", "ThroughHelper", "Polls", "ThroughStore", "Missing"):
            os.environ["TRITON_CACHE_MANAGER"] = f"site_cache:{name}"
            reasons[name] = user_manager.why_not_plain()
        return reasons

    reasons = cluster.run(scenario)[0]
    assert reasons["Elsewhere"] is None and reasons["ByRank"] is None
    expected = {"ThroughHelper": "reduce", "Polls": "sleep", "ThroughStore": "HashStore", "Missing": "cannot be loaded"}
    for name, word in expected.items():
        assert word in reasons[name]
