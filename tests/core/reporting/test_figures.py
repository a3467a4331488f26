"""The report's figures are true, and say why a graph was lowered or compiled again."""

import pytest
import torch

import compile_once
from compile_once import Figures, Report, Start
from rig import inductor
from rig.graph_jobs import NO_WORKERS, check_output, config, job_of, needs_graph_hooks, on_new_nodes
from rig.ranks import wait_until

DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}
with_inductor = pytest.mark.inductor_imported


def doubled(tokens):
    return tokens * 2


def call_a_module_twice():
    compiled = torch.compile(torch.nn.Sequential(torch.nn.ReLU()), backend="eager", dynamic=False)
    with compile_once.activate():
        for size in (2, 4):
            compiled(torch.ones(size))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).relu()


class Stack(torch.nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.any_stack
def test_a_busy_jobs_summary_has_two_short_lines_and_counts_each_graph_once():
    start = Start("train", 85.0, tracing_s=18.1, lowering_s=17.0, compiling_s=11.0, timing_s=1.0, waiting_s=2.0)
    kernels = {"compiled": 45, "received": 315, "restored": 12, "tuned": 3}
    graphs = {"lowered": 2, "graph_hits": 14, "graphs_received": 14}
    notes = {"not_shared": ("a reason",) * 3, "advice": ("some advice",), "eager": ("f",), "archive_miss": "is empty"}
    summary = Report(
        dict.fromkeys(range(8), Figures()) | {0: Figures(starts=(start,), **kernels, **graphs, **notes)}, 8
    )
    assert summary.summary().splitlines() == [
        "8 ranks: 45 kernels compiled, 315 received, 12 restored, 3 tuned, 0 fallbacks; 2 graphs lowered, 14 received",
        "first train step done after 85.0 s (tracing 18.1, lowering 17.0, compiling 11.0, timing 1.0, waiting 2.0, "
        "rest 35.9)",
    ]


@needs_graph_hooks
@with_inductor
@pytest.mark.any_stack
def test_a_graph_counts_once_as_lowered_restored_or_cached_and_saves_what_it_cost(cluster):
    scenario = job_of(
        lambda _: check_output(), archive=cluster.folder / "archive", report_file=cluster.folder / "r.json"
    )
    cold = on_new_nodes(cluster, scenario, env=DEFAULTS)
    restored = on_new_nodes(cluster, scenario, env=DEFAULTS)
    warm = cluster.run(scenario, env=DEFAULTS | NO_WORKERS)
    assert "1 kernel compiled, 0 received, 0 tuned, 0 fallbacks; 1 graph lowered, 0 received\n" in cold.log
    assert "0 received, 1 restored, 0 tuned, 0 fallbacks; 0 graphs lowered, 0 received, 1 restored\n" in restored.log
    assert "0 received, 1 cached, 0 tuned, 0 fallbacks; 0 graphs lowered, 0 received, 1 cached\n" in warm.log
    assert cold[0][1].saved_s == 0 < restored[0][1].saved_s <= cold[0][1].working_s


@needs_graph_hooks
@with_inductor
@pytest.mark.any_stack
def test_what_a_ranks_own_worker_compiled_is_not_also_received(cluster):
    def work(rank):
        rank.gpu.computes = False  # The interpreter needs a kernel's source, which one from a worker lacks.
        inductor.wait_for_workers()
        torch.compile(doubled)(torch.ones(8))

    outcome = cluster.run(job_of(work), env=DEFAULTS | {"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    figures = outcome[0][1]
    assert any(each.in_worker for each in outcome.compiles)
    assert (figures.compiled, figures.received, figures.saved_s) == (len(outcome.compiles), 0, 0)


@needs_graph_hooks
@with_inductor
def test_a_graph_that_missed_says_why(cluster):
    def work(rank):
        def lower(**changes):
            torch._dynamo.reset()
            with config().patch(changes.pop("settings", {})):
                check_output(**changes)

        lower()
        lower(size=16)
        lower(function=torch.cos)
        lower(settings={"epilogue_fusion": False})
        lower(settings={"fx_graph_cache": False})

    lowered, figures = cluster.run(job_of(work), env=NO_WORKERS)[0]
    assert len(lowered) == figures.lowered == 5
    assert all(line.startswith("the forward graph of <lambda> in graph_jobs.py was") for line in figures.graph_misses)
    causes = (
        "never lowered it",
        "in the shapes, types or devices of its inputs",
        "in its code",
        "epilogue_fusion",
        "off",
    )
    assert [cause in line for cause, line in zip(causes, figures.graph_misses, strict=True)] == [True] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "has_steps"), [([1], True), ([0, 1], True), ([1], False)])
def test_a_recompile_on_any_rank_is_logged_once_with_its_cause_and_line(cluster, ranks, has_steps):
    def scenario(rank):
        compiled = torch.compile(doubled, backend="eager", dynamic=False)
        with compile_once.activate() as job:
            rank.init_group()
            for number in range(4):
                tokens = torch.ones(2 if number == 2 and rank.index in ranks else 4)
                (job.step("train", number)(compiled) if has_steps else compiled)(tokens)
            rank.meet("done")

    outcome = cluster.run(scenario, ranks=2, env=DEFAULTS)
    (line,) = [line for line in outcome.log.splitlines() if "size mismatch" in line]
    assert f"graph doubled ({__file__}:{doubled.__code__.co_firstlineno})" in line
    assert ("at train step 2" in line) == line.startswith("WARNING") == has_steps


@with_inductor
@pytest.mark.any_stack
def test_a_recompile_of_a_module_of_torchs_has_the_line_that_called_it(cluster):
    outcome = cluster.run(lambda _: call_a_module_twice())
    line = call_a_module_twice.__code__.co_firstlineno + 4
    assert f"({__file__}:{line}) was compiled again" in outcome.log


@pytest.mark.slow
@pytest.mark.parametrize("by_block", [False, True])
def test_a_model_that_repeats_a_block_is_told_to_compile_block_by_block(cluster, by_block):
    def scenario(rank):
        from compile_once.core.reporting import advice

        advice._WORTH_TRACING_LESS_S = 0.0
        model = Stack(blocks=6)
        with compile_once.activate() as job:
            if by_block:
                model.blocks = torch.nn.ModuleList(torch.compile(each, backend="eager") for each in model.blocks)
            (model if by_block else torch.compile(model, backend="eager"))(torch.ones(2, 4))
        return job.report().total.advice

    outcome = cluster.run(scenario)
    assert ("next, compile block by block: call .compile() on each of the 6 Block modules" in outcome.log) != by_block


@with_inductor
@pytest.mark.any_stack
@pytest.mark.parametrize("on_rank", [0, 1])
def test_tracing_and_a_fall_to_eager_reach_lightnings_logger_in_mid_run(cluster, on_rank):
    def scenario(rank):
        import csv

        from lightning.pytorch.callbacks import LambdaCallback
        from lightning.pytorch.loggers import CSVLogger

        from compile_once.callbacks.lightning import CompileOnce
        from rig import training

        config("_dynamo").recompile_limit = 1
        compiled, callback = torch.compile(doubled, backend="eager", dynamic=False), CompileOnce()

        def on_step(trainer, *_):
            if rank.index == on_rank and trainer.global_step in (1, 2):
                compiled(torch.ones(1 + trainer.global_step))
            if rank.index == 0 and on_rank and trainer.global_step == 3:
                wait_until(lambda: callback.job._activation.report(fresh=False).total.eager, timeout_s=30)
                wait_until(lambda: callback.job._activation.news())

        callbacks = callback, LambdaCallback(on_train_batch_start=on_step)
        trainer = training.trainer(rank, *callbacks, logger=CSVLogger(rank.run), max_steps=6, max_epochs=6)
        trainer.fit(training.Classifier(), training.loader())
        rank.meet("done")
        with next(rank.run.rglob("metrics.csv")).open() as file:
            rows = [row for row in csv.DictReader(file) if row["compile_once/eager"]]
        return [
            (int(row["step"]), float(row["compile_once/tracing_s"]), float(row["compile_once/eager"])) for row in rows
        ]

    rows = cluster.run(scenario, ranks=2, env=DEFAULTS)[0]
    assert (
        rows[0] == (0, 0, 0) and next(step for step, tracing_s, eager in rows if tracing_s and eager) <= 2 + 2 * on_rank
    )
