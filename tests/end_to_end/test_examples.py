"""The examples, the demo and the benchmark, run as their users run them."""

import importlib
import re
import shutil
import site
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from rig.programs import EXAMPLES, ROOT, composer, run, torchrun
from rig.stack import needs_composer, needs_triton_3

PYTHON = sys.executable


def assert_shared(output, ranks):
    assert output.count("[compile-once] sharing Triton kernels") == 1
    assert re.search(rf"\[compile-once\] {ranks} ranks?: 6 kernels compiled, .* 0 fallbacks", output)
    assert "[compile-once] warning" not in output and "eval loss" in output


@pytest.mark.any_stack
def test_the_demo_runs(cluster):
    output = run(cluster, "env", "-u", "TRITON_DEFAULT_FP_FUSION", PYTHON, EXAMPLES / "demo.py", "--ranks=2")
    assert "warning" not in output.lower()
    rows = {row[0]: row[1:] for row in re.findall(r"^(\w[\w ]+?) +([\d.]+) +([\d.]+)$", output, re.MULTILINE)}
    assert int(rows["compiles"][0]) > int(rows["compiles"][1]) == int(rows["distinct kernels"][1])
    assert rows["eval loss"][0] == rows["eval loss"][1]
    assert "no GPU: compiling real sm_90 binaries" in output


@pytest.mark.any_stack
@needs_triton_3
def test_the_raw_loop_runs_with_no_process_group(cluster):
    assert_shared(run(cluster, PYTHON, EXAMPLES / "raw_ddp.py"), 1)


@pytest.mark.any_stack
def test_the_raw_loop_runs_with_no_triton(cluster):
    hidden = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('raw_ddp', run_name='__main__')"
    output = run(cluster, PYTHON, "-c", hidden, env={"PYTHONPATH": str(EXAMPLES)})
    assert "with no usable Triton, sharing other" in output and "eval loss" in output


@pytest.mark.any_stack
@needs_triton_3
def test_lightning_runs_under_its_own_launcher(cluster):
    assert_shared(run(cluster, PYTHON, EXAMPLES / "lightning_trainer.py"), 2)
    assert len(list(cluster.folder.glob("node0/**/compile-once-*"))) == 1


@pytest.mark.any_stack
def test_lightning_runs_under_torchrun_from_a_yaml_entry(cluster):
    config = ["fit", "--config", EXAMPLES / "lightning_cli.yaml", "--trainer.devices=2", "--trainer.strategy=ddp"]
    config += ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]
    output = run(cluster, *torchrun(2), EXAMPLES / "lightning_trainer.py", *config)
    assert re.search(r"\[compile-once\] 2 ranks: 6 kernels compiled", output)
    assert "[compile-once] warning" not in output
    (logs,) = cluster.folder.glob("lightning_logs/*")
    assert "compile_once/compiled" in (logs / "metrics.csv").read_text()
    assert "warmup: true" in (logs / "config.yaml").read_text()


@pytest.mark.any_stack
def test_the_attention_falls_back(cluster):
    outcome = cluster.run(
        lambda rank: (rank.export_variables(), importlib.import_module("attention_fallback").main()), 2
    )
    assert outcome.output.count("trains with scaled_dot_product_attention") == 2
    assert "triton_attention failed on ranks 0, 1 with OutOfResources" in outcome.log
    outcome.assert_compiled_once(2)


@needs_composer
def test_composer_runs_under_its_launcher(cluster):
    assert_shared(run(cluster, *composer(2), EXAMPLES / "composer_trainer.py"), 2)


@pytest.mark.any_stack
def test_the_benchmark_runs_on_the_toy_model(cluster):
    runs = "toy:warmup:2", "toy:warmup:2:warm", "toy-raw:rank0-first:2", "toy:background:2"
    output = run(cluster, PYTHON, ROOT / "benchmarks/cold_start.py", *runs)
    assert re.findall(r'"compiles": (\d+)', output) == ["5", "0", "10", "5"]
    assert len(re.findall(r'"tuned_s": \d', output)) == 1


@pytest.mark.any_stack
def test_the_benchmark_gives_up_a_run_at_its_timeout_and_goes_on(cluster, capsys):
    with pytest.raises(AssertionError):
        run(cluster, PYTHON, ROOT / "benchmarks/cold_start.py", "toy:once:2", "toy-raw:once:1", "--timeout=0")
    assert capsys.readouterr().out.count("it did not end within 0 s") == 2


@pytest.mark.any_stack
def test_a_copy_installed_from_git_or_a_wheel_works_outside_the_checkout(cluster):
    project, venv = cluster.folder / "project", cluster.folder / "venv"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    subprocess.run([PYTHON, "-m", "venv", venv], check=True)
    pip = [venv / "bin/python", "-m", "pip", "--quiet"]
    run(cluster, *pip, "uninstall", "--yes", "setuptools")  # Python 3.11 brings one that is too old to build with.
    # A plain path gives the new environment this one's torch, but not its editable install, which is a .pth file.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "stack.pth").write_text(site.getsitepackages()[0])
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the project"]):
        run(cluster, *git, *arguments)
    run(cluster, *pip, "wheel", *offline, project)
    (wheel,) = cluster.folder.glob("compile_once-*.whl")
    run(cluster, *pip, "install", "--ignore-installed", *offline, f"git+file://{project}")
    shutil.rmtree(project)

    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if not name.endswith("RECORD")}
    assert files == {name: (packages / name).read_bytes() for name in files}
    assert len([name for name in files if name.endswith(".py")]) == len(list((ROOT / "src").rglob("*.py")))
    assert (packages / "compile_once/py.typed").exists()
    (installed,) = metadata.distributions(name="compile-once", path=[str(packages)])
    assert installed.metadata.get_all("Provides-Extra") == ["lightning", "composer", "transformers", "s3"]
    examples = shutil.copytree(EXAMPLES, cluster.folder / "examples")
    assert_shared(run(cluster, *torchrun(2, venv / "bin/python"), examples / "raw_ddp.py"), 2)
    unedited = run(cluster, venv / "bin/python", examples / "plain_ddp.py", env={"COMPILE_ONCE_AUTO": "1"})
    assert "compile_once.pth" in files and "first train step done after" in unedited
