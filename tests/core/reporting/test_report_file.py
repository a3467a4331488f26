"""`report_file` replaces no link, pipe or device."""

import os
import subprocess

import pytest

import compile_once
from compile_once.core.reporting.report_file import SavedReport
from rig.namespaces import needs_mounts, private_mounts

pytestmark = pytest.mark.any_stack
DEFAULT = {"COMPILE_ONCE_STRICT": "0"}


def save_as(path):
    with compile_once.activate(report_file=path) as job, job.barrier("train"):
        pass


@pytest.mark.parametrize("kind", ["link", "dangling link", "hard link"])
def test_a_link_is_written_through(cluster, kind):
    link, target = cluster.folder / "latest.json", cluster.folder / "report.json"
    if kind != "dangling link":
        target.touch()
    (link.hardlink_to if kind == "hard link" else link.symlink_to)(target)
    assert not cluster.run(lambda _: save_as(link), env=DEFAULT).warnings
    assert link.samefile(target) and SavedReport.read(target).report.world_size == 1


@pytest.mark.parametrize("kind", ["pipe", "link to a pipe", "link to the log", "loop"])
def test_what_is_no_file_is_left_with_one_warning(cluster, kind):
    path = cluster.folder / "pipe"
    os.mkfifo(path)
    if kind != "pipe":
        path = cluster.folder / "link"
        path.symlink_to({"link to a pipe": "pipe", "link to the log": "/proc/self/fd/1", "loop": "link"}[kind])

    def scenario(_):
        print("before", flush=True)
        save_as(path)

    before = path.lstat().st_ino
    outcome = cluster.run(scenario, env=DEFAULT)
    assert len(outcome.warnings) == 1 and "set report_file to another" in outcome.log
    assert path.lstat().st_ino == before and (cluster.folder / "pipe").is_fifo() and "before" in outcome.output


@needs_mounts
def test_a_file_that_is_mounted_into_a_container_is_written(cluster):
    outside, inside = cluster.folder / "outside.json", cluster.folder / "inside.json"
    outside.touch()
    inside.touch()

    def scenario(_):
        private_mounts()
        subprocess.run(["mount", "--no-mtab", "--bind", outside, inside], check=True)
        save_as(inside)

    assert not cluster.run(scenario, env=DEFAULT).warnings
    assert SavedReport.read(outside).report.world_size == 1


def test_the_null_device_stands_for_no_report():
    assert compile_once.activate(report_file=os.devnull, disable=True).settings.report_file is None
