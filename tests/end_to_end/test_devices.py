"""A node on which each rank has a device of its own. One rank lowers a graph, and the others get stock's code.

With no GPU, `rig/fake_cuda.c` stands in for CUDA, and only the code is compared. On a GPU, which
`rig/several_devices.c` shows as several, losses and gradients are too.
"""

import re
import shutil

import pytest

from rig import device_jobs, device_programs, fake_cuda, graph_programs, models, several_devices
from rig.device_jobs import assert_same_code, lowerings, of_each_rank, run
from rig.ranks import Cluster
from rig.stack import TORCH

pytestmark = pytest.mark.skipif(TORCH < (2, 11), reason="graphs are moved between devices from torch 2.11")

# With the number of graphs that each has.
PLAIN = {
    device_programs.dropout: 2,
    device_programs.constants: 2,
    device_programs.no_inputs: 1,
    device_programs.users_kernel: 1,
    device_programs.template: 1,
    device_programs.cooperative_reduction: 1,
    device_programs.dynamic_shapes: 2,
    graph_programs.ddp_with_buckets: 4,
    graph_programs.cuda_graphs: 2,
}
SLOW_TO_COMPILE = {
    device_programs.flex_attention: 2,
    device_programs.checkpointed_dropout: 2,
    graph_programs.ddp: 2,
    graph_programs.fsdp2: 2,
}
# Times, counts, comments, the hash of the code with those, and names that only label a kernel in a profile or an error.
MAY_DIFFER = (
    r"_ns$|_us$|\.counter_deltas\.|Graph\.(source_code|cache_key|_fx_graph_cache_key)$|\.fx_graph_cache_info$"
    r"|\._cached_profiler_kwargs\.|\.fn\.(__module__|module|_fn_name|file_name|raw_src|repr\.value)$"
)


@pytest.fixture(scope="session")
def fake_variables(tmp_path_factory):
    return fake_cuda.build(tmp_path_factory.mktemp("fake_cuda"))


@pytest.fixture(scope="session")
def gpu_variables(tmp_path_factory):
    return several_devices.build(tmp_path_factory.mktemp("several_devices"), fake_cuda.DEVICES)


@pytest.fixture
def fake_node(cluster, libcuda, fake_variables):
    return Cluster(cluster.folder, libcuda, "rig.preload_inductor", **fake_variables)


@pytest.fixture
def gpu_node(cluster, libcuda, gpu_variables):
    return Cluster(cluster.folder, libcuda, "rig.preload_inductor", **gpu_variables)


def compare_with_stock(node, programs, to_verify=None):
    """Returns the outcomes with the library and on stock."""
    ours = run(node, programs)
    verified = run(node, to_verify or programs, verify=True)
    device_jobs.forget_graphs(node)
    stock = run(node, programs, disable=True)
    ours.assert_compiled_once()
    assert not ours.warnings + verified.warnings
    assert_same_code(ours, stock)
    for (_, figures, _), (results, checked, _) in zip(ours, verified, strict=True):
        assert not figures.not_shared and not figures.fallbacks and not checked.not_shared
        assert not checked.differences and checked.verified >= sum(len(each.code) for each in results.values())
    return ours, stock


def test_each_graph_is_lowered_once_and_each_rank_has_stocks_code_and_contexts(fake_node):
    ours, stock = compare_with_stock(fake_node, list(PLAIN), to_verify=[device_programs.constants])
    assert lowerings(ours) == {program.__name__: graphs for program, graphs in PLAIN.items()}
    assert lowerings(stock) == {program.__name__: 2 * graphs for program, graphs in PLAIN.items()}
    assert [contexts for *_, contexts in ours] == [contexts for *_, contexts in stock]


def test_an_archive_from_one_process_spares_other_devices_the_tracing_and_holds_what_they_would_save(fake_node):
    def from_archive():
        return run(fake_node, programs, devices=[12], archive=fake_node.folder / "archive")

    programs = [device_programs.constants, device_programs.checkpointed_dropout, graph_programs.cuda_graphs]
    run(fake_node, programs, devices=[1], archive=fake_node.folder / "archive")
    shutil.rmtree(fake_node.folder / "node0")
    moved, warm = from_archive(), from_archive()
    for outcome in (moved, warm):
        assert not outcome.compiles and not outcome.warnings
        assert not any(result.traced or result.lowered for result in outcome[0][0].values())
    assert moved[0][1].graphs_restored == 6 and not warm[0][1].graphs_restored

    device_jobs.forget_graphs(fake_node)
    _, own = (run(fake_node, programs, devices=[12]) for _ in range(2))
    assert_same_code(moved, own)
    assert moved[0][2] == own[0][2]
    assert not [path for path in device_jobs.differences_in_files(moved, own) if not re.search(MAY_DIFFER, path)]


def test_a_graph_whose_index_cannot_be_moved_is_lowered_by_each_rank(fake_node):
    programs = [device_programs.two_gpus, device_programs.text_that_names_a_gpu, device_programs.unknown_place]
    ours, warm = run(fake_node, programs), run(fake_node, programs)
    device_jobs.forget_graphs(fake_node)
    stock = run(fake_node, programs, disable=True)
    assert lowerings(ours) == lowerings(stock) and not any(lowerings(warm).values()) and not ours.warnings
    assert_same_code(ours, stock)
    assert_same_code(warm, stock)
    assert any("'_cuda_setDevice'" in reason for _, figures, _ in ours for reason in figures.not_shared)


def test_a_graph_with_python_that_may_read_the_index_is_traced_on_each_device(fake_node):
    programs = [device_programs.index_in_a_backward]
    _, ours = (run(fake_node, programs, devices=[index], archive=fake_node.folder / "archive") for index in (1, 12))
    device_jobs.forget_graphs(fake_node)
    assert_same_code(ours, run(fake_node, programs, devices=[12], disable=True))
    assert of_each_rank(ours, "lowered") == [{"index_in_a_backward": ["backward"]}]


def test_the_backward_is_lowered_beside_the_forward_with_the_layout_of_its_convolutions(fake_node):
    outcome = run(fake_node, [device_programs.convolutions])
    assert sorted(results["convolutions"].lowered for results, *_ in outcome) == [["backward"], ["forward"]]


def test_a_buckets_backward_that_is_lowered_beside_its_forward_is_not_lowered_again(fake_node):
    program = device_programs.buckets_that_save_their_results
    lowered = [each for results, *_ in run(fake_node, [program]) for each in results[program.__name__].lowered]
    assert sorted(lowered) == ["backward"] * 2 + ["forward"] * 2


def test_each_config_of_a_tiled_kernel_is_a_task_that_another_rank_can_take(fake_node):
    outcome = run(fake_node, [device_programs.tiled_kernel])
    outcome.assert_compiled_once()
    tasks = sum(results["tiled_kernel"].values[0][0] for results, *_ in outcome)
    assert tasks == len(outcome.compiles) > 2


@pytest.mark.parametrize(
    ("program", "settings", "dropped"),
    [
        (device_programs.small_and_hopeless_tiles, {}, 1),
        (device_programs.small_and_hopeless_tiles, {"quick_tuning": False}, 0),
        (device_programs.tiles_without_torchs_operator, {}, 0),
    ],
)
def test_a_hopeless_choice_of_a_template_reaches_ptxas_on_no_rank(fake_node, program, settings, dropped):
    outcome = run(fake_node, [program], **settings)
    assert [each.name for each in outcome.compiles].count("triton_mm") == 3 - dropped
    assert sum(figures.dropped for _, figures, _ in outcome) == dropped and not outcome.warnings


def test_without_quick_tuning_a_job_tries_the_choice_that_an_earlier_one_dropped(fake_node):
    run(fake_node, [device_programs.small_and_hopeless_tiles])
    outcome = run(fake_node, [device_programs.small_and_hopeless_tiles], quick_tuning=False)
    assert [each.name for each in outcome.compiles].count("triton_mm") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("programs", [PLAIN, SLOW_TO_COMPILE], ids=["plain", "slow_to_compile"])
def test_on_a_gpu_the_results_are_stocks_too(gpu_node, programs):
    ours, stock = compare_with_stock(gpu_node, list(programs))
    assert lowerings(ours) == {program.__name__: graphs for program, graphs in programs.items()}
    assert of_each_rank(ours, "values") == of_each_rank(stock, "values")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*models.TIMM, *models.TRANSFORMERS])
def test_a_model_has_stocks_code_loss_and_gradients(gpu_node, name):
    ours, stock = compare_with_stock(gpu_node, [models.program(name)])
    # An early backward's key may be guessed wrong.
    assert lowerings(stock)[name] / 2 <= lowerings(ours)[name] < lowerings(stock)[name]
    assert of_each_rank(ours, "values") == of_each_rank(stock, "values")
