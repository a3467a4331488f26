"""The winners that Triton keeps on disk. Timings are made up."""

import contextlib
import io
import os
import shutil

import pytest
import triton

import compile_once
from compile_once.cli.main import main
from rig import kernels
from rig.stack import TRITON

pytestmark = pytest.mark.skipif(TRITON < (3, 4), reason="this Triton keeps no winners")
KEEPING = {"TRITON_CACHE_AUTOTUNING": "1", "COMPILE_ONCE_STRICT": "0"}


def job(best, *, own_timer=False, once_active=lambda: None, **settings):
    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: 1 + (best != launch.BLOCK)
        timer = {"do_bench": lambda launch, quantiles: rank.gpu.time(launch, quantiles)} if own_timer else {}
        with compile_once.activate(leader_grace_s=60, **settings):
            rank.init_group()
            once_active()
            tuner = kernels.tuned(kernels.configs((32, 64)), **timer)
            kernels.launch_tuned(tuner)
            tuner.cache.clear()
            winner = kernels.launch_tuned(tuner)
            rank.meet("done")
        return winner, len(rank.gpu.timed)

    return scenario


def kept(cluster):
    return list(cluster.folder.rglob("*.autotune.json"))


def test_a_winner_that_triton_has_kept_stands_even_against_one_of_ours(cluster):
    assert cluster.run(job(64), env=KEEPING)[0] == (64, 2) and not kept(cluster)
    assert cluster.run(job(32, disable=True), env=KEEPING)[0] == (32, 2)
    assert cluster.run(job(64), ranks=2, env=KEEPING).values == [(32, 0)] * 2


def test_cache_import_takes_it_from_a_cache_elsewhere_but_not_if_it_is_damaged(cluster):
    cluster.run(job(32, disable=True), env=KEEPING)
    elsewhere = (cluster.folder / "node0/triton").rename(cluster.folder / "elsewhere")
    (elsewhere / "damaged").mkdir()
    (elsewhere / "damaged/scale.autotune.json").write_text('{"key": [3')

    def run_import(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return main(["cache", "import", str(elsewhere)]), printed.getvalue()

    status, printed = cluster.run(run_import)[0]
    assert status == 0 and "imported 2 kernels and 1 winner" in printed and "damaged: its timings" in printed
    assert cluster.run(job(64), ranks=2, env=KEEPING).values == [(32, 0)] * 2

    shutil.rmtree(elsewhere)
    cluster.run(job(64, disable=True), env=KEEPING | {"TRITON_CACHE_DIR": str(elsewhere)})
    assert "imported 0 kernels and 1 winner" in cluster.run(run_import)[0][1]
    assert cluster.run(job(32), env=KEEPING)[0] == (64, 0)


def test_it_stands_in_a_cache_that_the_program_names_through_tritons_knobs(cluster):
    def with_knob(scenario):
        def run(rank):
            triton.knobs.cache.dir = str(cluster.folder / "named")
            return scenario(rank)

        return run

    cluster.run(with_knob(job(32, disable=True)), env=KEEPING)
    assert cluster.run(with_knob(job(64)), env=KEEPING)[0] == (32, 0)


def test_it_stands_in_a_cache_that_the_program_names_after_it_has_activated(cluster):
    def name_cache():
        os.environ["TRITON_CACHE_DIR"] = str(cluster.folder / "named")

    cluster.run(job(32, once_active=name_cache, disable=True), env=KEEPING)
    assert cluster.run(job(64, once_active=name_cache), env=KEEPING)[0] == (32, 0)


def test_if_that_file_is_damaged_the_job_tunes_once(cluster):
    cluster.run(job(32, disable=True), env=KEEPING)
    kept(cluster)[0].write_text('{"key": [3')
    assert cluster.run(job(64), ranks=2, env=KEEPING).values == [(64, 2), (64, 0)]


def test_a_tuner_that_is_timed_as_on_stock_keeps_its_winner_where_stock_finds_it(cluster):
    assert cluster.run(job(32, own_timer=True), env=KEEPING)[0] == (32, 2)
    assert cluster.run(job(64, own_timer=True, disable=True), env=KEEPING)[0] == (32, 0)
