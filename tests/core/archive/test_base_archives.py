"""`base_archives` are read after `archive`, in order, and nothing is written to them or copied from them."""

import os
import shutil
import sys
import threading

import pytest

import compile_once
from rig import kernels, programs
from rig.graph_jobs import check_output, job_of, needs_graph_hooks, on_new_nodes

pytestmark = pytest.mark.any_stack
DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}


def launching(*tags, tuned=False, before=lambda: None, **settings):
    def scenario(rank):
        before()
        with compile_once.activate(**settings) as job:
            if rank.world > 1:
                rank.init_group()
            with job.barrier("step"):
                kernels.launch(*tags)
                if tuned:
                    kernels.launch_tuned(kernels.tuned(kernels.configs((64, 128))))
        return job.report().total, len(rank.gpu.timed)

    return scenario


def state_of(*folders):
    return [(path, path.stat().st_mtime_ns) for folder in folders for path in sorted(folder.rglob("*"))]


def test_each_layer_serves_and_the_jobs_own_archive_gets_only_what_is_new(cluster):
    image, team, own = (cluster.folder / name for name in ("image", "team", "own"))
    on_new_nodes(cluster, launching(0, tuned=True, archive=image))
    on_new_nodes(cluster, launching(1, archive=team))
    before = state_of(image, team)

    layers = DEFAULTS | {"COMPILE_ONCE_BASE_ARCHIVES": f"{image}, {team}"}
    layered = on_new_nodes(cluster, launching(0, 1, 2, tuned=True, archive=own), ranks=2, env=layers)
    assert len(layered.compiles) == 1 and [timed for _, timed in layered] == [0, 0] and not layered.warnings
    assert layered[0][0].restored == 3 and f"base archives: {image}, {team}" in layered.log
    on_warm_nodes = cluster.run(launching(0, 1, 2, tuned=True, archive=own), ranks=2, nodes=2, env=layers)
    assert not on_warm_nodes.compiles and state_of(image, team) == before

    alone = on_new_nodes(cluster, launching(0, 1, 2, tuned=True, archive=own, archive_read_only=True))
    assert (alone[0][0].restored, len(alone.compiles)) == (1, 4) and alone[0][1]


@pytest.mark.parametrize("fault", ["missing", "slow"])
def test_a_layer_that_fails_costs_the_job_one_warning_and_the_others_still_serve(cluster, fault):
    from compile_once.core.archive import storage

    bad, team = cluster.folder / "bad", cluster.folder / "team"
    on_new_nodes(cluster, launching(0, 1, 2, archive=team))

    def hang():
        real = storage._FileStorage.list
        storage._FileStorage.list = lambda own, path: threading.Event().wait() if own._root == bad else real(own, path)

    def scenario(rank):
        os.environ["RANK"] = str(rank.index)
        settings = {"base_archives": [bad, team], "archive_timeout_s": 2, "leader_grace_s": 0}
        return launching(rank.index, before=hang if fault == "slow" else bool, **settings)(rank)

    outcome = on_new_nodes(cluster, scenario, ranks=3, env=DEFAULTS)
    (warning,) = outcome.warnings
    assert str(bad) in warning and not outcome.compiles and not bad.exists()


def test_a_layer_that_fails_on_another_node_is_not_copied_up_by_rank_0(cluster):
    image, own = cluster.folder / "image", cluster.folder / "own"
    on_new_nodes(cluster, launching(0, archive=image))

    def scenario(rank):
        os.environ["RANK"] = str(rank.index)
        # The nodes have it at one path, and rank 2's lacks it.
        os.chdir(rank.run if rank.index == 2 else image.parent)
        with compile_once.activate(archive=own, base_archives=[f"/proc/self/cwd/{image.name}"], leader_grace_s=0):
            rank.init_group()
            for tag, index in enumerate((1, 2)):
                if rank.index == index:
                    kernels.launch(tag)
                rank.meet(f"launched-{tag}")

    assert len(on_new_nodes(cluster, scenario, ranks=3, env=DEFAULTS).compiles) == 1
    for tag, compiles in enumerate((1, 0)):
        assert len(on_new_nodes(cluster, launching(tag, archive=own, archive_read_only=True)).compiles) == compiles


@needs_graph_hooks
@pytest.mark.inductor_imported
def test_a_graph_comes_from_a_layer_and_stays_there(cluster):
    image, own = cluster.folder / "image", cluster.folder / "own"
    on_new_nodes(cluster, job_of(lambda _: check_output(), archive=image))
    outcome = on_new_nodes(cluster, job_of(lambda _: check_output(), archive=own, base_archives=[image]), ranks=2)
    assert [lowered for lowered, _ in outcome] == [[], []] and not outcome.compiles and not outcome.warnings
    assert not list(own.rglob("*.pack"))


@pytest.mark.slow
def test_the_recipes_archive_is_built_by_two_ranks_and_serves_three(cluster):
    image, script = cluster.folder / "image", programs.EXAMPLES / "plain_ddp.py"
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    programs.run(cluster, "bash", programs.EXAMPLES / "build_archive.sh", image, script, env=path | {"RANKS": "2"})
    shutil.rmtree(cluster.folder / "node0", ignore_errors=True)
    variables = {"COMPILE_ONCE_AUTO": "1", "COMPILE_ONCE_BASE_ARCHIVES": str(image)}
    output = programs.run(cluster, *programs.torchrun(3), script, env=variables)
    assert "3 ranks: 0 kernels compiled" in output and not list(cluster.folder.glob("node0/**/*.ptx"))
