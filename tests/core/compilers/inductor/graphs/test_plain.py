"""A graph that is not plain is lowered by every rank, and the report says why. Ordinary graphs stay plain."""

import logging
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_rank

from rig.graph_jobs import NO_WORKERS, check_gradients, check_output, config, in_turn, job_of, needs_graph_hooks
from rig.stack import TORCH

pytestmark = [needs_graph_hooks, pytest.mark.inductor_imported]
aten = torch.ops.aten


def inductor(module):
    return __import__(f"torch._inductor.{module}", fromlist=["*"])


def adds(rank, function):
    assert torch.compile(function)(torch.zeros(4)).tolist() == [rank + 1] * 4


def custom_operator(name, fake=lambda x: x.clone()):
    custom = torch.library.custom_op(f"plain::{name}", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    custom.register_fake(fake)
    return custom


def lowering_of_a_custom_operator(rank):
    custom, lowering = custom_operator("lowered"), inductor("lowering")
    lowering.register_lowering(custom._opoverload)(lambda x: lowering.add(x, rank + 1))
    adds(rank, lambda x: custom(x))


def lowering_of_torchs_operator(rank):
    lowering = inductor("lowering")
    with mock.patch.dict(lowering.lowerings):
        lowering.register_lowering(aten.sin.default)(lambda x: lowering.add(x, rank + 1))
        adds(rank, lambda x: x.sin())


def decomposition(rank):
    with mock.patch.dict(inductor("decomposition").select_decomp_table(), {aten.sin.default: lambda x: x + rank + 1}):
        adds(rank, lambda x: x.sin())


def pattern(rank):
    matcher, patterns = inductor("pattern_matcher"), inductor("fx_passes.post_grad").pass_patterns[0]
    register = matcher.register_graph_pattern(matcher.CallFunction(aten.tan.default, matcher.Arg()), pass_dict=patterns)
    register(lambda match, x: match.replace_by_example(lambda x: x + rank + 1, [x]))
    with config().patch(pattern_matcher=True):
        adds(rank, lambda x: x.tan())
    patterns["call_function", aten.tan.default].pop()


def custom_pass(rank):
    class AddRank(inductor("custom_graph_pass").CustomGraphPass):
        def __call__(self, graph):
            (node,) = graph.find_nodes(op="call_function", target=aten.add.Tensor)
            node.args = (node.args[0], rank + 1)

        def uuid(self):
            return "the same on every rank"

    with config().patch(post_grad_custom_pre_pass=AddRank()):
        adds(rank, lambda x: x + 9)


def frozen_scalar(rank):
    class Shift(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.tensor(rank + 1.0))

        def forward(self, x):
            return x + self.shift

    with config().patch(freezing=True), torch.no_grad():
        adds(rank, Shift().eval())


def setting_of_autograds(rank):
    with config("_functorch").patch(max_dist_from_bw=3):
        check_output()


def own_choices(rank):
    class Choices(inductor("choices").InductorChoices):
        pass

    with inductor("virtualized").V.set_choices_handler(Choices()):
        check_output()


def reading_the_rank(rank):
    """Through a name that was imported before activation."""
    custom = custom_operator("reads", lambda x: (get_rank(), x.clone())[1])
    adds(0, lambda x: custom(x))


NOT_PLAIN = {
    lowering_of_a_custom_operator: "a lowering for plain.lowered.default is not torch's",
    lowering_of_torchs_operator: "a lowering for aten.sin.default is not torch's",
    decomposition: "a decomposition for aten.sin.default is not torch's",
    pattern: "a pattern for aten.tan.default is not torch's",
    custom_pass: "torch._inductor.config.post_grad_custom_pre_pass is neither at its default nor known to be safe",
    frozen_scalar: "torch._inductor.config.freezing is neither at its default nor known to be safe",
    setting_of_autograds: "torch._functorch.config.max_dist_from_bw is neither at its default nor known to be safe",
    own_choices: "Inductor's choices are made by Choices",
    reading_the_rank: "lowering one read the rank",
}


def test_each_rank_lowers_a_graph_that_is_not_plain_and_says_why(cluster):
    def work(rank):
        for case in NOT_PLAIN:
            in_turn(rank, case.__name__, lambda: case(rank.index))  # noqa: B023

    outcome = cluster.run(job_of(work, archive=cluster.folder / "archive"), ranks=2, nodes=2, env=NO_WORKERS)
    for lowered, figures in outcome:
        assert lowered == ["forward"] * len(NOT_PLAIN) and figures.not_shared == tuple(NOT_PLAIN.values())
    assert "graphs are not shared, as lowering one read the rank" in outcome.log and not outcome.warnings
    assert not any(b"graph-" in pack.read_bytes() for pack in cluster.folder.glob("archive/**/*.pack"))


@pytest.mark.any_stack
def test_a_setting_that_a_variable_made_is_no_default(cluster):
    def scenario(rank):
        import subprocess

        program = (
            "import torch._inductor.compile_fx\n"
            "from compile_once.core.compilers.inductor.graphs.plain import settings\n"
            "print([name for module in settings.SAFE for name in settings.changed(module)])"
        )
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    variables = {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_CPP_WRAPPER": "0", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
    assert cluster.run(scenario, env=variables | {"CI": ""})[0] == "['freezing', 'cpp.vec_isa_ok']\n"


@pytest.mark.any_stack
def test_a_lowering_that_communicates_is_made_by_all_at_once_and_never_early_or_from_the_archive(cluster):
    def before(rank, direction):
        with torch.utils._python_dispatch._disable_current_modes():
            dist.all_reduce(total := torch.tensor([1.0 if direction == "forward" else 10.0]))
            assert total.item() == (2 if direction == "forward" else 20)

    job = job_of(lambda _: check_gradients(), before, archive=cluster.folder / "archive")
    outcome = cluster.run(job, ranks=2, nodes=2, env=NO_WORKERS)
    for lowered, figures in outcome:
        assert lowered == ["forward", "backward"] and figures.not_shared == ("lowering one communicated",)
    assert "was blocked" not in outcome.log
    assert not any(b"graph-" in pack.read_bytes() for pack in cluster.folder.glob("archive/**/*.pack"))


def opaque_operators(rank):
    library = torch.library.Library("plain", "FRAGMENT")
    library.define("older(Tensor x) -> Tensor")
    library.impl("older", lambda x: x + 0, "CPU")
    library.impl("older", torch.empty_like, "Meta")
    custom = custom_operator("opaque")
    adds(0, lambda x: custom(torch.ops.plain.older(x)))


def registrations_for_other_operators(rank):
    lowering = inductor("lowering")
    lowering.register_lowering(custom_operator("unused")._opoverload)(lambda x: lowering.add(x, rank))
    with mock.patch.dict(lowering.lowerings):
        lowering.register_lowering(aten.erfinv.default)(lambda x: lowering.add(x, 1))
        check_output()


def torchtitans_settings(rank):
    wanted = {"wrap_inductor_compiled_regions": True, "max_autotune": True, "coordinate_descent_tuning": True}
    wanted |= {"max_pointwise_cat_inputs": 32, "max_complex_pointwise_cat_inputs": 32}
    check_output(options={name: value for name, value in wanted.items() if hasattr(config(), name)})


def every_mode(rank):
    from compile_once.core.compilers.inductor.graphs.plain import settings

    for options in sys.modules["torch._inductor"].list_mode_options().values():
        with config().patch(options):
            settings.check()
    check_output(mode="reduce-overhead")


def functional_collective(rank):
    from torch.distributed import _functional_collectives as collectives

    compiled = torch.compile(lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD) + 1)
    assert compiled(torch.ones(4)).tolist() == [3] * 4


@pytest.mark.parametrize("logs", [pytest.param(False, marks=pytest.mark.any_stack), True])
def test_ordinary_graphs_are_lowered_once(cluster, logs):
    cases = [opaque_operators, registrations_for_other_operators, torchtitans_settings, every_mode]

    def work(rank):
        if logs:
            torch._logging.set_logs(inductor=logging.DEBUG, aot=logging.INFO, output_code=True)
            torch._logging._internal.LOG_TRACE_HANDLER.root_dir = str(rank.run / "trace")
            torch._logging._internal.trace_log.addHandler(torch._logging._internal.LOG_TRACE_HANDLER)
        for case in cases:
            in_turn(rank, case.__name__, lambda: case(rank.index))  # noqa: B023
        functional_collective(rank.index)

    outcome = cluster.run(job_of(work), ranks=2, nodes=2, env=NO_WORKERS)
    assert [figures.not_shared for _, figures in outcome] == [()] * 2 and not outcome.warnings
    assert len(outcome[0][0] + outcome[1][0]) == len(cases) + 1
    assert bool(list(cluster.folder.glob("run0/trace/*"))) == logs


def test_all_that_torch_itself_sets_and_registers_is_plain(cluster):
    def work(rank):
        from compile_once.core.compilers.inductor.graphs.plain import origin, registrations, settings

        with config().patch(pattern_matcher=True):
            check_gradients()
        assert not registrations.foreign(inductor("decomposition").select_decomp_table())
        namespaces = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
        assert namespaces - origin.TORCH_NAMESPACES <= {"torchvision", "image"}  # Composer imports these.
        changed = {name for module in settings.SAFE for name in settings.changed(module)}
        changed.discard("error_on_custom_op_aliasing")  # torch turns it on where the variable CI is set.
        assert changed <= {"cpu_backend", "pattern_matcher", "cpp.vec_isa_ok", "compile_threads", "xpu.cutlass_dir"}
        known = lambda module: getattr(sys.modules.get(module), "_config", ())
        unknown = {name for module, safe in settings.SAFE.items() for name in safe if name not in known(module)}
        assert TORCH < (2, 16) or unknown == {"force_same_precision", "emulate_divison_rounding"}  # Older versions'.

    cluster.run(job_of(work), env=NO_WORKERS)
