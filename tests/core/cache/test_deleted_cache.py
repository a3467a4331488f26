"""The node's caches may be deleted while a job runs. Stock makes them again, and says nothing."""

import shutil
import stat
import threading

import pytest
import wrapt

import compile_once
from compile_once.core.archive import storage
from rig import kernels
from rig.graph_jobs import NO_WORKERS, check_output, job_of, needs_graph_hooks, on_new_nodes

DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}


def test_later_kernels_are_still_compiled_once_and_archived_from_a_private_folder(cluster):
    def job(is_deleted):
        def scenario(rank):
            with compile_once.activate(archive=rank.folder / "archive") as job:
                rank.init_group()
                for tag in range(2):
                    with job.barrier("train"):
                        kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))), 32 << tag, tag)
                    if is_deleted and tag == 0:
                        shutil.rmtree(rank.cache, ignore_errors=True)
                    rank.meet(f"step {tag}")
            return [stat.S_IMODE(path.stat().st_mode) for path in rank.cache.glob("triton/compile-once-*")]

        return on_new_nodes(cluster, scenario, ranks=2, env=DEFAULTS)

    first, later = job(True), job(False)
    first.assert_compiled_once(4)
    assert first.values == [[0o700]] * 2 and "Traceback" not in first.output
    assert all("on this node" in warning for warning in first.warnings)  # A pack may have been half made.
    assert len(later.compiles) <= 1  # The first winner's kernel, if it was deleted before it was archived.


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_pack_that_is_deleted_around_its_upload_is_not_blamed_on_the_archive(cluster, when):
    def job(rank, after_step=lambda: None):
        with compile_once.activate(archive=rank.folder / "archive") as job:
            with job.barrier("train"):
                kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))), 32, 0)
            after_step()

    def job_that_loses_a_pack(rank):
        def put(original, _, args, kwargs):
            if deleted.is_set():
                return original(*args, **kwargs)
            try:
                if when == "before":
                    shutil.rmtree(args[0].parent)
                return original(*args, **kwargs)
            finally:
                shutil.rmtree(args[0].parent, ignore_errors=True)
                deleted.set()

        deleted = threading.Event()
        wrapt.wrap_function_wrapper(storage._FileStorage, "put", put)
        job(rank, lambda: deleted.wait(60))

    first = on_new_nodes(cluster, job_that_loses_a_pack, env=DEFAULTS)
    assert ["on this node" in warning for warning in first.warnings] == [True]
    assert not on_new_nodes(cluster, job, env=DEFAULTS).compiles


@needs_graph_hooks
@pytest.mark.inductor_imported
@pytest.mark.any_stack
def test_graphs_from_before_and_after_reach_the_archive(cluster):
    def job(is_deleted):
        def work(rank):
            check_output(lambda x: x + 1)
            if is_deleted:
                shutil.rmtree(rank.cache / "triton", ignore_errors=True)
            check_output(lambda x: x * 3)

        return on_new_nodes(cluster, job_of(work, archive=cluster.folder / "archive"), env=NO_WORKERS | DEFAULTS)

    first, later = job(True), job(False)
    assert (first[0][0], later[0][0]) == (["forward"] * 2, []) and not first.warnings
