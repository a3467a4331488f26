"""Runs whole programs, from a fresh interpreter and under real launchers."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from .ranks import free_port

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
SAMPLES = ROOT / "tests" / "samples"


def torchrun(ranks, python=sys.executable):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]


def composer(ranks):
    return [sys.executable, "-m", "composer", "-n", str(ranks), f"--master_port={free_port()}"]


def run(cluster, *command, env=None, timeout_s=300):
    """Gives what the program printed. Its caches and working folder are the test's own."""
    variables = os.environ | cluster.variables(cluster.folder) | (env or {})
    log = cluster.folder / "printed"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "cwd": cluster.folder, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), env=variables, **options)
    try:
        code = process.wait(timeout_s)
    finally:
        process.terminate()  # A launcher ends its ranks on this signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(log.read_text())
    assert code == 0
    return log.read_text()
