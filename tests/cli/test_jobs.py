"""`compile-once report FOLDER`, on the files that real jobs have saved and on the samples."""

import json
import os
import shutil
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import compile_once
from compile_once import Figures, Report
from compile_once.cli.main import main
from compile_once.core.reporting.job_totals import JobTotals
from compile_once.core.reporting.report_file import SavedReport, read_totals
from rig import kernels
from rig.graph_jobs import on_new_nodes
from rig.programs import SAMPLES

pytestmark = pytest.mark.any_stack
HOSTILE = "../<script>alert(1)</script> 7"


def report(capsys, *words, code=0):
    assert main(["report", *map(str, words)]) == code
    printed = "".join(capsys.readouterr())
    return json.loads(printed) if "--json" in words else printed


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_each_job_saves_its_own_file_and_the_folder_gives_the_figures_across_them(cluster, capsys):
    folder, page, secret = cluster.folder / "reports", cluster.folder / "page.html", "memory://me:Zq7Xw@host/kernels"

    def scenario(rank):
        with compile_once.activate(archive=cluster.folder / "archive", base_archives=[secret]) as job:
            rank.init_group()
            with job.barrier("train"):
                kernels.launch(0, 1)

    def job(job_id):
        variables = {"SLURM_JOB_ID": job_id, "COMPILE_ONCE_REPORT_FILE": f"{folder}/", "COMPILE_ONCE_STRICT": "0"}
        return len(on_new_nodes(cluster, scenario, ranks=2, env=variables).compiles)

    compiles = [job(job_id) for job_id in ("99", "100", "100", HOSTILE)]
    files = sorted(folder.iterdir())
    assert len(files) == 4 and not any("Zq7Xw" in file.read_text() for file in files)
    (folder / "cut short.json").write_bytes(files[0].read_bytes()[:-9])
    os.mkfifo(folder / "pipe.json")
    capsys.readouterr()

    found = report(capsys, folder, "--json", "--html", page)
    cold, *warm = sorted(found["jobs"], key=lambda each: each["started_at"])
    assert [each["id"] for each in found["jobs"]] == [HOSTILE, "99", "100", "100"]
    assert [each["kernels_built"] for each in (cold, *warm)] == compiles == [2, 0, 0, 0]
    assert [each["kernel_hit_rate"] for each in (cold, *warm, found["total"])] == [0.5, 1, 1, 1, 14 / 16]
    assert 0 < cold["lost_gpu_hours"] <= 2 * cold["start_s"] / 3600 and all(each["saved_gpu_hours"] for each in warm)
    assert [(row["name"], row["jobs"], row["builds"]) for row in found["built_most_often"]] == [("kernel scale", 1, 2)]
    assert [row["file"] for row in found["skipped"]] == ["cut short.json", "pipe.json"]
    text = report(capsys, folder)
    assert "4 jobs: " in text and "cut short.json" in text
    assert HOSTILE in Page(page).texts and "script" not in Page(page).tags

    one = report(capsys, files[0], "--json", "--html", page)["job"]
    assert one["versions"]["compile-once"] == compile_once.__version__ and {"torch", "Triton"} <= one["versions"].keys()
    assert one["settings"]["base_archives"] == ["memory://me:***@host/kernels"] and "Settings" in Page(page).texts


def test_a_job_loses_its_slowest_ranks_time_on_every_gpu_but_no_wait_that_is_not_for_a_compile():
    def totals(*ranks):
        found = JobTotals.of(Report(dict(enumerate(ranks)), len(ranks)), [])
        return found.lost_s, found.saved_s

    assert totals(Figures(working_s=10), Figures(waited_s=9, saved_s=10), Figures()) == (30, 1)
    assert totals(Figures(working_s=1), Figures(waited_s=600)) == (2, 0)


def test_both_formats_are_listed_whether_or_not_a_tool_has_written_them_again(tmp_path, capsys):
    for sample in SAMPLES.glob("report-v*.json"):
        shutil.copy(sample, tmp_path)
        text = json.dumps(json.loads(sample.read_text()), indent=2)
        (tmp_path / f"{sample.stem} indented.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert read_totals(tmp_path / sample.name) == read_totals(tmp_path / f"{sample.stem} indented.json")
    found = report(capsys, tmp_path, "--json")
    assert [each["id"] for each in found["jobs"]] == ["4242", "4242", "report-v1", "report-v1 indented"]
    saved = SavedReport.read(SAMPLES / "report-v2.json")
    assert saved.report.total.compiled == 5 and saved.report.job.settings["warmup"] is False and saved.events[1]


def test_an_empty_folder_and_a_trace_of_a_folder_are_refused(tmp_path, capsys):
    assert "COMPILE_ONCE_REPORT_FILE=" in report(capsys, tmp_path, code=2)
    assert "name a file in it" in report(capsys, tmp_path, "--trace", tmp_path / "trace", code=2)


@given(st.data())
def test_a_first_line_with_any_field_changed_is_read_or_skipped(data):
    first, second = (SAMPLES / "report-v2.json").read_text().split("\n", 1)
    head = json.loads(first[:-1] + "}")
    holder = data.draw(st.sampled_from([head, head["job"], head["totals"], head["totals"]["builds"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.none() | st.floats() | st.text() | st.just([1]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "report.json").write_text(f"{json.dumps(head)[:-1]},\n{second}")
        assert main(["report", folder, "--html", f"{folder}/page.html"]) == 0
