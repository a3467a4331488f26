"""Lets a test mount file systems that no other process sees."""

import ctypes
import os
import subprocess
from types import SimpleNamespace

import pytest

_CLONE_NEWNS = 0x20000

needs_mounts = pytest.mark.skipif(
    os.geteuid() != 0 or subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode != 0,
    reason="needs a mount namespace, which takes root",
)


def mounted(*mounts):
    """A stand-in for `psutil.disk_partitions`, for file systems that a test cannot mount."""
    table = [SimpleNamespace(mountpoint=str(point), fstype=kind) for point, kind in [("/", "ext4"), *mounts]]
    return lambda all: table


def private_mounts():
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def mount(*arguments):
    """The last argument is the mount point, which is made if need be. Call `private_mounts` first."""
    os.makedirs(arguments[-1], exist_ok=True)
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def tmpfs(point, options="rw"):
    mount("-t", "tmpfs", "-o", options, "tmpfs", point)
