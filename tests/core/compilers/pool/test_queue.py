"""The compile queue and its board, on a real store. Ranks are threads, and a task only records who ran it."""

import contextlib
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import TCPStore

from compile_once.core.compilers.pool.board import Board, Runner
from compile_once.core.compilers.pool.queue import CompileQueue, Priority
from compile_once.core.distributed.blobs import CHUNK_BYTES
from compile_once.core.distributed.store import RankInfo, StoreClient
from compile_once.core.entries import Peers
from compile_once.core.exchange.task_board import TaskBoard
from compile_once.core.recorder.stats import Stats
from compile_once.core.utils.faults import Faults
from rig.exchange import Member
from rig.ranks import wait_until
from rig.store import store_client

pytestmark = pytest.mark.any_stack
ON_THE_BOARD = [Priority.NOW, Priority.GRAPH, Priority.EARLY_GRAPH, Priority.GUESS]


class Job(contextlib.ExitStack):
    def __init__(self, folder, ranks, *, share_work=True):
        super().__init__()
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.ran, self.before = [], lambda rank, task: None
        self.ranks = [self._rank(folder, index, ranks, share_work) for index in range(ranks)]

    def _rank(self, folder, index, ranks, share_work):
        member = Member(StoreClient(RankInfo("127.0.0.1", self.server.port, index, ranks), 5), folder / str(index))
        self.callback(member.leave)
        queue = CompileQueue(member.peers, member.stats, member.faults)
        board = Board(queue, member.peers, member.faults, share_work=share_work)
        self.callback(wait_until, lambda: not board._task or board._task.has_ended)

        def run(task):
            self.before(index, task)
            self.ran.append((index, task))

        runner = Runner(run, None, limit=1)
        return SimpleNamespace(
            client=member.client,
            helping=lambda: board.open(runner, is_idle=True),
            lowering=lambda: board.open(runner, is_idle=False),
            post=lambda tasks, priority=Priority.GRAPH: board.post(runner, tasks, str, priority),
            finish=lambda batches: board.finish(runner, batches, lambda: None),
        )


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(0, 6)), max_size=4), st.booleans())
def test_each_task_runs_once_whichever_ranks_post_it(tmp_path_factory, batches, has_helper):
    with Job(tmp_path_factory.mktemp("queue"), 4) as job, contextlib.ExitStack() as helping:
        if has_helper:
            helping.enter_context(job.ranks[3].helping())
        work = [[f"{number}.{task}" for task in range(size)] for number, (_, size) in enumerate(batches)]

        def post_and_finish(index):
            posted = [
                job.ranks[index].post(tasks) for tasks, (ranks, _) in zip(work, batches, strict=True) if index in ranks
            ]
            for each in posted:
                job.ranks[index].finish(each)

        threads = [threading.Thread(target=post_and_finish, args=(index,)) for index in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        expected = Counter(task for tasks in work for task in tasks)
        wait_until(lambda: len(job.ran) >= expected.total(), 20)
    assert Counter(task for _, task in job.ran) == expected


def test_an_idle_rank_takes_what_is_needed_first_and_one_that_is_lowering_takes_nothing(tmp_path):
    with Job(tmp_path, 2) as job, job.ranks[0].lowering():
        for priority in reversed(ON_THE_BOARD):
            job.ranks[0].post([priority.name], priority)
        wait_until(lambda: job.ranks[0].client.add("0/tasks//last", 0) == len(ON_THE_BOARD), 20)
        with job.ranks[1].helping():
            wait_until(lambda: len(job.ran) == len(ON_THE_BOARD), 20)
    assert job.ran == [(1, priority.name) for priority in ON_THE_BOARD]


@pytest.mark.parametrize("why", ["the store is lost", "share_work=False"])
def test_a_rank_finishes_its_batch_alone(tmp_path, why):
    with Job(tmp_path, 2, share_work=why != "share_work=False") as job:
        if why == "the store is lost":
            job.before = lambda *_: setattr(job.ranks[1].client, "lost", "is gone")
        with job.ranks[0].helping() if why == "share_work=False" else contextlib.nullcontext():
            job.ranks[1].finish(job.ranks[1].post(list("abc")))
    assert job.ran == [(1, task) for task in "abc"]


def test_a_queue_that_keeps_failing_keeps_no_rank_waiting():
    def fail():
        raise ValueError("a fault of ours")

    membership = SimpleNamespace(rank=0, claims=fail, wait_timeout_s=lambda: 10_000)
    peers, ran = Peers(membership, Stats(), faults := Faults(strict=False)), []
    board = Board(CompileQueue(peers, Stats(), faults), peers, faults, share_work=True)
    runner = Runner(ran.append, None, limit=1)
    board.finish(runner, board.post(runner, ["a"], str, Priority.NOW), lambda: None)
    assert ran == ["a"]


@settings(max_examples=25)
@given(st.lists(st.lists(st.text(), max_size=3), max_size=8), st.sets(st.integers(0, 3)))
def test_the_board_gives_back_its_newest_batches_and_leaves_out_damaged_ones(batches, damaged):
    with store_client(timeout_s=5) as client:
        poster, reader = (TaskBoard(client, "board", 4 * CHUNK_BYTES) for _ in range(2))
        posted = [(str(number), number % 4, tasks) for number, tasks in enumerate(batches, 1)]
        for batch in posted:
            poster.post(*batch)
        for slot in damaged:
            client.set(f"board/slot/{slot}", client.read(f"board/slot/{slot}")[:9] + b"?")
        assert reader.read_new() == [batch for batch in posted[-4:] if batch[1] not in damaged]
        assert not reader.read_new()
