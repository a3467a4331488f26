"""The manual's examples run, and its tables match their sources."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
import yaml

from compile_once.cli.main import make_parser
from compile_once.core import settings
from compile_once.core.diagnosis import causes
from compile_once.core.report import COUNTS
from rig import training
from rig.programs import EXAMPLES, ROOT
from rig.stack import needs_composer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

FALLBACK = ROOT / "docs/reference/fallback.md"


def blocks(language, pages=PAGES):
    found = []
    for page in pages:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            mark = needs_composer if "from composer" in code else pytest.mark.any_stack
            found.append(pytest.param(code, id=f"{page.stem}-{number}", marks=mark))
    return found


def names_for(code, rank):
    """What an example takes as given."""
    from lightning.fabric import Fabric

    if "from composer" in code:
        from rig.composer_model import Classifier, loader

        return {"build_model": Classifier, "loader": loader()}
    if "from transformers" in code:
        from rig import hf

        arguments = hf.TrainingArguments("out", use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no")
        return {"build_model": hf.Model, "arguments": arguments, "samples": hf.samples(32)}
    if "DistributedDataParallel" in code:
        rank.init_group()
    model = training.Classifier()
    model.train_dataloader = lambda: training.loader(16)
    return {
        "Trainer": lambda callbacks, **options: training.trainer(rank, *callbacks, **options),
        "Fabric": lambda **options: Fabric(accelerator="cpu", devices=2, **options),
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
        "model": model,
        "build_model": training.Net,
        "batch": torch.ones(4, 8),
        "step": lambda model, batch: model(batch).sum().backward(),
    }


@pytest.mark.parametrize("code", blocks("python", [page for page in PAGES if page != FALLBACK]))
def test_python_examples_share_their_kernels(cluster, code):
    def scenario(rank):
        rank.export_variables()
        exec(code, names_for(code, rank))

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(training.KERNELS - 1)
    assert not outcome.warnings


@pytest.mark.parametrize("code", blocks("python", [FALLBACK]))
def test_the_fallback_example_falls_back_with_the_note_that_the_manual_shows(cluster, code):
    def scenario(rank):
        from attention_fallback import inputs, triton_attention

        rank.init_group()
        names = dict(zip("qkv", inputs(torch.device("cpu")), strict=True), triton_attention=triton_attention)
        exec(code, names)
        rank.meet("done")
        return names["attention"].__name__

    outcome = cluster.run(scenario, ranks=2)
    assert outcome.values == ["scaled_dot_product_attention"] * 2
    shown = re.findall(r"^  (?:Likely cause|Cure|Config|Needs|GPU has):.*", (ROOT / "docs/errors.md").read_text(), re.M)
    assert len(shown) == 5 and all(line.replace("NVIDIA H200", "device 0") in outcome.log for line in shown)


@pytest.mark.any_stack
def test_shell_examples_parse_and_so_do_their_commands():
    job = list(yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text()))[-1]
    scripts = [block.values[0] for block in blocks("sh")] + job["spec"]["template"]["spec"]["containers"][0]["args"]
    assert (EXAMPLES / "slurm.sh").read_text() in scripts
    subprocess.run(["bash", "-n"], input="\n".join(scripts), text=True, check=True)
    commands = re.findall(r"(?:^compile-once|srun compile-once|-m compile_once) (.*)", "\n".join(scripts), re.MULTILINE)
    assert commands
    for command in commands:
        assert make_parser().parse_args(shlex.split(command, comments=True)).handler


@pytest.mark.any_stack
def test_the_look_up_has_every_error_that_a_note_knows_and_only_warnings_that_exist():
    others, ours = ((ROOT / "docs" / page).read_text() for page in ("errors.md", "reference/warnings.md"))
    assert all(re.search(pattern, others) for pattern in causes.BY_TEXT)
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    quoted = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| (.*?) \|", ours, re.MULTILINE)))
    assert quoted and not [text for text in quoted if text not in source]


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml_examples_are_parts_of_the_example_files(code):
    def is_part(part, whole):
        if isinstance(part, dict) and isinstance(whole, dict):
            return all(is_part(value, whole.get(key)) for key, value in part.items())
        return part == whole

    documents = (whole for file in EXAMPLES.glob("*.yaml") for whole in yaml.safe_load_all(file.read_text()))
    assert any(is_part(yaml.safe_load(code), whole) for whole in documents)


@pytest.mark.any_stack
def test_the_table_of_settings_is_their_declaration():
    rows = (f"| `{name}` | `{field.default}` | {field.metadata['doc']} |" for name, field in settings.FIELDS.items())
    assert "\n".join(rows) in (ROOT / "docs/reference/settings.md").read_text()


@pytest.mark.any_stack
def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([a-z_/]+(?:/|\.py))`", (ROOT / "docs/contributing/architecture.md").read_text())
    missing = {path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/core"))}
    assert paths and not missing


@pytest.mark.any_stack
def test_every_figure_of_the_report_is_explained():
    assert all(f"| `{name}` |" in (ROOT / "docs/reference/figures.md").read_text() for name in COUNTS)


@pytest.mark.any_stack
def test_the_tables_of_figures_are_those_of_the_saved_results(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    import summary

    rows = summary.read(ROOT / "benchmarks/results.jsonl")
    assert summary.tables(rows) in (ROOT / "docs/reference/benchmarks.md").read_text()
    assert not summary.broken_promises(rows)


@pytest.mark.any_stack
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
