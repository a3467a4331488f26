"""Inductor's graphs return from the archive to the rank that wrote them, for all ranks or none."""

import dataclasses
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import TCPStore

import compile_once
from compile_once.core.archive.graph_vote import GraphVote
from compile_once.core.archive.graph_writer import GraphWriter
from compile_once.core.archive.location import ArchiveLocation
from compile_once.core.distributed.store import RankInfo, StoreClient
from compile_once.core.exchange.worker_env import WorkerEnv
from compile_once.core.reporting.stats import Stats
from compile_once.core.utils.faults import Faults
from rig import inductor, servers
from rig.stack import TORCH

needs_inductor = pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")
NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def training(**settings):
    def scenario(rank):
        from torch._dynamo.utils import counters

        inductor.install(rank)
        with compile_once.activate(**{"cache_dir": rank.run / f"new{rank.node}"} | settings) as job:
            if rank.world > 1:
                rank.init_group()
            with job.barrier("step"):
                weight = torch.ones(128, 2048, requires_grad=True)
                torch.compile(lambda x: (x * 2).tanh().sum(1))(weight).sum().backward()
        hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
        return hits, counters["inductor"]["fxgraph_cache_miss"], len(rank.gpu.timed), inductor.winners()

    return scenario


@pytest.mark.inductor_imported
@needs_inductor
def test_a_compiled_job_on_new_nodes_lowers_compiles_and_tunes_nothing(cluster):
    job = training(archive=cluster.folder / "archive")
    first = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS)
    files = lambda: sorted(path for path in (cluster.folder / "archive").rglob("*") if path.is_file())
    written = files()
    assert first[0][1] + first[1][1] == 2 and first[0][2] + first[1][2]  # Graphs lowered, and configs timed.
    assert first.compiles and len(written) <= 3 + 2 * 2
    for node in range(2):
        shutil.rmtree(cluster.folder / f"run0/new{node}")

    second = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS)
    assert not second.compiles and not first.warnings + second.warnings
    assert [value[:3] for value in second] == [((1, 2), 0, 0)] * 2
    assert second[0][3] == second[1][3] == first[0][3]
    assert files() == written and not list(cluster.folder.glob("run0/new*"))


@pytest.mark.inductor_imported
@needs_inductor
@pytest.mark.any_stack
@servers.needs_redis
def test_inductors_redis_cache_keeps_working(cluster):
    with servers.redis(cluster.folder) as port:
        variables = NO_WORKERS | {"TORCHINDUCTOR_REDIS_HOST": "127.0.0.1", "TORCHINDUCTOR_REDIS_PORT": str(port)}

        def scenario(rank):
            sys.modules["torch._inductor.config"].fx_graph_remote_cache = True
            return training()(rank)

        assert [cluster.run(scenario, env=variables)[0][1] for _ in range(2)] == [2, 0]


class Jobs:
    """Jobs whose ranks are threads, on a real store and archive. A rank's graphs are made-up files."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def run(self, graphs, nodes=2, *, ends=True, absent=(), timeout_s=60):
        """`graphs` has how many each rank uses. Gives the contents that came back to each."""
        self.count += 1
        server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        together = threading.Barrier(len(graphs) - len(absent), timeout=100)
        settings = compile_once.Settings(archive="given", archive_timeout_s=timeout_s)
        worker_env = WorkerEnv(dataclasses.asdict(settings), "0" * 16, "", "", 0, {}, str(self.folder / "archive"))

        def work(rank):
            client = StoreClient(RankInfo("127.0.0.1", server.port, rank, len(graphs)), 60)
            node = self.folder / f"job{self.count}-{rank * nodes // len(graphs)}"
            location = ArchiveLocation(dataclasses.replace(worker_env, root=str(node)), Faults(strict=True), Stats())
            writer = GraphWriter(location, rank, len(graphs), GraphVote(client, "job"))
            restored = writer.take_restored()
            for number in range(graphs[rank]):
                file = f"fxgraph/{number}/graph"
                data = restored.get(file, f"{number} of {rank}".encode())
                writer.record(file, data, f"fxgraph/{number}", written=file not in restored)
            client.call(lambda _: None)
            together.wait()
            writer.flush(final=ends)
            together.wait()
            writer.close()
            client.close()
            return sorted(data.decode() for data in restored.values())

        with ThreadPoolExecutor(len(graphs)) as pool:
            return list(pool.map(work, [rank for rank in range(len(graphs)) if rank not in absent]))

    def packs(self):
        return sorted((self.folder / "archive").rglob("*.pack"), key=lambda path: path.name.split(".")[1])


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


def own(graphs):
    return [[f"{number} of {rank}" for number in range(count)] for rank, count in enumerate(graphs)]


@pytest.mark.any_stack
class TestGenerations:
    def test_each_rank_gets_its_own_on_any_layout_and_another_world_size_gets_none(self, jobs):
        jobs.run([2] * 4)
        assert [path.name.split(".")[1:3] for path in jobs.packs()] == [["r0-1", "g2"], ["r2-3", "g2"]]
        assert jobs.run([2] * 4, nodes=4) == own([2] * 4)
        assert len(jobs.packs()) == 2
        assert jobs.run([2] * 2) == [[]] * 2

    @pytest.mark.parametrize("fault", ["deleted", "damaged", "foreign"])
    def test_one_bad_pack_leaves_all_ranks_without_and_the_next_job_has_all(self, jobs, fault):
        jobs.run([2] * 4)
        pack = jobs.packs()[1]
        if fault == "damaged":
            pack.write_bytes(pack.read_bytes()[:-12] + bytes(12))
        else:
            pack.unlink() if fault == "deleted" else pack.chmod(0o666)
        assert jobs.run([2] * 4) == [[]] * 4
        assert jobs.run([2] * 4) == own([2] * 4)

    def test_a_rank_that_does_not_vote_leaves_the_others_without(self, jobs):
        jobs.run([1] * 3)
        assert jobs.run([1] * 3, absent=[2], timeout_s=0.5) == [[]] * 2

    @pytest.mark.parametrize(
        ("graphs", "ends", "comes_back"),
        [
            ([2, 2, 2, 2], False, True),
            ([2, 2, 1, 1], False, False),
            ([2, 1, 2, 2], False, False),
            ([3, 1, 0, 2], True, True),
        ],
    )
    def test_a_killed_jobs_graphs_return_only_if_its_ranks_had_got_equally_far(self, jobs, graphs, ends, comes_back):
        jobs.run(graphs, ends=ends)
        assert jobs.run(graphs) == (own(graphs) if comes_back else [[]] * 4)

    def test_one_stage_that_learns_makes_all_write(self, jobs):
        jobs.run([1, 1])
        jobs.run([1, 2])
        assert jobs.run([1, 2]) == own([1, 2])

    def test_other_arguments_share_graphs_and_another_script_does_not(self, jobs, monkeypatch):
        monkeypatch.setattr(sys, "argv", ["/a/train.py", "--seed=1"])
        jobs.run([1, 1])
        monkeypatch.setattr(sys, "argv", ["/b/train.py", "--seed=2"])
        assert jobs.run([1, 1]) == own([1, 1])
        monkeypatch.setattr(sys, "argv", ["/b/other.py"])
        assert jobs.run([0, 0]) == [[]] * 2
