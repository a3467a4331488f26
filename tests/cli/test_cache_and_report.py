"""`compile-once cache` and `compile-once report`, on what real jobs left."""

import errno
import importlib
import json
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import compile_once
from compile_once.cli.main import main
from compile_once.core.archive import eviction
from compile_once.core.compilers.context import current_context
from rig import kernels
from rig.damage import damage
from rig.namespaces import mounted
from rig.programs import SAMPLES

pytestmark = pytest.mark.any_stack

SAMPLE = SAMPLES / "report-v1.json"


@pytest.fixture
def command(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


def launching(*tags, **settings):
    def scenario(rank):
        with compile_once.activate(**settings):
            kernels.launch(*tags)

    return scenario


def test_stats_verify_prune_and_clear_act_on_what_a_job_left(cluster, command, monkeypatch):
    cache, archive = cluster.folder / "my cache", cluster.folder / "archive"
    for tag in range(3):
        cluster.run(launching(tag, cache_dir=cache, archive=archive))
    (theirs := cache / "triton" / "stock.cubin").write_text("not ours")
    both = "--cache-dir", cache, "--archive", archive
    items = lambda: {row["kind"]: row["items"] for row in command("cache", "stats", *both, "--json")["caches"]}
    assert items() == {"Triton": 3, "archive": 3}
    assert "3 checked, 0 damaged" in command("cache", "verify", *both)

    for path in (next(cache.rglob("scale.cubin")), pack := next(archive.rglob("*.pack"))):
        damage(path, "halved")
    os.utime(pack, (0, 0))
    printed = command("cache", "verify", *both, code=1)
    assert "'scale.cubin' does not match" in printed and f"{pack.name}: it is cut short" in printed
    command("cache", "verify", *both, "--remove", "--dry-run", code=1)
    assert items() == {"Triton": 3, "archive": 3}
    command("cache", "verify", *both, "--remove")
    assert items() == {"Triton": 2, "archive": 2}

    size = command("cache", "stats", "--cache-dir", cache, "--json")["caches"][0]["bytes"]
    assert "would remove 1 " in command("cache", "prune", *both, "--limit-gb", 0.6 * size / 1e9, "--dry-run")
    assert "would remove 2 " in command("cache", "clear", *both, "--dry-run")
    assert items() == {"Triton": 2, "archive": 2}
    command("cache", "prune", *both, "--limit-gb", 0.6 * size / 1e9)
    assert items() == {"Triton": 1, "archive": 2}
    assert "; 2 in use" in command("cache", "clear", *both)
    monkeypatch.setattr(eviction, "IN_USE_S", -60)
    command("cache", "clear", *both)
    assert items() == {"Triton": 0, "archive": 0} and theirs.exists()


def test_clear_finds_a_jobs_caches_by_itself_and_leaves_what_a_live_job_uses(cluster):
    def scenario(rank):
        in_own_folders(rank)
        with compile_once.activate():
            kernels.launch(1)
            rank.meet("launched")
            if rank.index:
                rank.wait_for("cleared")
        if rank.index == 0:
            assert main(["cache", "clear"]) == 0
            rank.signal("cleared")

    cluster.run(launching(0))
    assert "removed 1 " in cluster.run(scenario, ranks=2).output
    assert len(cluster.entries()) == 1


def in_own_folders(rank):
    """So that the command finds none of the machine's caches."""
    from compile_once.core.cache import placement

    placement.local_bases = lambda: [os.environ["TMPDIR"]]
    os.environ["XDG_CACHE_HOME"] = str(rank.folder / "home")
    return placement


@pytest.mark.parametrize("has_cache_dir", [False, True])
def test_the_spare_folder_of_a_full_cache_is_cleared_once_its_job_has_ended(cluster, has_cache_dir):
    def scenario(rank):
        in_own_folders(rank)
        shells = dict(os.environ)

        def left():
            with mock.patch.dict(os.environ, shells):
                assert main(["cache", "clear"]) == 0
            return len(list(rank.folder.glob("tmp/*/spare/*/*/scale.cubin")))

        with compile_once.activate():
            root = current_context().root
            sys.addaudithook(lambda event, arguments: event == "os.rename" and refuse(Path(arguments[1]), root))
            kernels.launch(0)
            during = left()
        return during, left()

    def refuse(target, root):
        if target.parent == root:
            raise OSError(errno.ENOSPC, "No space left on device")

    variables = {"COMPILE_ONCE_CACHE_DIR": str(cluster.folder / "chosen")} if has_cache_dir else {}
    assert cluster.run(scenario, env=variables)[0] == (1, 0)


@pytest.mark.parametrize("where", ["host-*/triton", "triton"])
def test_a_cache_that_had_to_move_is_cleared(cluster, where):
    """To a folder for this host on a network mount, or away from a `cache_dir` that cannot be made."""

    def scenario(rank):
        placement = in_own_folders(rank)
        if where == "triton":
            os.environ["COMPILE_ONCE_CACHE_DIR"] = f"{__file__}/below a file"
        else:
            psutil.disk_partitions = mounted((rank.cache, "nfs"))
            placement.local_bases = list
        launching(0, archive="off")(rank)
        count = lambda: len(list(rank.folder.glob(f"**/compile-once-*/{where}/v1/*/*/scale.cubin")))
        return count(), main(["cache", "clear"]), count()

    assert cluster.run(scenario)[0] == (1, 0, 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cache", "stats", "--archive", "/no/such/folder"], "'/no/such/folder' is not a folder"),
        (["cache", "clear", "--archive", "s4://bucket"], "it has no 's4'"),
        (["cache", "prune", "--cache-dir", "/no/such/folder", "--limit-gb", "5G"], "with no unit"),
        (["cache", "stats", "--cache-dir", "null"], "'null' is not a folder"),
        (["report", "/dev/zero"], "it is not a JSON object"),
        (["report", "/no/such/file"], "COMPILE_ONCE_REPORT_FILE=report.json"),
        (["report", __file__], "cannot be read as a report"),
        (["report", SAMPLE, "--top", "0"], "expected 1 or more"),
        (["report", SAMPLE, "--trace", SAMPLE], "is the report itself"),
    ],
)
def test_bad_input_is_refused_with_the_cure(command, words, message):
    assert message in command(*words, code=2)


def test_the_report_names_builders_waiters_savings_and_misses(cluster, command):
    file, trace = cluster.folder / "logs/report.json", cluster.folder / "trace.json"

    def scenario(rank):
        from compile_once.core.entries import shared_cache

        shared_cache._NOTABLE_WAIT_S = 0.0
        rank.init_group()
        for tags in ([0, 1], [2]):  # Two activations, as for `fit` and then `test`.
            with compile_once.activate(report_file=file, leader_grace_s=60) as job, job.barrier("step"):
                kernels.launch(*tags)

    cluster.run(launching(0))
    damage(next(cluster.folder.rglob("scale.cubin")), "emptied")
    outcome = cluster.run(scenario, ranks=2, nodes=2)
    found = command("report", file, "--json", "--trace", trace)
    assert found["total"]["compiled"] == len(outcome.compiles) == 3
    assert [(row["rank"], "1" in row["waited_s"]) for row in found["slowest"]] == [(0, True)] * 3
    assert found["ranks"]["1"]["saved_s"] == pytest.approx(sum(row["seconds"] for row in found["slowest"]), abs=0.01)
    causes = {"its cached copy was damaged", "TAG changed from 0 to 1", "TAG changed from 1 to 2"}
    assert {row["why"] for row in found["misses"]} == causes
    assert "; rank 1 for" in command("report", file)

    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["rank 0", "rank 1"]
    spans = [(event["pid"], event["name"]) for event in events if event["ph"] == "X" and event["ts"] >= 0]
    assert spans.count((1, "compiled kernel scale")) == 3 <= spans.count((2, "waited for kernel scale"))


def test_a_miss_after_an_edit_or_an_eviction_is_explained(cluster, command):
    def scenario(addend):
        def run(rank):
            import torch

            source = f"import triton, triton.language as tl\n@triton.jit\ndef fill(x):\n    tl.store(x, {addend})\n"
            (rank.run / "mine.py").write_text(source)
            sys.path.insert(0, str(rank.run))
            with compile_once.activate(report_file=rank.folder / "report.json"):
                importlib.import_module("mine").fill[(1,)](torch.ones(1))

        cluster.run(run)
        return command("report", cluster.folder / "report.json", "--json")["misses"][0]["why"]

    assert "had never compiled it" in scenario(1)
    assert "its source" in scenario(2)
    for entry in cluster.entries():
        shutil.rmtree(entry)
    assert "evicted or deleted" in scenario(1)


def test_the_sample_of_format_1_opens_and_its_names_stay_text(command):
    printed = command("report", SAMPLE)
    assert "kernel add [2J" in printed and "\x1b" not in printed and "2.5 s of building was saved" in printed


@pytest.mark.parametrize("limit", ["ulimit", "container"])
def test_a_report_opens_whole_where_it_fits_and_is_refused_where_it_does_not(cluster, limit):
    fields = json.loads(SAMPLE.read_text())
    fields["ranks"]["0"]["events"] = fields["ranks"]["0"]["events"][:1] * 60_000
    (file := cluster.folder / "report.json").write_text(json.dumps(fields))

    def scenario(rank):
        from compile_once.core.utils import resources

        def with_room(times):
            room = times * file.stat().st_size
            if limit == "container":
                resources.free_memory = lambda: room
            else:
                resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, -1))
            return main(["report", str(file), "--trace", "trace.json"])

        codes = with_room(2), with_room(10)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        return codes, Path("trace.json").read_text().count('"ts"')

    outcome = cluster.run(scenario)
    assert outcome[0] == ((2, 0), sum(len(each["events"]) for each in fields["ranks"].values()))
    assert "is too large to open in the" in outcome.output


@given(st.data())
def test_a_report_with_any_field_changed_is_read_or_refused_with_our_error(data):
    fields = json.loads(SAMPLE.read_text())
    holder = data.draw(st.sampled_from([fields, *fields["ranks"]["0"]["events"], fields["ranks"]["0"]["figures"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.none() | st.floats() | st.text() | st.just([1]))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "report.json")).write_text(json.dumps(fields))
        assert main(["report", str(file), "--trace", f"{folder}/trace.json"]) in (0, 2)
