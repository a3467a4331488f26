"""What the report says of a start. Compiles and timings are held up by a known time, so that their share is known."""

import os
import runpy
import shutil
import signal
import sys
import time

import pytest
import torch

import compile_once
from compile_once import Figures, LateCompile, Settings, Start
from compile_once.core.reporting import publisher, start_clock
from compile_once.core.reporting.advice import advice_for
from compile_once.core.reporting.report_file import SavedReport
from rig import inductor, kernels, programs
from rig.ranks import wait_until
from rig.stack import TORCH

HELD_S = 1.0


@pytest.mark.any_stack
def test_a_start_is_split_into_wall_seconds_that_add_up(cluster):
    def scenario(rank):
        rank.before_each_compile(lambda: time.sleep(HELD_S))
        rank.gpu.milliseconds = lambda launch: time.sleep(HELD_S / 2) or 1.0
        began = time.monotonic()
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            time.sleep(HELD_S)
            with job.barrier("train"):
                kernels.launch(0)
                kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
            watch_s = time.monotonic() - began
            with job.barrier("eval"):
                pass
            return job.report().ranks[rank.index], watch_s, str(job.report())

    outcome = cluster.run(scenario, ranks=2)
    for figures, watch_s, _ in outcome:
        train, evaluation = figures.starts
        assert (train.phase, evaluation.phase, evaluation.working_s) == ("train", "eval", 0)
        assert train.working_s + train.waiting_s + HELD_S / 2 < train.wall_s < watch_s
        assert figures.waited_s < watch_s
    builder, waiter = (figures.starts[0] for figures, *_ in outcome)
    assert builder.compiling_s > HELD_S and builder.timing_s > HELD_S / 2
    assert waiter.waiting_s > 1.5 * HELD_S and not waiter.timing_s
    assert "tracing_s  lowering_s  compiling_s  timing_s  waiting_s  rest_s" in outcome[0][2]
    assert "barrier 'train' done after " in outcome.log


@pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")
def test_tracing_lowering_graph_hits_recompiles_and_an_eager_function_are_reported_with_no_scope(cluster):
    def scenario(rank):
        inductor.install(rank)
        sys.modules["torch._dynamo.config"].recompile_limit = 2
        with compile_once.activate() as job:
            for size in (8, 9, 10, 11):
                torch.compile(inductor.doubled, dynamic=False)(torch.ones(size))
        return job.report().total

    first, again = (cluster.run(scenario, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"}) for _ in range(2))
    (start,) = first[0].starts
    assert start.phase == "start-up" and start.tracing_s and start.lowering_s and start.compiling_s
    assert (first[0].graph_hits, again[0].graph_hits, first[0].recompiles) == (0, 2, 2)
    assert "'doubled'" in first[0].eager[0] and "hit Dynamo's recompile limit, and now runs eagerly" in first.log
    assert "next, mark the sizes that vary in 'doubled'" in first.log


@pytest.mark.any_stack
def test_importing_the_compilers_is_not_their_work(cluster):
    script = """if True:
        import torch, compile_once
        with compile_once.activate() as job:
            torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)  # This imports Dynamo and Inductor.
            import triton.testing
            print("starts:", job.report().total.starts)
    """
    printed = programs.run(cluster, sys.executable, "-c", script)
    assert "starts: ()" in printed and "nothing was compiled" in printed


@pytest.mark.any_stack
def test_a_compile_during_the_import_of_a_users_module_counts(cluster):
    def scenario(rank):
        rank.before_each_compile(lambda: time.sleep(HELD_S))
        (path := rank.run / "compiles_on_import.py").write_text("from rig import kernels\nkernels.launch(0)\n")
        with compile_once.activate() as job:
            runpy.run_path(str(path))
            return job.report().total.starts

    (start,) = cluster.run(scenario)[0]
    assert start.compiling_s > HELD_S / 2


@pytest.mark.any_stack
def test_a_job_that_is_killed_has_logged_its_summary_and_kept_its_file_current(cluster):
    def scenario(rank):
        def compiled():
            return SavedReport.read(file).report.total.compiled if file.exists() else 0

        start_clock.SETTLED_S, publisher._ASK_EVERY_S = 0.5, 0.5
        compile_once.activate(report_file=(file := cluster.folder / "report.json"), leader_grace_s=0)
        rank.init_group()
        kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
        wait_until(lambda: compiled() == 2 and "2 kernels compiled" in (rank.run / "log0").read_text())
        rank.meet("settled")
        if rank.index:
            kernels.launch(7)
        wait_until(lambda: compiled() == 3)
        rank.meet("updated")
        if not rank.index:
            rank.signal("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        rank.wait_for("killed")

    outcome = cluster.run(scenario, ranks=2, may_die=[0])
    events = [event for each in SavedReport.read(cluster.folder / "report.json").events.values() for event in each]
    configs = sorted(event.config.partition(",")[0] for event in events if event.what == "compiled")
    assert configs in (["", "BLOCK=32", "BLOCK=64"], ["", "", ""])  # Triton 2.3 compiles candidates as it times them.
    assert outcome.log.count("kernels compiled") == 1


@pytest.mark.any_stack
def test_a_barrier_that_holds_a_whole_epoch_gets_summaries_but_no_more_than_three(cluster):
    def scenario(rank):
        def saved():
            return SavedReport.read(file).report.total.compiled if file.exists() else 0

        start_clock.SETTLED_S, start_clock._SETTLED_IN_SCOPE_S = 3600, 0.1
        with compile_once.activate(report_file=(file := cluster.folder / "report.json")) as job, job.barrier("train"):
            for tag in range(5):
                kernels.launch(tag)
                wait_until(lambda count=tag + 1: saved() == count)
            return (rank.run / "log0").read_text().count(" compiled, ")

    outcome = cluster.run(scenario)
    assert outcome[0] == 3 and "5 kernels compiled" in outcome.logs[0][-2]


@pytest.mark.any_stack
def test_no_size_is_given_before_it_is_known(cluster):
    def scenario(rank):
        os.environ["LOCAL_RANK"] = str(rank.index)  # As under Lightning's launcher.
        with compile_once.activate():
            kernels.launch(0)
            rank.init_group()

    first, second = cluster.run(scenario, ranks=2).logs[0][:2]
    assert first.startswith("INFO sharing Triton kernels; ") and second == "INFO the job runs on 2 ranks"


@pytest.mark.any_stack
def test_a_miss_in_the_archive_says_why(cluster):
    def job(tag=0, arch=90):
        def scenario(rank):
            rank.gpu.arch = arch
            with compile_once.activate(archive=archive) as job:
                wait_until(lambda: job.report().total.archive_miss)
                kernels.launch(tag)
            return str(job.report()).partition("the archive ")[2].partition("\n")[0]

        shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
        return cluster.run(scenario)[0]

    archive = cluster.folder / "archive"
    assert job() == "had no kernels yet"
    assert not job()
    assert job(tag=1).startswith("has other kernels for this stack")
    assert job(arch=80) == "was last written for another GPU (sm_90, and this is sm_80)"
    (stack,) = (archive / "v1").iterdir()

    def as_another_stack(rank):
        from chaos.job import make_unlike

        make_unlike(rank, "stack")
        with compile_once.activate(archive=archive) as job:
            wait_until(lambda: job.report().total.archive_miss)
            return job.report().total.archive_miss

    assert stack.name != "f" * 16 and "only for another torch, Triton" in cluster.run(as_another_stack)[0]


@pytest.mark.any_stack
def test_the_advice_follows_from_where_the_time_went():
    def advice(has_archive=True, settings=None, **figures):
        return " ".join(advice_for(Figures(**figures), Settings(**settings or {}), has_archive=has_archive))

    slow = {"starts": (Start("train", 60, compiling_s=50),), "compiled": 300, "tuned": 9}
    assert not advice(has_archive=False, starts=(Start("train", 60, compiling_s=1),), compiled=1)
    assert "set archive" in advice(has_archive=False, **slow) and "set archive" not in advice(**slow)
    assert "warmup=True" in advice(**slow) and "warmup=True" not in advice(settings={"warmup": True}, **slow)
    assert not advice(settings={"background_tuning": True}, **slow)
    late = LateCompile("tuned kernel scale", "train", 3, "n changed from 32 to 64")
    assert advice(late=(late,)) == "pad or bucket the argument n of tuned kernel scale"
