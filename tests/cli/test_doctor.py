"""`compile-once doctor`. A GPU is stood in for by its `GpuInfo`, and by the rig's driver."""

import contextlib
import io
import json
import os
import signal
import socket

import psutil
import pytest
import torch

from compile_once.cli.main import main
from compile_once.core.diagnosis import software
from compile_once.core.distributed import launcher
from compile_once.core.doctor import cluster as multi_node
from compile_once.core.doctor import hardware
from compile_once.core.doctor.hardware import Gpu, GpuInfo
from rig import machines
from rig.namespaces import mounted
from rig.stack import TRITON

any_stack = pytest.mark.any_stack


def doctor(rank, *options):
    os.environ.update(HOME=str(rank.cache), XDG_CACHE_HOME=str(rank.cache))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = main(["doctor", *options])
    return code, printed.getvalue()


def findings_of(printed):
    return {each["topic"]: each for each in json.loads(printed)["ranks"][0]["findings"]}


def with_gpu(rank):
    from compile_once.core.doctor import trial_kernel

    hardware.query_gpus = lambda: GpuInfo([Gpu("Stand-in", rank.gpu.arch, 80 << 30)])
    trial_kernel.on_gpu = lambda index: torch.zeros(32)


def test_with_no_gpu_it_compiles_and_finds_nothing_that_would_stop_a_job(cluster):
    def scenario(rank):
        hardware.query_gpus = GpuInfo
        os.environ["TRITON_LIBCUDA_PATH"] = str(rank.run)
        psutil.disk_partitions = mounted((rank.cache, "nfs4"))
        return doctor(rank, "--json")

    outcome = cluster.run(scenario, stand_in=False)
    code, findings = outcome[0][0], findings_of(outcome[0][1])
    assert code == 0 and findings["GPU"]["level"] == findings["libcuda"]["level"] == "warning"
    assert findings["C compiler"]["level"] == findings["Python.h"]["level"] == findings["ptxas"]["level"] == "ok"
    assert "network file system (nfs4), so a job uses" in findings["Triton cache"]["text"]
    assert "is on nfs4" in findings["other cache"]["text"]
    assert findings["fork"]["level"] == ("ok" if TRITON >= (3, 6) else "warning")
    assert all(each["cure"] for each in findings.values() if each["level"] != "ok")
    assert len(outcome.compiles) == (TRITON >= (3, 0)) and not list(cluster.folder.rglob("*.cubin"))


@any_stack
def test_it_prints_what_a_bug_report_needs_and_no_secret(cluster):
    variables = {"TORCH_MIRROR": "Zq7Xw", "TRITON_DEBUG": "1", "COMPILE_ONCE_BASE_ARCHIVES": "memory://a:Zq7Xw@b,/none"}
    printed = cluster.run(lambda rank: doctor(rank)[1], env=variables)[0]
    expected = ("compile-once 0.", "system=Linux", "lightning=2.", "strict=True", "TRITON_DEBUG=1", "TORCH_MIRROR=***")
    assert all(text in printed for text in expected) and "Zq7Xw" not in printed


@pytest.mark.parametrize("spoil", [pytest.param(each, marks=any_stack) for each in machines.LACKS])
def test_doctor_names_the_missing_piece_and_the_cure(cluster, spoil):
    def scenario(rank):
        with_gpu(rank)
        rank.gpu.real_launchers = True
        spoil(rank)
        return doctor(rank, "--json")

    code, printed = cluster.run(scenario)[0]
    cause, cure = machines.LACKS[spoil]
    problems = [each for each in findings_of(printed).values() if each["level"] == "problem"]
    assert code == 1 and len(problems) == 2 and problems[-1]["topic"] == "trial"
    assert all(cause in each["text"] and cure in each["cure"] for each in problems)


@any_stack
def test_a_gpu_that_computes_or_miscomputes_and_a_driver_that_crashes_or_hangs(cluster):
    def scenario(rank):
        with_gpu(rank)
        results = []
        for effect in (lambda x: x.add_(1), lambda x: None, lambda x: os.kill(os.getpid(), signal.SIGKILL)):
            rank.gpu.effect = effect
            results.append(doctor(rank))
        hardware.query_gpus = signal.pause
        return *results, doctor(rank, "--timeout=0.2")

    healthy, wrong, crashed, hung = cluster.run(scenario)[0]
    assert healthy[0] == 0 and "launched it on GPU 0 and checked its result" in healthy[1]
    assert wrong[0] == 1 and "wrong numbers" in wrong[1] and wrong[1].endswith("a job would fail\n")
    assert crashed[0] == 1 and "crashed its process, with exit code -9" in crashed[1]
    assert hung[0] == 1 and "asking the driver for its GPUs did not end in 0.2 s" in hung[1]


@any_stack
def test_the_gpu_the_driver_and_the_toolkit_are_held_against_each_other(monkeypatch):
    def levels(findings):
        return [finding.level.value for finding in findings]

    def on(arch, *built):
        return GpuInfo([Gpu("card", arch, 1 << 30)], built)

    assert levels(hardware.check(on(89, "sm_80", "sm_86"))) == levels(hardware.check(on(120, "compute_90"))) == ["ok"]
    assert "torch has no code for card (sm_120" in hardware.check(on(120, "sm_80", "sm_90a"))[0].text
    assert "too old for Triton" in hardware.check(on(61, "sm_60"))[0].text
    assert levels(hardware.check(on("gfx90a", "gfx90a"))) == ["ok"]
    assert levels(hardware.check_toolkits("12.8", "12.8", "12.2", on(90))) == ["ok"]
    (old,) = hardware.check_toolkits("12.8", "13.0", "12.2", on(90))
    assert old.text == "it supports CUDA 12.2, but Triton's ptxas is of CUDA 13.0" and levels([old]) == ["problem"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(software.platform, "release", lambda: "5.15.153.1-microsoft-standard-WSL2")
    unusable, wsl = hardware.check(GpuInfo(has_device_files=True))
    assert levels([unusable]) == ["problem"] and wsl.topic == "WSL"


@any_stack
@pytest.mark.parametrize("launcher", ["variables", "srun"])
def test_under_a_launcher_rank_0_compares_the_nodes_and_all_exit_alike(cluster, launcher):
    def scenario(rank):
        socket.gethostname = lambda: f"node{rank.node}"
        hardware.query_gpus = GpuInfo
        if launcher == "srun":  # Of its three ranks, one never comes.
            numbers = {"SLURM_PROCID": rank.index, "SLURM_STEP_NUM_TASKS": 3, "MASTER_PORT": rank.port}
            os.environ.update({name: str(n) for name, n in numbers.items()}, SLURM_STEP_NODELIST="127.0.0.[1-3]")
            compare = multi_node.compare_nodes
            multi_node.compare_nodes = lambda info, own, _, show: (rank.meet("checked"), compare(info, own, 3, show))[1]
        else:
            rank.export_variables()
            if rank.index == 1:
                software.driver_release = lambda: "535.104"
                os.environ["CC"] = "ccache gcc"
        return doctor(rank)

    (code, printed), other = cluster.run(scenario, ranks=2, nodes=2)
    assert code == 1 and other == (1, "")
    if launcher == "srun":
        assert "rank 2 did not report" in printed
    else:
        assert "CC='ccache gcc' is not a program [rank 1 on node1]" in printed
        assert "they differ in driver" in printed and "535.104 on node1" in printed


@any_stack
def test_a_launcher_that_names_no_meeting_place_and_a_bad_timeout_are_refused(monkeypatch, capsys):
    assert launcher.first_host("gpu-a[03-07,11]-ib,cpu1") == "gpu-a03-ib" and launcher.first_host("a1,b[2-3]") == "a1"
    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2"})
    assert main(["doctor"]) == 2 and "Set MASTER_ADDR and MASTER_PORT" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--timeout", "nan"])
    assert "'nan' cannot be used" in capsys.readouterr().err
