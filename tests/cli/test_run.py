"""`compile-once run`: the script is unedited, and behaves as under plain Python."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy
import pytest

import compile_once
from compile_once.cli.main import main
from rig import inductor
from rig.programs import run, torchrun

pytestmark = pytest.mark.any_stack

THIRD_PARTY = "accelerate.test_utils.scripts.test_sync"


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")
def test_it_protects_a_training_script_that_ships_with_accelerate(cluster):
    """The script trains and checks its own gradients, and accelerate's variable makes it use `torch.compile`.

    Each rank trains a replica of its own, since one of its checks does not hold for a compiled DDP.
    """

    def scenario(rank):
        rank.init_group()
        rank.gpu.computes = True
        sys.path.insert(0, "")  # The entry that Python gives a command, which `run` replaces.
        inductor.install(rank)
        # The script draws its data with no seed. If a gradient comes out near zero, rounding alone fails its check.
        numpy.random.default_rng = lambda seed=None, make=numpy.random.default_rng: make(seed or 0)
        return main(["run", "-m", THIRD_PARTY])

    variables = {"ACCELERATE_DYNAMO_BACKEND": "inductor", "ACCELERATE_USE_CPU": "1", "HF_HUB_OFFLINE": "1"}
    outcome = cluster.run(scenario, ranks=2, nodes=2, env=variables | {"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    assert outcome.values == [0, 0] and not outcome.warnings
    outcome.assert_compiled_once()
    assert len(cluster.entries(0)) == len(cluster.entries(1)) > 0


def test_under_torchrun_it_is_active_before_the_first_import_and_the_arguments_are_the_scripts(cluster):
    (folder := cluster.folder / "project").mkdir()
    (folder / "beside.py").write_text(
        textwrap.dedent("""
        import os, pathlib, torch, no_gpu
        from rig import kernels, ranks

        here = pathlib.Path.cwd()
        rank = ranks.Rank(int(os.environ["RANK"]), world=2, nodes=1, folder=here, run=here, port=None)
        no_gpu.install()
        rank.meet("started")  # With no process group, one rank could end before the other has started.
        kernels.launch(0)
        rank.meet("launched")
        """)
    )
    (folder / "train.py").write_text("import beside, sys\nprint(f'{__name__} got {sys.argv}\\n', end='')\n")
    words = ["project/train.py", "-m", "--help", "--", "a b"]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = run(cluster, *torchrun(2), "-m", "compile_once", "run", *words, env=paths)
    assert output.count("__main__ got ") == 2 and output.count("train.py', '-m', '--help', '--', 'a b']") == 2
    assert re.search(r"2 ranks: 1 kernel compiled, 1 received", output) and "warning" not in output


@pytest.mark.parametrize("form", [["script.py"], ["-m", "script"]])
def test_the_scripts_exit_code_and_errors_are_its_own(cluster, form):
    def scenario(rank):
        def outcome_of(code):
            (rank.run / "script.py").write_text(code)
            importlib.invalidate_caches()
            try:
                return main(["run", *form])
            except BaseException as error:
                return type(error), error.args

        sys.dont_write_bytecode = True
        raises = "import compile_once\nraise compile_once.CompileOnceError('its own')"
        return [outcome_of(code) for code in ("pass", "raise SystemExit(7)", raises, "import no_such_module")]

    assert cluster.run(scenario)[0] == [
        0,
        (SystemExit, (7,)),
        (compile_once.CompileOnceError, ("its own",)),
        (ModuleNotFoundError, ("No module named 'no_such_module'",)),
    ]


SAVES_LATE = """
import atexit, pickle, sys, threading

class State: pass

def save(when):
    print(when, bool(pickle.dumps(State())), sys.argv[1:], __name__)

atexit.register(save, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("in a thread"))).start()
"""


@pytest.mark.parametrize("form", [["script.py"], ["-m", "script"], ["folder"]])
def test_the_scripts_main_outlives_it_and_deepspeeds_argument_reaches_it(cluster, form):
    (cluster.folder / "folder").mkdir()
    for name in ("script.py", "folder/__main__.py"):
        (cluster.folder / name).write_text(SAVES_LATE)
    stock = run(cluster, sys.executable, *form, "--local_rank=0", "-x")
    ours = run(cluster, sys.executable, "-m", "compile_once", "--local_rank=0", "run", *form, "-x")
    assert stock.count("True ['--local_rank=0', '-x'] __main__") == 2
    assert re.sub(r"\[compile-once\].*\n", "", ours) == stock
    assert "1 rank: nothing was compiled" in ours


def test_a_closed_pipe_prints_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    sample = next((Path(__file__).parents[1] / "samples").rglob("report*.json"))
    command = [sys.executable, "-m", "compile_once", "report", sample]
    with open(writing) as closed:
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_the_version_is_the_installed_one():
    assert compile_once.__version__ == importlib.metadata.version("compile-once")


def test_a_copy_without_package_metadata_runs(cluster):
    shutil.copytree(Path(compile_once.__file__).parent, cluster.folder / "vendored" / "compile_once")
    for package in ("filelock", "psutil", "wrapt", "typing_extensions"):
        spec = importlib.util.find_spec(package)
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (cluster.folder / "vendored" / source.name).symlink_to(source)
    output = run(cluster, sys.executable, "-S", "-m", "compile_once", "--version", env={"PYTHONPATH": "vendored"})
    assert output == "compile-once unknown\n"


def test_a_missing_script_or_module_is_named(cluster):
    outcome = cluster.run(lambda rank: [main(["run", *words]) for words in ([], ["no.py"], ["-m", "no.such"])])
    assert outcome[0] == [2, 2, 2]
    assert all(text in outcome.output for text in ("expects a script", "no script 'no.py'", "no module 'no.such'"))
