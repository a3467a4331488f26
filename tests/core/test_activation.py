"""Activating, nesting, failing and closing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import compile_once
from rig import kernels, traces
from rig.ranks import wait_until


@pytest.mark.any_stack
def test_importing_switches_nothing_on_and_loads_nothing_heavy():
    program = (
        "import os, sys; e = dict(os.environ); import compile_once; print(e == os.environ, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]


def test_closing_undoes_everything(cluster):
    def scenario(rank):
        before = dict(os.environ)
        with compile_once.activate() as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch_tuned(kernels.tuned())
            assert traces.patches() and traces.threads() and os.environ != before
        assert (traces.patches(), traces.threads(), dict(os.environ)) == ([], [], before)
        assert job.closed
        job.close()
        with job.barrier("after closing"):
            kernels.launch(1)

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert len(outcome.compiles) == len(kernels.BLOCKS) + 2
    assert len(list(cluster.folder.glob("node1/triton/*/scale.cubin"))) == 1


def test_a_compile_while_the_job_closes_leaves_no_patch(cluster):
    def scenario(rank):
        from compile_once.core.compilers.inductor import async_compile

        with compile_once.activate():
            async_compile.stop_workers = lambda: kernels.launch(0)  # Closing calls this halfway, as a thread might.
        return traces.patches()

    outcome = cluster.run(scenario)
    assert outcome[0] == [] and len(outcome.compiles) == 1


@pytest.mark.any_stack
def test_inductors_files_are_still_checked_if_eviction_cannot_start(cluster):
    def scenario(rank):
        from torch._inductor import codecache

        from compile_once.core.cache.eviction import BackgroundEvictor

        BackgroundEvictor.__init__ = lambda *_: 1 / 0
        with compile_once.activate(strict=False):
            path = Path(codecache.write("x = 1", "py")[1])
            path.write_text("x = 2")
            codecache.write("x = 1", "py")
            return path.read_text()

    outcome = cluster.run(scenario)
    assert outcome[0] == "x = 1" and "neither pruned nor archived" in outcome.warnings[0]


def test_a_patch_that_another_package_has_wrapped_turns_inert(cluster):
    def scenario(rank):
        from triton.runtime.autotuner import Autotuner

        with compile_once.activate():
            ours = Autotuner._bench
            theirs = Autotuner._bench = lambda *args, **kwargs: ours(*args, **kwargs)
        kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
        return Autotuner._bench is theirs

    assert cluster.run(scenario)[0]
    assert not cluster.entries()


def test_the_outermost_activation_owns_hooks_and_settings(cluster):
    def scenario(rank):
        with compile_once.activate(leader_grace_s=1) as outer:
            with compile_once.activate(leader_grace_s=5, strict=True) as inner:
                assert inner.settings == outer.settings
            kernels.launch(0)
            late = compile_once.activate()
            assert inner.closed and not outer.closed
        return late.closed, outer.report().total.compiled

    outcome = cluster.run(scenario)
    assert outcome[0] == (True, 1)
    (warning,) = outcome.warnings
    assert "leader_grace_s=5.0 is ignored" in warning


def test_kernels_compiled_before_activation_are_pointed_out(cluster):
    def scenario(rank):
        kernels.launch(0, 1)
        with compile_once.activate() as job:
            kernels.launch(2)
        return job.report().total.compiled

    outcome = cluster.run(scenario)
    assert outcome[0] == 1 and "2 kernels were compiled before activation" in outcome.warnings[0]


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "part",
    [
        "cache.node_cache:NodeCache.read",
        "exchange.claims:Claims.acquire",
        "cache.entry:decode",
        "compilers.autotune.benchmark:run",
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_our_own_failure_is_one_warning_unless_strict(cluster, part, strict):
    def scenario(rank):
        import wrapt

        def broken(*_):
            raise ZeroDivisionError("a bug of ours")

        with compile_once.activate(strict=strict, leader_grace_s=10):
            rank.init_group()
            if rank.index == (0 if "benchmark" in part else 1):
                wrapt.wrap_function_wrapper(*f"compile_once.core.{part}".split(":"), broken)
            try:
                kernels.launch(0, 1)
                kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
            except compile_once.CompileOnceError as error:
                return repr(error.__cause__)
            finally:
                rank.meet("done")

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert ("ZeroDivisionError('a bug of ours')" in outcome.values) == strict
    assert len(outcome.warnings) == (0 if strict else 1)


@pytest.mark.parametrize("reason", ["Triton 2.1.0 is older than 2.3", "hooking into Triton failed (AttributeError"])
def test_on_an_unknown_triton_each_rank_gets_a_folder_of_its_own(cluster, reason):
    def scenario(rank):
        if "older" in reason:
            triton.__version__ = "2.1.0"
        else:
            from compile_once.core.compilers.triton import hooks as triton_hooks

            triton_hooks.error_hooks = object()  # Its turn comes after some patches are in place.
        with compile_once.activate(strict=False) as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch(0)
            return os.environ["TRITON_CACHE_DIR"], traces.patches()

    outcome = cluster.run(scenario, ranks=2)
    assert outcome[0][0] != outcome[1][0] and "Popen.__init__" in outcome[0][1]
    assert len(outcome.compiles) == len(outcome.warnings) == 2
    assert reason in outcome.warnings[0] and "ASTSource.hash" not in outcome[0][1]


def test_a_kernel_that_compiles_late_is_reported_with_the_argument_that_changes(cluster):
    def scenario(rank):
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            tuner = kernels.tuned(kernels.configs((64, 128)))
            for number, (tag, n) in enumerate([(0, 32), (0, 32), (1, 32), (1, 64)]):
                with job.step("train", number):
                    kernels.normalise[(1,)](torch.ones(64), TAG=tag)
                    kernels.launch_tuned(tuner, n)
            with job.step("eval", 0):
                kernels.launch(7)
        return [str(event) for event in job.report().total.late]

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    expected = [
        "kernel normalise compiled at train step 2: TAG changed from 0 to 1",
        "tuned kernel scale compiled at train step 3: n changed from 32 to 64",
    ]
    assert outcome.values == [expected] * 2
    assert outcome.warnings == [f"WARNING {line}" for line in expected]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_compile_shows_progress_on_rank_0(cluster, terminal):
    def scenario(rank):
        from compile_once.core.reporting import progress

        progress.QUIET_S = progress.TICK_S = 0.05
        sys.stderr.isatty = lambda: terminal
        rank.before_each_compile(lambda: wait_until(lambda: "kernels ready" in (rank.run / "output0").read_text()))
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch(0)

    outcome = cluster.run(scenario, ranks=2)
    assert ("\n[compile-once] |" in outcome.output) == terminal
    assert [sum("compiling for" in line for line in lines) for lines in outcome.logs] == [0 if terminal else 1, 0]


@pytest.mark.any_stack
def test_a_cell_that_is_run_again_owns_the_job_and_may_change_its_settings(cluster):
    def scenario(rank):
        names = {"get_ipython": None, "activate": compile_once.activate}
        exec("first = activate(); again = activate(); again.close()", names)
        states = [names["first"].closed]
        exec("job = activate(); job = activate(warmup=True)", names)
        with compile_once.activate() as callbacks:  # Not typed in a cell, so it nests.
            states.append(callbacks.settings.warmup)
        exec("with job: activate().close(); is_open = not job.closed", names)
        return [*states, names["is_open"], traces.patches()]

    outcome = cluster.run(scenario)
    assert outcome[0] == [True, True, True, []] and not outcome.warnings


def test_a_program_may_replace_tritons_digest_of_itself(cluster):
    def scenario(rank):
        import triton.runtime.cache

        triton.runtime.cache.triton_key = lambda: "the program's own"
        with compile_once.activate() as job:
            kernels.launch(0)
            return job.report().total.compiled

    outcome = cluster.run(scenario)
    assert outcome[0] == 1 and not outcome.warnings
