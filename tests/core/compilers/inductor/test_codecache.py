"""Damage to Inductor's own files. These graphs run on the CPU, for real, so their numbers count."""

import errno
import os
from pathlib import Path

import pytest
import torch

import compile_once
from compile_once.core.cache.checksums import Checksums
from rig import inductor
from rig.damage import DAMAGE, damage
from rig.stack import TORCH

pytestmark = [
    pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor has no graph cache by default"),
    pytest.mark.inductor_imported,
]

QUICK = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def computing(library, prepare=lambda rank: None):
    def scenario(rank):
        from torch._inductor import config

        config.cpp.simdlen = 1
        config.cpp.vec_isa_ok = False  # Saves building a test program for each instruction set.
        if hasattr(config, "cpp_cache_precompile_headers"):
            config.cpp_cache_precompile_headers = False
        with compile_once.activate(disable=not library) as job:
            prepare(rank)
            try:
                result = torch.compile(lambda x: x * 1234.0)(torch.ones(4)).tolist()
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
        return result, job.report().total.damaged

    return scenario


def test_damaged_code_and_libraries_are_made_again(cluster):
    run = lambda library: cluster.run(computing(library), env=QUICK, stand_in=False)[0]
    files = lambda pattern: [path for path in cluster.folder.glob(f"node0/inductor/{pattern}") if path.is_file()]
    right = [1234.0] * 4
    assert run(True) == (right, 0)
    (library,) = files("??/*.so")
    intact = library.read_bytes()

    # One bit of the constant in the machine code, and stock gives other numbers.
    constant = torch.tensor(1234.0).numpy().tobytes()
    library.write_bytes(intact.replace(constant, constant[:2] + bytes([constant[2] ^ 1]) + constant[3:]))
    assert run(False)[0] == [1242.0] * 4
    for path in files("??/*.py") + files("??/*.cpp"):
        path.write_text(path.read_text().replace("1234.0", "1235.0"))
    result, damaged = run(True)
    assert result == right and damaged >= 3

    # A stock process was killed in the link, so nothing of ours vouches for any file.
    library.write_bytes(b"")
    for checksum_file in files("compile-once-*/seals-v1/*"):
        checksum_file.unlink()
    assert "ImportError" in run(False)[0]
    assert run(True) == (right, 1)


@pytest.mark.any_stack
def test_damage_to_any_kind_of_file_is_found(cluster):
    """One job after another in one process, which forgets all that it has loaded in between."""
    kinds = ("one bit flipped", "halved", "deleted")

    def scenario(rank):
        from torch._inductor import utils

        inductor.install(rank)
        folder, found = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), {}

        def job():
            torch._dynamo.reset()
            utils.clear_caches()
            rank.gpu.loaded.clear()
            with compile_once.activate() as job:
                torch.compile(lambda x: x.exp())(torch.ones(8, 2048))
            return job.report().total.damaged

        job()
        binaries = set(rank.gpu.loaded)
        for how in kinds:
            files = [path for pattern in ("??/*", "fxgraph/*/*/*", "aotautograd/*/*") for path in folder.glob(pattern)]
            assert {path.suffix for path in files} == {".py", ".best_config", ""}
            for path in files:
                damage(path, how)
            found[how] = job() > 0, set(rank.gpu.loaded) <= binaries
        return found, job()

    found, damaged_at_last = cluster.run(scenario, env=QUICK)[0]
    assert found == {how: (how != "deleted", True) for how in kinds} and not damaged_at_last


@pytest.mark.any_stack
@pytest.mark.parametrize("how", [how for how in DAMAGE if how != "deleted"])
def test_a_checksum_shows_any_damage(tmp_path, how):
    checksums = Checksums(tmp_path / "private")
    checksums.put("graph", b"a pickled graph")
    assert checksums.verify("graph", (tmp_path / "graph").read_bytes())
    damage(tmp_path / "graph", how)
    assert checksums.verify("graph", (tmp_path / "graph").read_bytes()) is False
    checksums.close()


@pytest.mark.any_stack
def test_inductor_moves_on_when_its_disk_fills(cluster):
    def scenario(library):
        def run(rank):
            import sys

            from compile_once.core.cache import placement

            def full(event, arguments):
                is_a_write = event == "open" and arguments[2] & os.O_CREAT
                if is_a_write and str(arguments[0]).startswith(str(rank.cache / "inductor")):
                    raise OSError(errno.ENOSPC, "No space left on device")

            placement.local_bases = lambda: [os.environ["TMPDIR"]]
            inductor.install(rank)
            with compile_once.activate(disable=not library):
                sys.addaudithook(full)
                try:
                    torch.compile(lambda x: x + 1)(torch.ones(128))
                except Exception as error:
                    return str(error)
            return len(rank.gpu.loaded)

        return run

    assert "No space left" in cluster.run(scenario(False), env=QUICK)[0]
    outcome = cluster.run(scenario(True), env=QUICK)
    (warning,) = outcome.warnings
    assert outcome[0] and "No space left on device" in warning and "spare-inductor" in warning
