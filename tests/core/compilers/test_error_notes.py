"""The notes on kernels' errors. Compiles and launchers are real; the libcuda that refuses a launch is the rig's."""

import os
import re
import socket
import sys
import traceback

import pytest
import torch
import triton

import compile_once
from compile_once.core.diagnosis import causes
from compile_once.core.diagnosis.failure import Failure, Resources, Stage
from rig import inductor, kernels, machines
from rig.stack import TORCH

needs_inductor = pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")


def failure_of(action):
    with pytest.raises(Exception) as caught:
        action()
    return type(caught.value).__name__, str(caught.value), "\n".join(getattr(caught.value, "__notes__", ()))


@pytest.mark.parametrize("refuser", ["triton", "driver"])
def test_a_backward_kernel_that_cannot_launch_is_explained(cluster, refuser):
    def scenario(rank, library):
        rank.gpu.arch = 80
        rank.gpu.shared_memory = (2 if refuser == "triton" else 163) << 10
        block = 32 if refuser == "triton" else 128
        if refuser == "driver":
            rank.gpu.refuse_shared_memory_above(48 << 10)
        with compile_once.activate(disable=not library):
            return failure_of(
                lambda: kernels.SquareInBackward.apply(torch.ones(1, requires_grad=True), block).backward()
            )

    kind, stock, stocks_note = cluster.run(lambda rank: scenario(rank, False))[0]
    *ours, note = cluster.run(lambda rank: scenario(rank, True))[0]
    assert ours == [kind, stock] and "square" not in stock and not stocks_note
    assert f"on rank 0, host {socket.gethostname()}" in note and "TAG=0, BLOCK=" in note and "num_warps=4" in note
    need = re.search(r"Needs: +(\d+ KiB of shared memory), 128 threads a block, sm_80", note)[1]
    assert re.search(rf"Versions: +driver .+, CUDA .+, Triton {triton.__version__}, .+, ptxas \d+\.\d+", note)
    if refuser == "triton":
        assert stock.startswith("out of resource") and "Kernel square" in note and "failed to load" in note
        assert f"the kernel needs {need}, and this GPU has 2 KiB" in note
    else:
        assert stock == "Triton Error [CUDA]: invalid argument" and "failed to launch" in note
        assert f"the driver refused the kernel's {need}" in note and "GPU has:      163 KiB" in note


@pytest.mark.parametrize("spoil", machines.LACKS)
def test_the_error_names_the_missing_piece_and_the_cure(cluster, spoil):
    def scenario(rank):
        spoil(rank)
        rank.gpu.real_launchers = spoil is not machines.with_old_ptxas
        stock = failure_of(lambda: kernels.launch(0))
        with compile_once.activate():
            return stock, failure_of(lambda: kernels.launch(1))

    (kind, stock, stocks_note), (our_kind, _, note) = cluster.run(scenario)[0]
    cause, cure = machines.LACKS[spoil]
    assert kind == our_kind and cause not in stock and not stocks_note
    assert cause in re.search("Likely cause: (.*)", note)[1] and cure in re.search("Cure: (.*)", note)[1]


def test_a_later_launch_is_explained_as_it_leaves_a_scope_and_peers_name_the_rank(cluster):
    def scenario(rank):
        rank.gpu.real_launchers = True

        def step():
            with job.barrier("step"):
                rank.meet("entered")
                kernels.launch_square(16)
                kernels.launch_square(16, grid=(1, 70_000 if rank.index else 1))

        with compile_once.activate() as job:
            rank.init_group()
            result = failure_of(step) if rank.index else step()
            rank.meet("done")
        return result

    outcome = cluster.run(scenario, ranks=2)
    cause = "the grid has 70000 programs on axis 1, where CUDA allows 0 to 65535"
    assert "on rank 1" in outcome[1][2] and cause in outcome[1][2]
    assert re.search(
        f"rank 1 failed with RuntimeError: .*kernel square.* failed to launch.*{cause}", outcome.warnings[0]
    )


@pytest.mark.any_stack
def test_a_rank_that_waits_for_a_compile_names_the_rank_that_failed_at_it(cluster):
    def scenario(rank):
        from compile_once.core.exchange.wait_policy import WaitPolicy

        def fail():
            rank.wait_for("waiting")
            raise RuntimeError("Register allocation failed")

        if rank.index == 0:
            rank.before_each_compile(fail)
        else:
            WaitPolicy.is_overdue = lambda *_: rank.signal("waiting")
        with compile_once.activate(leader_grace_s=60):
            rank.init_group()
            kernels.launch(0) if rank.index else failure_of(lambda: kernels.launch(0))
            rank.meet("done")

    said = "\n".join(cluster.run(scenario, ranks=2, nodes=2).logs[1])
    assert re.search("INFO rank 0 failed at kernel scale: .*more registers than it is allowed", said)


@pytest.mark.any_stack
def test_an_error_that_ends_the_program_is_explained_and_others_are_left_alone(cluster):
    def scenario(rank):
        rank.gpu.real_launchers = True
        hook = sys.excepthook
        with compile_once.activate() as job:
            kernels.launch(0)
            rank.gpu.fault()
            try:
                kernels.launch(0)
            except RuntimeError:
                sys.excepthook(*sys.exc_info())
            with pytest.raises(KeyError) as caught, job.step("train", 0):
                raise KeyError("the user's own")
        assert sys.excepthook is hook and not hasattr(caught.value, "__notes__")

    assert "The CUDA context is lost" in cluster.run(scenario).output


@pytest.mark.any_stack
def test_a_python_that_prints_no_notes_logs_each_once(cluster):
    def scenario(rank):
        from compile_once.core.diagnosis import notes

        def step():
            with job.barrier("step"):
                kernels.undefined[(1,)](torch.ones(1))

        notes.PYTHON_PRINTS_NOTES = False
        with compile_once.activate() as job:
            return failure_of(step)

    outcome = cluster.run(scenario)
    assert outcome[0][0] == "CompilationError" and outcome[0][2].count("Likely cause") == 1
    assert outcome.log.count("Kernel undefined failed to compile on rank 0") == 1


def compiled_step():
    step = torch.compile(lambda x: (x * 2).tanh().sum(1))
    return lambda: step(torch.ones(128, 2048))


@needs_inductor
def test_inductors_kernels_are_explained_and_cost_nothing_after_their_first_launch(cluster):
    def out_of_threads(*_):
        raise triton.OutOfResources(128, 16, "threads")

    def refuse(*_):
        raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")

    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate():
            step = compiled_step()
            rank.gpu.effect = refuse
            launch = failure_of(step)
            rank.gpu.effect = lambda *_: None
            step()
            files = set()
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            step()
            sys.setprofile(None)
            torch.compiler.reset()
            rank.gpu.load_binary = out_of_threads
            load = failure_of(lambda: torch.compile(lambda x: x.exp())(torch.ones(8, 2048)))
        return launch, load, files

    launch, load, files = cluster.run(scenario, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})[0]
    assert launch[0] == "RuntimeError" and re.search(r"Kernel triton_\w+ failed to launch", launch[2])
    assert "XBLOCK=" in launch[2] and "more registers than a block has" in launch[2]
    assert any("triton_heuristics" in file for file in files)
    assert not [file for file in files if file.startswith(os.path.dirname(compile_once.__file__))]
    assert load[0] == "InductorError" and "No valid triton configs" in load[1]
    assert re.search(r"Kernel triton_\w+ failed to load", load[2]) and "autotune candidates of triton_" in load[2]


@pytest.mark.any_stack
def test_one_of_inductors_candidates_that_fails_to_launch_is_dropped(cluster):
    def scenario(rank):
        inductor.install(rank)
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        def bench(tuner, launcher, *args, **kwargs):
            launcher(*args, **kwargs, stream=0)
            return 1.0

        def effect(*_):
            if len(rank.gpu.launches) == 1:
                raise RuntimeError("Triton Error [CUDA]: invalid argument")

        CachingAutotuner.bench, rank.gpu.effect = bench, effect
        with compile_once.activate():
            torch.compile(lambda x: x.exp())(torch.ones(8, 2048))
        return [vars(launch) for launch in rank.gpu.launches]

    outcome = cluster.run(scenario, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    failed, timed, real = outcome[0]
    assert real == timed != failed and "1 of the 2 autotune candidates of triton_" in outcome.log


@pytest.mark.any_stack
def test_the_note_comes_back_from_inductors_workers(cluster):
    def scenario(rank):
        (ptxas := rank.run / "ptxas").write_text(
            f'#!/bin/sh\ncase "$1" in --*) exec {machines.tritons_ptxas()} "$@";; esac\n'
            "echo 'Register allocation failed' >&2; exit 255\n"
        )
        ptxas.chmod(0o755)
        os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = str(ptxas)
        inductor.install(rank)
        with compile_once.activate():
            inductor.wait_for_workers()
            with pytest.raises(Exception) as caught:
                compiled_step()()
        return "".join(traceback.format_exception(caught.value))

    outcome = cluster.run(scenario, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    assert outcome.compiles and all(each.in_worker for each in outcome.compiles)
    assert re.search(r"Kernel triton_\w+ failed to compile", outcome[0] + outcome.output)
    assert "the kernel needs more registers than it is allowed" in outcome[0] + outcome.output


@pytest.mark.any_stack
@pytest.mark.parametrize(
    ("message", "needs", "expected"),
    [
        ("invalid argument", Resources(threads=2048), "needs 2048 threads a block, and this GPU allows it 1024"),
        ("invalid argument", Resources(shared_bytes=1024), "refused the size of the kernel's blocks"),
        ("no kernel image is available", Resources(arch="sm_90"), "compiled for sm_90, and this GPU is sm_86"),
        ("no kernel image is available", Resources(arch="sm_86"), "newer than the driver"),
        ("an illegal memory access", Resources(shared_bytes=1 << 20), "context is lost"),
        ("something new", Resources(), "none that is known"),
    ],
)
def test_measurements_decide_between_causes_that_share_a_message(message, needs, expected):
    failure = Failure(Stage.LAUNCH, message, needs=needs, has=Resources(99 << 10, 1024, "sm_86"))
    assert expected in causes.cause_of(failure).text
