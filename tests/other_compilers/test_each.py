"""What holds alike for TileLang, CuTe DSL and Inductor's C++ kernels."""

import json
import os
import signal

import pytest

from compile_once.cli.main import main
from compile_once.core.report import Report
from rig.other_compilers import EACH, error_of

pytestmark = pytest.mark.parametrize("compiler", EACH)


def counts(outcome):
    (of_compiler,) = Report(dict(enumerate(outcome.figures))).total.compilers
    return of_compiler.name, of_compiler.compiled, of_compiler.received, of_compiler.cached, of_compiler.restored


def test_a_job_builds_once_and_later_ones_build_nothing_on_the_same_nodes_or_on_new_ones(jobs, compiler, capsys):
    archive, report = str(jobs.folder / "archive"), jobs.folder / "report.json"
    stock = jobs.stock()
    cold = jobs.run(ranks=4, nodes=2, archive=archive, report_file=report)
    assert len(stock.builds) == len(cold.builds) == 1 and cold.results == stock.results * 4
    name, compiled, received, cached, _ = counts(cold)
    assert (name, compiled, received + cached) == (compiler.name, 1, 3) and received >= 2
    assert f"1 kernel compiled (1 {compiler.name})" in cold.log and not cold.warnings

    warm, new = jobs.run(), jobs.run(ranks=2, nodes=2, on="new", archive=archive)
    assert warm.builds == new.builds == [] and warm.results + new.results == stock.results * 3
    assert counts(warm)[1:] == (0, 0, 1, 0) and counts(new)[1:] == (0, 1, 0, 1)

    capsys.readouterr()
    main(["cache", "stats", "--json", "--archive", archive, "--cache-dir", str(jobs.folder / "node1")])
    held = [stack["compilers"] for cache in json.loads(capsys.readouterr().out)["caches"] for stack in cache["stacks"]]
    assert held == [{compiler.name: 1}] * 2
    main(["cache", "stats", "--archive", archive])
    main(["report", str(report)])
    output = capsys.readouterr().out
    assert f"1 of {compiler.name}" in output and f"{compiler.name} kernel " in output and "compiler  " in output


def test_a_compilers_error_reaches_every_rank_as_on_stock(jobs, compiler):
    work = lambda rank: error_of(lambda: compiler.build(is_broken=True), rank)
    assert jobs.run(work, ranks=2, nodes=2).results == jobs.stock(work).results * 2
    assert not jobs.files()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_neighbour_builds_what_a_lost_builder_had_claimed(jobs, compiler, how):
    def in_build(rank):
        if rank.index == 1:
            rank.signal("claimed")
            os.kill(os.getpid(), how)

    def work(rank):
        if rank.index == 0:
            rank.wait_for("claimed")
        return compiler.build()

    outcome = jobs.run(work, ranks=2, in_build=in_build, may_die=[1], wait_timeout_s=2)
    assert outcome.builds == [0, 1] and outcome.results[0] == jobs.run().results[0]
    assert outcome.figures[0].fallbacks == (how == signal.SIGSTOP)


def test_a_damaged_entry_is_built_again(jobs, compiler):
    first = jobs.run()
    copies = [*jobs.folder.glob("node0/**/*.so"), *jobs.files()]  # The compiler's own too.
    for path in set(copies):
        path.write_bytes(path.read_bytes()[:-100] + bytes(range(100)))
    again = jobs.run()
    assert again.builds == [0] and again.results == first.results and again.figures[0].damaged
    assert jobs.run().builds == []


def test_verify_builds_on_every_rank_and_names_the_one_whose_compiler_differs(jobs, compiler):
    def work(rank):
        if rank.index:
            rank.wait_for("end-0")
        return compiler.build()

    before = lambda rank: rank.index == 2 and compiler.miscompile()
    outcome = jobs.run(work, ranks=3, nodes=3, before=before, verify=True)
    assert outcome.builds == [0, 1, 2]
    assert [(each.verified, each.differences) for each in outcome.figures] == [(0, 0), (1, 0), (1, 1)]
    (warning,) = outcome.warnings
    assert f"rank 2 built {compiler.name} kernel" in warning
