"""Candidates compile in worker processes. Compiles are counted at `ptxas`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import triton
import wrapt

import compile_once
from rig import assembler, kernels, tuned_kernels
from rig.ranks import wait_until
from rig.stack import TORCH, TRITON, needs_triton_3

pytestmark = needs_triton_3


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_binaries_and_metadata_equal_those_of_a_compile_in_the_rank(cluster):
    def scenario(rank):
        assembler.install(rank)
        with compile_once.activate(disable=rank.index == 0, quick_tuning=False):
            # Its front end reads num_warps, so candidates must not share one.
            warps = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
            tuned_kernels.tune(tuned_kernels.count_threads, warps, torch.ones(1, dtype=torch.int32))
            # These come second, since stock Triton 3.2 and 3.3 compile them differently as a process's first kernel.
            tiles = [triton.Config({"M": 64, "N": 64}, num_warps=warps, num_stages=2) for warps in (2, 4)]
            tuned_kernels.tune(tuned_kernels.attention, tiles, *tuned_kernels.halves(3), 256, D=32)
        in_rank = {each.caller == os.getpid() for each in assembler.assemblies(rank) if each.rank == rank.index}
        metadata = [json.loads(path.read_text()) for path in rank.cache.rglob("attention.json")]
        own = ("hash", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")  # Each rank has its own script.
        metadata = {each["num_warps"]: each | dict.fromkeys(own) for each in metadata}
        return in_rank, rank.gpu.loaded, metadata, psutil.Process().children()

    stock, ours = cluster.run(scenario, ranks=2, nodes=2)
    assert (stock[0], ours[0]) == ({True}, {False})
    assert len(ours[1]) == 4 and ours[1] == stock[1]
    assert len(ours[2]) == 2 and ours[2] == stock[2]
    assert not ours[3]


def test_candidates_that_differ_only_in_warps_and_stages_share_a_front_end(cluster):
    def scenario(rank):
        from triton.compiler.compiler import ASTSource

        made, make_ir = [], ASTSource.make_ir
        ASTSource.make_ir = lambda *args: (made.append(1), make_ir(*args))[1]
        with compile_once.activate():
            kernels.launch_tuned(kernels.tuned([c for w in (1, 2) for c in kernels.configs((64, 128), num_warps=w)]))
        return len(made)

    outcome = cluster.run(scenario)
    outcome.assert_compiled_once(4)
    assert outcome[0] == 2


def test_workers_load_neither_torch_nor_cuda_keep_the_ranks_priority_and_end_when_it_is_killed(cluster):
    def scenario(rank):
        if rank.index == 0:
            assembler.install(rank, before=f"echo {os.getpid()} > rank; touch signal-held; {assembler.until('never')}")
            with compile_once.activate():
                threading.Thread(target=kernels.launch_tuned, args=[kernels.tuned()], daemon=True).start()
                rank.wait_for("held")
                if not os.fork():  # As a DataLoader's worker, which holds the rank's sockets and outlives it.
                    rank.wait_for("never")
                rank.signal("forked")
                rank.wait_for("never")
        rank.wait_for("forked")
        victim = psutil.Process(int((rank.run / "rank").read_text()))
        worker = psutil.Process(assembler.assemblies(rank)[0].caller)
        server = worker.parent()
        family = [server, *server.children(recursive=True)]
        files = " ".join(os.path.basename(each.path) for each in worker.memory_maps())
        facts = server.ppid() == victim.pid, worker.nice() - victim.nice(), server.num_threads(), files
        victim.kill()
        wait_until(lambda: all(map(has_ended, family)) and not list(cluster.folder.rglob("*.ptx")), 30)
        return facts

    is_the_ranks, niceness, threads, files = cluster.run(scenario, ranks=2, may_die=[0])[1]
    assert is_the_ranks and niceness == 0 and threads == 1
    assert "libtriton" in files and "libtorch" not in files and "libcuda" not in files


@pytest.mark.any_stack
def test_a_script_without_a_main_guard_runs_once(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import compile_once, no_gpu, psutil\n"
        "from rig import kernels\n"
        "no_gpu.install(); compile_once.activate()\n"
        "kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))\n"
        "print('children:', len(psutil.Process().children()))\n"
    )
    variables = os.environ | cluster.variables(tmp_path) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, script], env=variables, text=True) == "children: 1\n"


def test_a_crash_of_the_compiler_drops_the_candidate_on_all_ranks_and_keeps_no_winner(cluster):
    def scenario(rank):
        assembler.install(rank, before=r"grep -Eq '(req|max)ntid 64\b' $ptx && kill -SEGV $PPID")
        with compile_once.activate() as job:
            rank.init_group()
            configs = [triton.Config({"BLOCK": 256}, num_warps=warps) for warps in (1, 2, 4)]
            rank.gpu.milliseconds = lambda launch: abs(launch.num_warps - 2)
            with job.barrier("step"):
                winner = tuned_kernels.tune(kernels.scale, configs, torch.ones(32), 32, TAG=0)
        return winner, len(assembler.assemblies(rank))

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.values == [(0, 3)] * 2
    (warning,) = outcome.warnings
    assert "the compiler crashed or was killed on 1 of the 3 autotune candidates of scale" in warning
    assert not list(cluster.folder.rglob("winner.json"))


@pytest.mark.any_stack
def test_candidates_that_all_crash_their_workers_are_compiled_in_the_rank(cluster):
    def scenario(rank):
        assembler.install(rank, before=f"[ $PPID = {os.getpid()} ] || kill -KILL $PPID")
        rank.gpu.milliseconds = lambda launch: 100 / launch.BLOCK
        with compile_once.activate():
            return kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))

    assert cluster.run(scenario)[0] == 64


@pytest.mark.any_stack
def test_workers_outlast_a_schedulers_signal_and_are_started_again_after_their_server_is_killed(cluster):
    def scenario(rank):
        assembler.install(rank, before="kill -USR1 $PPID")
        with compile_once.activate():
            kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            (server,) = psutil.Process().children()
            server.send_signal(signal.SIGKILL)
            wait_until(lambda: has_ended(server))
            kernels.launch_tuned(kernels.tuned(kernels.configs((128, 256))))
        return [each.caller != os.getpid() for each in assembler.assemblies(rank)]

    outcome = cluster.run(scenario)
    assert outcome[0] == [True] * 4 and not outcome.warnings


@pytest.mark.any_stack
@pytest.mark.parametrize("why", ["setting", "no interpreter", "wrapped stage"])
def test_threads_are_the_fallback(cluster, why):
    def scenario(rank):
        assembler.install(rank)
        if why == "no interpreter":
            sys.executable = "/bin/false"
        if why == "wrapped stage":
            backend = triton.backends.backends["nvidia"].compiler
            wrapt.wrap_function_wrapper(backend, "make_llir", lambda stage, _, args, kwargs: stage(*args, **kwargs))
        with compile_once.activate(compile_workers=why != "setting", strict=False):
            kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
        return [(each.caller == os.getpid(), each.niceness - os.nice(0)) for each in assembler.assemblies(rank)]

    outcome = cluster.run(scenario)
    assert outcome[0] == [(True, 0)] * 2
    assert ("starting a compile worker failed" in outcome.log) == (why == "no interpreter")


@pytest.mark.skipif(TRITON < (3, 4), reason="needs triton.knobs")
def test_a_knob_that_is_set_after_the_workers_started_reaches_them(cluster):
    def scenario(rank):
        assembler.install(rank, before='case "$*" in *--opt-level\\ 0*) echo >> unoptimised;; esac')
        with compile_once.activate():
            kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            triton.knobs.propagate_env = False
            triton.knobs.nvidia.disable_ptxas_opt = True
            kernels.launch_tuned(kernels.tuned(kernels.configs((128, 256))))
        return (rank.run / "unoptimised").read_text(), {each.caller for each in assembler.assemblies(rank)} & {
            os.getpid()
        }

    assert cluster.run(scenario)[0] == ("\n\n", set())


@pytest.mark.inductor_imported
@pytest.mark.skipif(TORCH < (2, 7), reason="this torch bundles no ptxas")
def test_workers_follow_the_rank_when_torch_compile_switches_it_to_torchs_own_ptxas(cluster):
    def scenario(rank):
        from torch._inductor.runtime import compile_tasks

        from compile_once.core.compilers.inductor.async_compile import use_bundled_ptxas

        assembler.install(rank)
        bundled, tools = rank.run / "bundled", [name for name in os.environ if name.startswith("TRITON_PTXAS_")]
        noting = '[ "$1" = --version ] && echo bundled || echo >> "$0.log"'
        bundled.write_text(f'#!/bin/sh\n{noting}\nexec {os.environ[max(tools)]} "$@"\n')
        bundled.chmod(0o755)
        compile_tasks._set_triton_ptxas_path = lambda: os.environ.update(dict.fromkeys(tools, str(bundled)))
        with compile_once.activate():
            kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
            use_bundled_ptxas()
            kernels.launch_tuned(kernels.tuned(kernels.configs((128, 256))))
        return (rank.run / "bundled.log").read_text(), [each.caller for each in assembler.assemblies(rank)], os.getpid()

    outcome = cluster.run(scenario)
    with_bundled, callers, rank_pid = outcome[0]
    assert with_bundled == "\n\n" and len(callers) == 4 and rank_pid not in callers and not outcome.warnings


@pytest.mark.skipif(TRITON >= (3, 7), reason="this Triton has one launcher for all kernels")
@pytest.mark.parametrize("background", [False, True])
def test_the_launcher_is_built_while_the_first_candidate_compiles(cluster, background):
    def scenario(rank):
        assembler.install(rank, before=f"touch signal-assembling; {assembler.until('linking')}")
        rank.gpu.real_launchers = True
        with compile_once.activate(background_tuning=background):
            assert rank.gpu.utils  # Triton builds these first.
            compiler = rank.run / "cc"
            meet = f"touch signal-linking; {assembler.until('assembling')}"
            compiler.write_text(compiler.read_text().replace("exec", f"(cd {rank.run}; {meet}); exec"))
            return kernels.launch_tuned(kernels.tuned())

    outcome = cluster.run(scenario, timeout_s=60)
    assert outcome[0] in kernels.BLOCKS and len(outcome.links) == len(set(outcome.links)) == 2 and not outcome.warnings


def test_in_a_warm_up_a_rank_that_compiles_nothing_prepares_only_the_candidates_that_it_launches(cluster):
    def scenario(rank):
        prepared, configs = set(), kernels.configs((32, 64, 128))
        rank.gpu.milliseconds = lambda launch: launch.BLOCK
        tuner = kernels.tuned(configs)
        tuner.fn = triton.heuristics({"BLOCK": lambda given: prepared.add(given["BLOCK"]) or given["BLOCK"]})(tuner.fn)
        with compile_once.activate(share_work=False, leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                job.warm_up(lambda: kernels.launch_tuned(tuner), torch.nn.Identity())
        return prepared

    assert cluster.run(scenario, ranks=2, nodes=2).values == [{32, 64, 128}, {32}]


@pytest.mark.parametrize(("victim", "background"), [("$caller", False), ("$$", True), ("server", False)])
def test_a_process_that_stops_is_ended_and_its_candidate_still_competes(cluster, victim, background):
    """The deadline is an hour. `$caller` is the worker, and `$$` its assembler."""

    def scenario(rank):
        stop = f"mkdir stopped 2>/dev/null && echo {victim} > victim && kill -STOP {victim}"
        assembler.install(rank, before=":" if victim == "server" else stop)
        rank.gpu.milliseconds = lambda launch: 1 / launch.BLOCK
        with compile_once.activate(wait_timeout_s=3600, background_tuning=background):
            tuner = kernels.tuned(kernels.configs((32, 64)))
            if victim == "server":
                kernels.launch_tuned(kernels.tuned(kernels.configs((16, 128))))
                (server,) = psutil.Process().children()
                server.suspend()
                (rank.run / "victim").write_text(str(server.pid))
            if background:  # The provisional candidate is compiled in the rank, whose assembler must not stop.
                (rank.run / "stopped").mkdir()
                kernels.scale[(1,)](torch.ones(32), 32, TAG=0, **tuner.configs[0].all_kwargs())
                (rank.run / "stopped").rmdir()
            wait_until(lambda: kernels.launch_tuned(tuner) == 64, 60)
            with contextlib.suppress(psutil.NoSuchProcess):
                stopped = psutil.Process(int((rank.run / "victim").read_text()))
                wait_until(lambda: has_ended(stopped), 20)

    assert not cluster.run(scenario, env={"COMPILE_ONCE_STRICT": "0"}, timeout_s=90).warnings
