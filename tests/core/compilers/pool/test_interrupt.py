"""Ctrl-C ends the process by SIGINT, whatever our threads do while it closes."""

import os
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import collections, time, compile_once
from compile_once.core.compilers.context import current_context
from compile_once.core.compilers.pool.queue import Batch

compile_once.activate()
pool = current_context().queue

def finish_a_compile():
    while not pool.closed:
        time.sleep(0.01)
    collections.namedtuple("KernelMetadata", "name")

pool.add(Batch("", 0, 1, lambda _: finish_a_compile(), lambda _: True))
raise {}
"""


@pytest.mark.any_stack
@pytest.mark.parametrize("error, code", [("KeyboardInterrupt", -signal.SIGINT), ("ValueError", 1)])
def test_the_exit_status_is_pythons_own_although_a_compile_ends_after_the_program(cluster, tmp_path, error, code):
    (script := tmp_path / "train.py").write_text(PROGRAM.format(error))
    variables = os.environ | cluster.variables(tmp_path) | {"COMPILE_ONCE_STRICT": "0"}
    assert subprocess.run([sys.executable, script], env=variables).returncode == code
