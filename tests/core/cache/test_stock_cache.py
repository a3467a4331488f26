"""Caches that users already have: a stock one to import, and one in a read-only image."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys

import pytest

import compile_once
from compile_once.cli.main import main
from rig import kernels
from rig.damage import damage
from rig.namespaces import mount, needs_mounts, private_mounts
from rig.programs import EXAMPLES
from rig.stack import needs_triton_3

HINT = "compile-once cache import"


def command(cluster, *words):
    def scenario(rank):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            code = main([*map(str, words), "--json"])
        return json.loads(printed.getvalue()) if code < 2 else code

    return cluster.run(scenario)[0]


def launching(*tags, **settings):
    def scenario(rank):
        with compile_once.activate(**settings) as job, job.step("train", 0):
            kernels.launch(*tags)
        return rank.gpu.loaded

    return scenario


@needs_triton_3
def test_a_stock_cache_is_mentioned_once_and_imported_without_its_damaged_kernels(cluster):
    stock = cluster.run(launching(*range(6), disable=True))
    assert [cluster.run(launching()).log.count(HINT) for _ in range(2)] == [1, 0]
    folders = sorted(path.parent for path in (cluster.folder / "node0/triton").glob("*/scale.cubin"))
    damage(folders[0] / "scale.cubin", "halved")
    (folders[1] / "scale.json").write_text("{")
    (folders[2] / "__grp__scale.json").unlink()
    (folders[3] / "__grp__scale.json").write_text(json.dumps({"child_paths": {"../../secret": ""}}))
    moved = shutil.copytree(cluster.folder / "node0/triton", cluster.folder / "moved here")

    assert command(cluster, "cache", "import", "--dry-run")["imported"] == 2 and not cluster.entries()
    found = command(cluster, "cache", "import", moved)
    assert (found["imported"], len(found["skipped"])) == (2, 4)
    assert command(cluster, "cache", "import")["present"] == 2
    assert command(cluster, "cache", "import", cluster.folder / "no such folder") == 2
    ours = cluster.run(launching(*range(6)))
    assert len(ours.compiles) == 4 and ours[0] == stock[0]


@pytest.mark.any_stack
def test_stats_and_doctor_show_what_the_caches_and_the_archive_hold(cluster):
    def scenario(rank):
        rank.gpu.arch = (80, 90)[rank.index]
        with compile_once.activate(archive=archive):
            kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))

    archive = cluster.folder / "archive"
    cluster.run(scenario, ranks=2, nodes=2)
    (in_archive,) = command(cluster, "cache", "stats", "--archive", archive)["caches"][0]["stacks"]
    (on_node,) = command(cluster, "cache", "stats")["caches"][0]["stacks"]
    assert (in_archive["entries"], in_archive["winners"]) == ({"sm_80": 2, "sm_90": 2}, 2)
    assert (on_node["entries"], on_node["winners"]) == ({"sm_80": 2}, 1)
    assert on_node["triton"] == in_archive["triton"] == [kernels.triton.__version__]

    from compile_once.core.doctor import archive as check

    def finding(address=archive, stack=on_node["stack"], gpus=("sm_90",), **settings):
        found = check.check(str(address), compile_once.Settings(**settings), stack, list(gpus))
        return f"{found.level.value}: {found.text}"

    assert finding().startswith("ok") and "for sm_80, sm_90" in finding()
    assert "another GPU" in finding(gpus=["sm_100"]) and "another torch" in finding(stack="0" * 16)
    assert finding(cluster.folder / "typo", archive_read_only=True).endswith("has no such folder")
    assert "cannot be reached" in finding("no-such-scheme://bucket")


@needs_triton_3
@needs_mounts
@pytest.mark.parametrize(("filled_by", "flags"), [("stock", "ro"), ("stock", "ro,noexec"), ("the library", "ro")])
def test_a_cache_in_a_read_only_image_is_read_and_new_kernels_go_elsewhere(cluster, filled_by, flags):
    def job(*tags, read_only, **settings):
        def scenario(rank):
            rank.gpu.real_launchers = True
            if read_only:
                private_mounts()
                mount("--bind", "-o", flags, rank.cache / "triton", rank.cache / "triton")
            return launching(*tags, **settings)(rank)

        return cluster.run(scenario)

    baked = job(0, read_only=False, disable=filled_by == "stock")
    ours = job(0, 1, read_only=True)
    assert len(ours.compiles) == 1 and baked[0].items() < ours[0].items()
    assert baked.links and bool(ours.links) == ("noexec" in flags)
    assert "the kernels that it holds are still read" in ours.log and HINT not in ours.log


@pytest.mark.any_stack
def test_the_recipe_builds_an_archive_from_which_a_new_node_compiles_nothing(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import no_gpu; no_gpu.install()\nfrom rig import kernels\nkernels.launch_tuned(kernels.tuned())\n"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ["bash", EXAMPLES / "build_archive.sh", archive := cluster.folder / "baked archive", script]
    subprocess.run(command, env=os.environ | cluster.variables(tmp_path) | paths, check=True)

    def scenario(rank):
        with compile_once.activate(archive=archive, archive_read_only=True):
            kernels.launch_tuned(kernels.tuned())
        return rank.gpu.timed

    outcome = cluster.run(scenario)
    assert outcome[0] == outcome.compiles == [] and "1 restored" in outcome.log
