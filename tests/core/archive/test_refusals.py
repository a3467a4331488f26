"""An archive that refuses a request costs little, loses nothing, and is named with its real cause."""

import errno
import os
import sys
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import compile_once
from rig import kernels, servers
from rig.graph_jobs import on_new_nodes
from rig.ranks import wait_until

pytestmark = pytest.mark.any_stack
DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}


def launching(*tags, refuse=lambda mode, path: None, **settings):
    """The archive is a folder behind fsspec, which calls `refuse` before it opens a file."""

    def scenario(rank):
        class Bucket(LocalFileSystem):
            protocol = "bucket"

            @classmethod
            def _strip_protocol(cls, path):
                return super()._strip_protocol(str(path).removeprefix("bucket://"))

            def _open(self, path, mode="rb", *args, **kwargs):
                refuse(mode, path)
                return super()._open(path, mode, *args, **kwargs)

        fsspec.register_implementation("bucket", Bucket)
        with compile_once.activate(**{"archive": f"bucket://{rank.folder}/bucket"} | settings):
            kernels.launch(*tags)

    return scenario


def test_while_writes_are_refused_nothing_is_packed_again_and_afterwards_all_is_archived(cluster):
    def scenario(rank):
        archive, refused, packed = rank.folder / "archive", [], []

        def watch(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".draft") and len(refused) < 8:
                refused.append(True)
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            if event == "open" and str(arguments[0]).endswith("/fresh") and "w" in str(arguments[1]):
                packed.append(len(refused))

        sys.addaudithook(watch)
        with compile_once.activate(archive=archive, archive_limit_gb=5e-5) as job:
            kernels.launch(0, 1, 2)
            for number in range(8):
                with job.step("eval", number, first=True):
                    pass
                wait_until(lambda number=number: len(refused) > number)
        return [count for count in packed if count < 8]

    outcome = cluster.run(scenario, env=DEFAULTS)
    (warning,) = outcome.warnings
    assert outcome[0] == [0] and "Disk quota exceeded" in warning
    assert not on_new_nodes(cluster, launching(0, 1, 2, archive=cluster.folder / "archive"), env=DEFAULTS).compiles


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_a_use_that_cannot_be_noted_costs_no_hit(cluster, how):
    def refuse(mode, path):
        if "w" in mode:
            time.sleep(3600 * (how == "hangs"))
            raise OSError(f"Forbidden: {path}")

    cluster.run(launching(0, 1))
    outcome = on_new_nodes(cluster, launching(0, 1, refuse=refuse, archive_timeout_s=2), env=DEFAULTS)
    assert not outcome.compiles and (how == "hangs" or not outcome.warnings)


@servers.needs_s3
@pytest.mark.parametrize("code", ["AccessDenied", "ExpiredToken"])
def test_s3s_refusal_of_a_read_is_given_by_its_code(cluster, code):
    def refuse(mode, path):
        from botocore.exceptions import ClientError
        from s3fs.errors import translate_boto_error

        if "r" in mode:
            raise translate_boto_error(ClientError({"Error": {"Code": code, "Message": "no"}}, "GetObject"))

    cluster.run(launching(0))
    (warning,) = on_new_nodes(cluster, launching(0, refuse=refuse), env=DEFAULTS).warnings
    assert code in warning and "another user" not in warning


def test_a_full_disk_on_the_node_is_not_blamed_on_the_archive(cluster):
    def scenario(rank):
        def fill(event, arguments):
            if event == "open" and str(arguments[0]).endswith("/fresh"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        sys.addaudithook(fill)
        launching(0)(rank)

    (warning,) = cluster.run(scenario, env=DEFAULTS).warnings
    assert warning.startswith(f"WARNING {cluster.folder}/node0/") and "No space left" in warning
