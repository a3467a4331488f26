"""A slice of `make test-chaos`."""

import shutil
import tempfile
from pathlib import Path

import pytest

from chaos import job, schedule

pytestmark = pytest.mark.any_stack


@pytest.fixture(scope="module")
def reference(libcuda):
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    yield job.Reference(folder, libcuda)
    shutil.rmtree(folder, ignore_errors=True)


def test_jobs_under_random_faults_end_with_the_right_binaries(reference):
    results = [job.run(schedule.draw(seed), reference, f"seed{seed}") for seed in range(12)]
    assert all(any(result[figure] for result in results) for figure in ("halts", "graphs", "compiles", "damage found"))


def test_a_wrong_binary_would_be_noticed(reference, monkeypatch):
    monkeypatch.setitem(reference.binaries[90], 0, reference.binaries[90][1])
    with pytest.raises(AssertionError, match="loaded other bytes"):
        job.run(schedule.Schedule(0, work=[[0], [0]], nodes=[0, 1]), reference, "wrong")
