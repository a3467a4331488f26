"""The manual's examples run, and its tables match their sources."""

import re
import sys

import pytest
import torch
import yaml

from compile_once.core import settings
from compile_once.core.report import COUNTS
from rig import training
from rig.programs import EXAMPLES, ROOT
from rig.stack import needs_composer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            mark = needs_composer if "from composer" in code else pytest.mark.any_stack
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=mark)


def names_for(code, rank):
    """What an example takes as given."""
    from lightning.fabric import Fabric

    if "from composer" in code:
        from test_composer import Classifier, loader

        return {"build_model": Classifier, "loader": loader()}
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


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_share_their_kernels(cluster, code):
    def scenario(rank):
        rank.export_variables()
        exec(code, names_for(code, rank))

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(training.KERNELS - 1)
    assert not outcome.warnings


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml_examples_are_parts_of_files_that_are_run(code):
    def is_part(part, whole):
        if isinstance(part, dict) and isinstance(whole, dict):
            return all(is_part(value, whole.get(key)) for key, value in part.items())
        return part == whole

    assert any(is_part(yaml.safe_load(code), yaml.safe_load(file.read_text())) for file in EXAMPLES.glob("*.yaml"))


@pytest.mark.any_stack
def test_the_table_of_settings_is_their_declaration():
    rows = (f"| `{name}` | `{field.default}` | {field.metadata['doc']} |" for name, field in settings.FIELDS.items())
    assert "\n".join(rows) in (ROOT / "docs/settings.md").read_text()


@pytest.mark.any_stack
def test_every_figure_of_the_report_is_explained():
    assert all(f"| `{name}` |" in (ROOT / "docs/raw-loop.md").read_text() for name in COUNTS)


@pytest.mark.any_stack
def test_the_tables_of_figures_are_those_of_the_saved_results(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    import summary

    rows = summary.read(ROOT / "benchmarks/results.jsonl")
    assert summary.tables(rows) in (ROOT / "docs/benchmarks.md").read_text()
    assert not summary.broken_promises(rows)


@pytest.mark.any_stack
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
