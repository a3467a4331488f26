"""`COMPILE_ONCE_AUTO=1` and `compile-once run`, in new interpreters and under real launchers.

There is no Slurm here, so srun is stood in for by a shell loop that sets its variables.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import compile_log
from rig.programs import EXAMPLES, ROOT, run, torchrun
from rig.ranks import free_port

pytestmark = pytest.mark.any_stack

PYTHON, KERNELS = sys.executable, 5
SRUN = """for task in 0 1; do
    SLURM_JOB_ID=4242 SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 "$@" & last=$!
done; wait $last && wait"""


def accelerate():
    where = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return [Path(PYTHON).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2", *where]


def run_auto(cluster, *command, **variables):
    usual = {"COMPILE_ONCE_AUTO": "1", "COMPILE_ONCE_STRICT": "0", "COMPILE_ONCE_REPORT_FILE": "reports/"}
    usual |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "RAY_USAGE_STATS_ENABLED": "0"}
    return run(cluster, *command, env=usual | {"PYTHONPATH": f"{EXAMPLES}:{ROOT / 'tests'}"} | variables)


def program(cluster):
    return shutil.copy(ROOT / "tests/rig/unedited.py", cluster.folder)


def script(cluster, text):
    (path := cluster.folder / "script.py").write_text(f"if True:{text}")
    return path


def our_lines(output):
    """Without advice and progress, which depend on the machine's speed."""
    return re.findall(r"\[compile-once\] (?!next, |compiling for)(.*)", output)


@pytest.mark.parametrize(
    ("start", "how", "variables"),
    [
        pytest.param(lambda: [PYTHON], "alone", {}, id="one process"),
        pytest.param(lambda: torchrun(2), "variables", {}, id="torchrun"),
        pytest.param(lambda: ["bash", "-c", SRUN, "srun", PYTHON], "srun", {}, id="srun"),
        pytest.param(accelerate, "variables", {}, id="accelerate"),
        pytest.param(lambda: [PYTHON], "lightning", {}, id="Lightning"),
        pytest.param(lambda: [PYTHON], "spawn", {}, id="mp.spawn"),
        pytest.param(lambda: [PYTHON], "fork", {}, id="forked ranks"),
        pytest.param(lambda: [PYTHON], "ray", {}, id="Ray Train", marks=pytest.mark.launchers),
        *(
            pytest.param(
                lambda: [PYTHON, "-m", "compile_once", "run"], how, {"COMPILE_ONCE_AUTO": ""}, id=f"run, {how}"
            )
            for how in ("lightning", "spawn")
        ),
    ],
)
def test_every_rank_is_active_and_the_job_has_one_opening_line_and_one_report(cluster, start, how, variables):
    output = run_auto(cluster, *start(), program(cluster), how, **variables)
    if how == "ray":  # It gives the root logger a handler, which prints the message alone.
        output = re.sub(r".*RayTrainWorker.*?0m (?=sharing|2 ranks|first train)", "[compile-once] ", output)
    ranks, lines = 1 if how == "alone" else 2, our_lines(output)
    compiles = compile_log.read(cluster.folder / "compiles")
    assert len(compiles) == len({each.key for each in compiles}) == KERNELS and "last loss" in output
    assert sum(line.startswith("sharing Triton kernels") for line in lines) == 1
    assert re.match(rf"{ranks} ranks?: {KERNELS} kernels compiled", lines[-2])
    assert lines[-1].startswith("first train step done after") and not any("warning" in line for line in lines)
    (file,) = cluster.folder.rglob("reports/*")
    saved = json.loads(file.read_text())
    assert len(saved["ranks"]) == ranks and (saved["job"]["id"] == "4242") == (how == "srun")


def test_a_process_that_never_imports_torch_loads_only_two_small_modules(cluster):
    listing = "import sys, importlib.util; importlib.util.find_spec('torch'); print(*sorted(sys.modules))"
    without, under = (set(run_auto(cluster, PYTHON, "-c", listing, COMPILE_ONCE_AUTO=on).split()) for on in ("", "1"))
    assert under - without - {"__future__"} == {"compile_once", "compile_once._startup"}


def test_a_tool_that_only_imports_torch_and_a_loader_that_compiles_say_nothing(cluster):
    tool = """
        import os, sys
        before = dict(os.environ)
        import torch
        print(type(torch.__spec__.loader).__name__, "triton" in sys.modules, os.environ == before)
        import no_gpu
        from rig import kernels

        no_gpu.install()
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: kernels.launch(0)))
    """
    for setting in ("1", "2m"):
        output = run_auto(cluster, PYTHON, script(cluster, tool), COMPILE_ONCE_WAIT_TIMEOUT_S=setting)
        assert output == "SourceFileLoader False True\n" and not (cluster.folder / "reports").exists()


def test_a_bad_setting_costs_the_job_one_warning_and_the_loss_is_stocks(cluster):
    start = lambda: (*torchrun(2), program(cluster), "variables")
    output = run_auto(cluster, *start(), COMPILE_ONCE_ARCHIVE="s3//bucket/kernels", COMPILE_ONCE_STRICT="1")
    (line,) = our_lines(output)
    assert "COMPILE_ONCE_ARCHIVE='s3//bucket/kernels' cannot be used" in line and "runs without compile-once" in line
    assert not cluster.entries()
    active = run_auto(cluster, *start())
    assert re.findall("last loss.*", output) == re.findall("last loss.*", active) and cluster.entries()


def test_inductors_workers_and_a_compiled_optimizer_run_as_under_activate(cluster):
    text = """
        import torch, types, no_gpu, compile_log
        from rig import driver, inductor

        rank = types.SimpleNamespace(gpu=driver.Gpu(seed=0), index=0)
        rank.gpu.install()
        compile_log.install(0, in_worker=inductor.in_worker)
        inductor.install(rank)
        weight = torch.ones(64, requires_grad=True)
        torch.compile(inductor.doubled)(weight).sum().backward()
        optimizer = torch.optim.SGD([weight], lr=0.1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(3):
            step()
        print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    workers = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    output = run_auto(cluster, PYTHON, script(cluster, text), **workers)
    lines, compiles = our_lines(output), compile_log.read(cluster.folder / "compiles")
    assert f"1 rank: {len(compiles)} kernels compiled, 0 received" in lines[-2] and "2 graphs lowered" in lines[-2]
    assert not any("warning" in line for line in lines) and len(list(cluster.folder.glob("reports/*"))) == 1
    stock = run_auto(cluster, PYTHON, script(cluster, text), COMPILE_ONCE_DISABLE="1", **workers)
    assert not our_lines(stock) and re.findall(r"graphs \d+", stock) == re.findall(r"graphs \d+", output)


def test_the_doctor_says_that_it_is_on_and_is_not_itself_activated(cluster):
    output = run_auto(cluster, PYTHON, "-m", "compile_once", "doctor", HOME=os.fspath(cluster.folder))
    assert re.search("ok +auto +COMPILE_ONCE_AUTO is on", output) and not our_lines(output)
