"""Builds one stack at a time, runs the core tests on it, and removes it. Needs only the standard library."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .core import TESTS

ROOT = Path(__file__).resolve().parents[2]
PYTHON = "3.11"  # The only one on which every torch brings its Triton.
STACKS = {f"2.{minor}": PYTHON for minor in range(3, 17)} | {"2.3": "3.10", "2.16": "3.15"}
_DESCRIBE = """from importlib.metadata import version; from platform import python_version
print(f"torch {version('torch')}, Triton {version('triton')}, Python {python_version()}")"""


def stack(text):
    if not (found := re.fullmatch(r"(\d+\.\d+)(?::(3\.\d+))?", text)):
        raise argparse.ArgumentTypeError(f"expected a version of torch, as in 2.9, or 2.9:3.13 with a Python: {text!r}")
    return found[1], found[2] or STACKS.get(found[1], PYTHON)


class Trial:
    """All that is downloaded or built goes under `folder`, and all that is printed goes to `log`."""

    def __init__(self, uv, folder, log):
        self._uv, self._folder, self._log = uv, folder, log
        self._python = folder / "venv/bin/python"
        caches = ("UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR", "CONDA_PKGS_DIRS", "MAMBA_ROOT_PREFIX")
        self._variables = os.environ | {name: str(folder / name.lower()) for name in caches}

    def build(self, torch, python):
        """Gives the versions that were installed. Triton's is the one that torch requires."""
        self._run(self._uv, "venv", "--no-project", "--python", self._find_python(python), self._folder / "venv")
        lists = ("-r", "requirements/versions.txt", "-r", "requirements/tools.txt")
        self._run(self._uv, "pip", "install", "--python", self._python, f"torch=={torch}.*", *lists, "--editable", ".")
        describe = [self._python, "-c", _DESCRIBE]
        return subprocess.check_output(describe, stderr=self._log, text=True).strip()

    def test(self, jobs):
        return self._run(self._python, "-m", "pytest", "-q", "-n", jobs, "--dist=worksteal", *TESTS, check=False) == 0

    def _find_python(self, version):
        """An installed one, or else conda-forge's if there is a micromamba, or else one for uv to download."""
        is_installed = self._run(self._uv, "python", "find", "--no-project", "--system", version, check=False) == 0
        if is_installed or not shutil.which("micromamba"):
            return version
        prefix = self._folder / "python"
        self._run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", f"python={version}")
        return prefix / "bin/python"

    def _run(self, *command, check=True):
        options = {"cwd": ROOT, "env": self._variables, "stdout": self._log, "stderr": self._log}
        return subprocess.run(list(map(str, command)), check=check, **options).returncode


def try_stack(torch, python, options):
    """Prints one line, and gives whether the tests passed."""
    path = options.folder / f"torch-{torch}-python-{python}.log"
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, path.open("w") as log:
        trial = Trial(options.uv, Path(folder), log)
        try:
            versions = trial.build(torch, python)
        except subprocess.CalledProcessError:
            print(f"FAILED  torch {torch}, Python {python}: could not be installed; see {path}", flush=True)
            return False
        passed = trial.test(options.jobs)
    summary = path.read_text(errors="replace").strip().splitlines()[-1]
    print(f"ok      {versions}: {summary}" if passed else f"FAILED  {versions}: {summary}; see {path}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="make test-versions", description=__doc__)
    parser.add_argument("stacks", nargs="*", type=stack, metavar="TORCH[:PYTHON]", help="all of them by default")
    parser.add_argument("--uv", type=os.path.abspath, required=True)
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), required=True, help="for stack and logs")
    parser.add_argument("--jobs", default="2", help="the number of test processes")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = [try_stack(torch, python, options) for torch, python in options.stacks or STACKS.items()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
