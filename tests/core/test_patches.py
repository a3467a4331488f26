"""The table of patches is true of the installed versions, and a missing target is news."""

import importlib
import inspect
import re
import sys
from types import SimpleNamespace

import pytest
import wrapt

import compile_once
from compile_once.core import patch_table, patch_targets
from compile_once.core.patches import Patches
from rig import kernels, traces
from rig.programs import ROOT


def installed_targets(*, temporary):
    for patch in patch_table.PATCHES:
        for target in patch.targets:
            is_wanted = patch.is_temporary == temporary and not patch.only_reads
            if is_wanted and target.package in sys.modules and patch_targets.is_installed(target):
                yield target


def is_ours(value):
    function = getattr(value, "__func__", value)
    has_our_code = getattr(function, "__code__", None) and function.__code__.co_filename == inspect.getfile(Patches)
    return (
        value is tuple
        or has_our_code
        or getattr(function, "__globals__", {}).get("__name__", "").startswith("compile_once")
    )


def test_every_patch_lands_none_is_undeclared_and_closing_takes_all_back(cluster):
    def scenario(rank):
        def found(target):
            module = patch_targets.unlisted_module(target) or importlib.import_module(target.module)
            return inspect.getattr_static(patch_targets.owner_of(target, module), target.attributes[-1], None)

        def is_declared(name):
            module, _, attribute = name.rpartition(".")
            is_imported_copy = getattr(sys.modules.get(module), attribute, None) in map(found, targets)
            return is_imported_copy or any(target.path.replace(":", ".").endswith(name) for target in targets)

        landed = lambda target: is_ours(found(target))
        with compile_once.activate():
            missing = [target.path for _, target in patch_targets.all_missing()]
            targets = list(installed_targets(temporary=False))
            unpatched = [target.path for target in targets if not landed(target)]
            undeclared = [name for name in traces.patches() if not is_declared(name)]
        # A module that was imported meanwhile may hold a copy of another target's patch, which now does nothing.
        restored = [found(target) for target in targets if not landed(target)]
        left = [each.path for each in targets if landed(each) and inspect.unwrap(found(each)) not in restored]
        return missing, unpatched, undeclared, left, len(targets)

    outcome = cluster.run(scenario, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    *wrong, count = outcome[0]
    assert wrong == [[], [], [], []] and count > 20
    assert not outcome.warnings


@pytest.mark.any_stack
def test_a_call_that_a_hook_does_not_take_goes_to_the_original():
    owner = SimpleNamespace(time=lambda module, skip_cache=False: "stock")
    with Patches() as patches:
        patches.around(owner, "time", lambda original, module: "ours")
        assert [owner.time(1), owner.time(module=1)] == ["ours"] * 2
        assert [owner.time(1, True), owner.time(1, skip_cache=False)] == ["stock"] * 2


@pytest.mark.any_stack
def test_a_method_that_another_package_has_wrapped_still_gets_its_instance():
    class Pool:
        def submit(self, job):
            return self, job

    wrapt.wrap_function_wrapper(Pool, "submit", lambda submit, _, args, kwargs: submit(args[0] + 1))
    with Patches() as patches:
        patches.around(Pool, "submit", lambda original, pool, job: original(pool, job * 2))
        assert (pool := Pool()).submit(3) == (pool, 7)


def lose_two_targets():
    from triton.runtime.autotuner import Autotuner

    patch_table.TUNER_BENCH.targets = (patch_table.Target("triton.runtime.autotuner:Autotuner._renamed"),)
    patch_table.TUNER_PRUNING.targets = (patch_table.Target("triton.runtime.moved:Autotuner.check"),)
    assert not hasattr(Autotuner, "_renamed")


@pytest.mark.any_stack
def test_missing_targets_give_one_warning_for_the_lost_feature_and_the_job_goes_on(cluster):
    def scenario(rank):
        lose_two_targets()
        for _ in range(2):
            with compile_once.activate():
                winner = kernels.launch_tuned(kernels.tuned(kernels.configs((32, 64))))
        return winner

    outcome = cluster.run(scenario)
    (warning,) = outcome.warnings
    assert "has no triton.runtime.autotuner.Autotuner._renamed, so there is no shared tuning" in warning
    assert outcome[0] in (32, 64)


@pytest.mark.any_stack
def test_on_a_newer_torch_one_warning_names_every_feature_that_is_lost_and_so_does_the_doctor(cluster):
    def scenario(rank):
        from compile_once.cli.main import main

        sys.modules["torch"].__version__ = type(sys.modules["torch"].__version__)("2.99.0")
        patch_table.TRACED_GRAPH.targets = (patch_table.Target("torch._dynamo.output_graph:Renamed"),)
        with compile_once.activate(strict=False) as job:
            rank.init_group()
            with job.barrier("train"):
                kernels.launch(0)
        return rank.index or main(["doctor", "--alone"])

    outcome = cluster.run(scenario, ranks=2)
    (from_doctor,) = [line for line in outcome.output.splitlines() if line.startswith("warning  patches")]
    (warning,) = outcome.warnings
    capped = {each.purpose for each in (patch_table.GRAPH_KEY, patch_table.TRACE, patch_table.DESCENT)}
    for text in (warning, from_doctor):
        assert "torch 2.99.0 is newer than" in text and all(each in text for each in [*capped, "on repeated blocks"])


def test_doctor_shows_each_missing_target(cluster):
    def scenario(rank):
        from compile_once.cli.main import main

        lose_two_targets()
        return main(["doctor", "--alone"])

    outcome = cluster.run(scenario)
    lines = [line for line in outcome.output.splitlines() if line.startswith("warning  patches")]
    assert outcome[0] == 0 and len(lines) == 2
    assert "Autotuner._renamed" in lines[0] and "triton.runtime.moved" in lines[1]


@pytest.mark.any_stack
def test_every_internal_module_that_the_source_names_has_a_row():
    declared = {target.module for patch in patch_table.PATCHES for target in patch.targets}
    public = {"triton.language", "triton.testing", "triton.runtime", "triton.backends.compiler", "torch._inductor"}
    public |= {"torch._dynamo"}
    pattern = r"""(?:sys\.modules(?:\[|\.get\()"|import_module\("|from |import )((?:triton\.|torch[\w.]*\._)[\w.]+)"""
    named = {name for path in (ROOT / "src").rglob("*.py") for name in re.findall(pattern, path.read_text())}
    assert len(named) > 20 and named - declared - public == set()


def table():
    features = {}
    for patch in patch_table.PATCHES:
        mark = "briefly: " * patch.is_temporary + "read: " * patch.only_reads
        paths = (target.path.replace(":", ".").replace("torch._inductor", "inductor") for target in patch.targets)
        features.setdefault(patch.purpose, {}).setdefault(mark, {}).update(dict.fromkeys(paths))
    rows = ["| For the | Targets |", "|---|---|"]
    for purpose, by_mark in features.items():
        groups = (mark + ", ".join(f"`{path}`" for path in paths) for mark, paths in by_mark.items())
        rows.append(f"| {purpose} | {'; '.join(groups)} |")
    return "\n".join(rows) + "\n"


@pytest.mark.any_stack
def test_the_manuals_table_is_the_declared_one():
    assert table() in (ROOT / "docs/reference/patches.md").read_text()
