"""A node's copy of a cache lasts only as long as the folder on the network mount that it stands in for."""

import os
import shutil

import pytest

from compile_once.core.cache import moved_copies
from compile_once.core.cache.run_dirs import LockedDir
from rig.programs import SAMPLES

pytestmark = pytest.mark.any_stack


@pytest.fixture
def copy_of(tmp_path):
    def find(name):
        (first := tmp_path / "local/triton").mkdir(parents=True, exist_ok=True)
        return moved_copies.copy_of(folder := tmp_path / name, moved_copies.creation_date(folder), first)

    return find


def delete(folder):
    """A folder that is made again at once could get the same date from a coarse clock."""
    shutil.rmtree(folder)
    moved_copies.creation_date(folder)
    (marker,) = folder.glob("*/created")
    os.utime(marker, (0, marker.stat().st_mtime + 1))


def test_a_copy_that_an_earlier_version_made_is_kept_until_its_folder_is_deleted(tmp_path, copy_of):
    (kernel := tmp_path / "local/triton/kernel").mkdir(parents=True)
    assert copy_of("nfs") == copy_of("nfs") == kernel.parent and kernel.exists()
    delete(tmp_path / "nfs")
    assert copy_of("nfs") == kernel.parent and not list(tmp_path.rglob("kernel"))


def test_a_live_job_keeps_its_copy_and_a_new_one_does_not_see_it(tmp_path, copy_of):
    (kernel := copy_of("nfs") / "kernel").touch()
    live = LockedDir(kernel.parent, shared=True)
    delete(tmp_path / "nfs")
    (newer := copy_of("nfs") / "newer").touch()
    assert kernel.exists() and newer.parent != kernel.parent
    live.close()
    assert copy_of("nfs") == newer.parent and newer.exists() and not kernel.exists()


def test_each_folder_has_a_copy_of_its_own_and_only_the_last_few_are_kept(tmp_path, copy_of):
    for number in range(6):
        copy = copy_of(f"job{number}")
        assert os.listdir(copy) == [moved_copies.ORIGIN]
        (copy / f"kernel{number}").touch()
        os.utime(copy / moved_copies.ORIGIN, (number, number))
    assert sorted(path.name for path in tmp_path.rglob("kernel*")) == ["kernel3", "kernel4", "kernel5"]


def test_the_sample_of_format_1_is_recognised(tmp_path):
    first = shutil.copytree(SAMPLES / "moved-copy-v1", tmp_path / "triton")
    assert moved_copies.copy_of("/home/cache", "1798596000000000000", first) == first and (first / "kernel").exists()
    assert (
        moved_copies.copy_of("/home/cache", "1798596000000000001", first) == first and not (first / "kernel").exists()
    )
