"""Which tuners one rank times, and that all others run exactly as on stock. Timings are made up."""

import functools
import itertools
import sys
import types

import pytest
import torch
import torch.distributed as dist
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.autotuner import Autotuner

import compile_once
from compile_once.core.compilers.autotune import copies, harmless_hooks
from rig import kernels, pointer_kernels
from rig.stack import TRITON, needs_triton_3

needs_hooks = pytest.mark.skipif(TRITON < (3, 3), reason="this Triton's tuner takes no timer")
DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}
BLOCKS = (32, 64, 128)
NAMES = ["x"]
WORKSPACE = torch.ones(1)
calls = []


def zeroing(names):
    return lambda arguments: [arguments[name].zero_() for name in names if arguments[name] is not None]


def zero_one(arguments, name):
    if isinstance(tensor := arguments.get(name), torch.Tensor):
        tensor.fill_(0)


def zero_by_helper(arguments, reset_only=False):
    for name in NAMES:
        zero_one(arguments, name)


def set_shape(arguments):
    block = arguments["BLOCK"]
    arguments["x"].block_shape = [block, triton.cdiv(2 * block, 2)]


def extend_by_alias(_):
    alias = calls
    alias += [1]


def set_global(_):
    global calls
    calls = []


def import_more(_):
    import os  # noqa: F401


def counting():
    count = 0

    def hook(_):
        nonlocal count
        count = count + 1

    return hook


@pytest.mark.any_stack
def test_a_hook_is_harmless_only_if_it_can_do_no_more_than_zero_arguments_and_set_block_shapes():
    harmless = [zeroing(["x"]), zero_by_helper, set_shape, functools.partial(zero_one, name="x"), lambda _: None]
    others = [extend_by_alias, set_global, import_more, counting(), print, WORKSPACE.zero_]
    others += [lambda _: calls.append(1), lambda _: WORKSPACE.zero_(), lambda _, own=WORKSPACE: own.zero_()]
    others += [lambda given: given["x"].copy_(given["y"]), lambda given: given["x"].base.zero_()]
    others += [lambda _: dist.barrier(), lambda _: torch.manual_seed(0), lambda _: [print(each) for each in NAMES]]
    others += [lambda given: set_global(given), functools.wraps(zero_by_helper)(lambda _: calls.pop())]
    assert [hook for hook in harmless + others if harmless_hooks.is_harmless(hook)] == harmless


def unknown_tuners(rank, seen):
    """Each notes in `seen` every call of the program's code."""

    def note(name):
        return lambda *_, **__: seen.append(name)

    def timer(launch, quantiles):
        seen.append("timer")
        store.set(f"{len(seen)}/{rank.index}", "")
        store.wait([f"{len(seen)}/{index}" for index in range(rank.world)])
        return rank.gpu.time(launch, quantiles)

    class Rejecting(Autotuner):
        def _bench(self, *args, config, **meta):
            seen.append("_bench")
            return super()._bench(*args, config=config, **meta) if config.kwargs["BLOCK"] > 32 else [float("inf")] * 3

    class Wrapper:
        fn, arg_names = kernels.scale, kernels.scale.arg_names

        def run(self, *args, **kwargs):
            seen.append("wrapper")
            return self.fn.run(*args, **kwargs)

    store, configs = dist.distributed_c10d._get_default_store(), kernels.configs(BLOCKS)
    yield kernels.tuned(kernels.configs(BLOCKS, pre_hook=note("config")))
    yield kernels.tuned(configs, pre_hook=note("pre"))
    yield kernels.tuned(configs, post_hook=note("post"))
    yield kernels.tuned(configs, do_bench=timer)
    yield Rejecting(kernels.scale, kernels.scale.arg_names, configs, ["n"], None, None)
    yield triton.autotune(configs, ["n"])(Wrapper())
    patched = kernels.tuned(configs)
    patched._bench = lambda *args, **kwargs: seen.append("instance") or Autotuner._bench(patched, *args, **kwargs)
    yield patched
    inner = Autotuner._bench
    Autotuner._bench = functools.wraps(inner)(lambda *args, **kwargs: seen.append("class") or inner(*args, **kwargs))
    yield kernels.tuned(configs)
    Autotuner._bench = inner
    kernels.scale.add_pre_run_hook(note("pre-run"))
    yield kernels.tuned(configs)


@needs_hooks
def test_a_tuner_with_code_that_we_do_not_know_runs_exactly_as_on_stock_and_is_compiled_once(cluster):
    def scenario(rank, **settings):
        rank.gpu.milliseconds = lambda launch: launch.BLOCK if rank.index else 1000 / launch.BLOCK
        rank.gpu.effect = lambda x, *_: x.add_(1)
        seen = []
        with compile_once.activate(**settings):
            rank.init_group(timeout_s=60)
            for tuner in unknown_tuners(rank, seen):
                seen += [kernels.launch_tuned(tuner, x=(x := torch.zeros(32))), x[0].item()]
            rank.meet("done")
        return seen, [launch.BLOCK for launch in rank.gpu.launches]

    ours = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert ours.values == cluster.run(lambda rank: scenario(rank, disable=True), ranks=2, nodes=2).values
    ours.assert_compiled_once(len(BLOCKS))
    assert not ours.warnings and not list(cluster.folder.rglob("winner.json"))


@needs_hooks
def test_the_candidates_of_such_a_tuner_compile_side_by_side(cluster):
    def scenario(rank):
        rank.before_each_compile(lambda: rank.meet("compiling"))  # No compile ends until every rank is in one.
        with compile_once.activate():
            rank.init_group()
            kernels.launch_tuned(kernels.tuned(kernels.configs(pre_hook=lambda _: calls.append(1))))
            rank.meet("done")

    cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS).assert_compiled_once(len(kernels.BLOCKS))


def like_fla():
    """A timer with the names of fla's, which notes its calls."""
    module = sys.modules["fla.utils.env"] = types.ModuleType("fla.utils.env")
    module.triton, module.calls = triton, []
    source = """
def restore_cuda_stack(do_bench=None):
    def bench(launch, quantiles):
        calls.append("restored")
        return (do_bench or triton.runtime.driver.active.get_benchmarker())(launch, quantiles=quantiles)
    return bench
"""
    exec(source, vars(module))
    return module.restore_cuda_stack


@needs_hooks
def test_tuners_like_those_of_mamba_and_fla_have_one_winner_and_the_effect_of_one_launch(cluster):
    def scenario(rank):
        def effect(source, counter, target, *_):
            counter.add_(1)  # This one is copied only because a hook zeroes it.
            target.add_(1)

        zero_counter = lambda arguments, reset_only=False: arguments["counter"].zero_()
        all_options = [
            {"configs": kernels.configs(BLOCKS, pre_hook=zeroing(["counter"]))},
            {"configs": kernels.configs(BLOCKS), "pre_hook": zero_counter},
            {"configs": kernels.configs(BLOCKS[:2]), "reset_to_zero": ["counter"], "do_bench": like_fla()()},
        ]
        rank.gpu.effect, found = effect, []
        with compile_once.activate(leader_grace_s=60):
            rank.init_group()
            for size, options in enumerate(all_options):
                tensors = [torch.full((128,), 5.0, dtype=(torch.float32, torch.float16)[size % 2]) for _ in range(3)]
                tuner = triton.autotune(key=[], **options)(pointer_kernels.copy_over)
                tuner[(1,)](*tensors)
                found.append((tuner.best_config.kwargs["BLOCK"], [each[0].item() for each in tensors]))
            rank.meet("done")
        return found, [bool(options) for _, options in rank.gpu.timed], sys.modules["fla.utils.env"].calls

    (first, is_brief, restored), second = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert second == (first, [], []) and [values for _, values in first] == [[5, 1, 6]] * 3
    assert sum(is_brief) == 8 and len(restored) >= 2


@pytest.mark.skipif(TRITON < (3, 4), reason="needs tensor descriptors")
def test_a_hook_that_sets_a_block_shape_as_ligers_does_leaves_a_tuner_plain(cluster):
    def scenario(rank):
        from triton.tools.tensor_descriptor import TensorDescriptor

        rank.gpu.milliseconds = lambda launch: abs(launch.BLOCK - 32)
        rank.gpu.effect = lambda x, *_: x.base.add_(1)
        with compile_once.activate(leader_grace_s=60):
            rank.init_group()
            tuner = triton.autotune(kernels.configs((16, 32, 64), pre_hook=set_shape), [])
            tuner(pointer_kernels.through_descriptor)[(1,)](
                x := TensorDescriptor.from_tensor(torch.zeros(64, 64), [1, 4])
            )
            rank.meet("done")
        return x.block_shape, x.base[0, 0].item(), bool(rank.gpu.timed)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert outcome.values == [([32, 32], 1, True), ([32, 32], 1, False)] and not outcome.warnings
    outcome.assert_compiled_once(3)


@needs_triton_3
def test_what_another_thread_writes_during_a_timing_stays(cluster):
    def scenario(rank, **settings):
        def effect(x, *_):
            x[:32] = 1
            if len(rank.gpu.launches) == 1:
                ring[32:] = 7  # As a prefetcher would.

        rank.gpu.effect, ring = effect, torch.zeros(64)
        with compile_once.activate(**settings):
            kernels.launch_tuned(kernels.tuned(kernels.configs(BLOCKS)), x=ring)
        return ring.tolist()

    stock = cluster.run(lambda rank: scenario(rank, disable=True))
    assert cluster.run(scenario, env=DEFAULTS)[0] == stock[0] == [1] * 32 + [7] * 32


@pytest.mark.any_stack
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3),
    st.integers(0, 5),
    st.sampled_from([torch.int8, torch.bfloat16, torch.float64]),
)
def test_a_copy_has_the_layout_the_surroundings_and_the_aliases_of_its_argument(dimensions, offset, dtype):
    buffer, other = torch.arange(100).to(dtype), torch.ones(3)
    x = buffer.as_strided([size for size, _ in dimensions], [stride for _, stride in dimensions], offset)
    made = copies.make({"x": x, "pair": (buffer, 3), "other": other}, ["x"])
    assert made["other"] is other and made["pair"][1] == 3 and torch.equal(made["pair"][0], buffer)
    assert (made["x"].stride(), made["x"].data_ptr() % 16) == (x.stride(), x.data_ptr() % 16)
    made["pair"][0].fill_(101)
    assert made["x"].eq(101).all() and torch.equal(buffer, torch.arange(100).to(dtype))


def launches_that_need_the_programs_memory(rank):
    from compile_once.core.utils import resources

    x, far = torch.ones(32), 1 << 36
    yield "tune_on_every_rank names it", kernels.square, (torch.ones(64, 64), 0)
    yield "may wait for other GPUs", pointer_kernels.signalling, (x, 32, 0)
    yield "may wait for a value in memory", pointer_kernels.waiting, (x, 32, 0)
    yield None, pointer_kernels.persistent, (x, 32, 0)
    yield "not of its arguments", kernels.indirect, (torch.tensor([x.data_ptr()]),)
    yield "not of its arguments", pointer_kernels.displaced, (x, far)
    yield None, pointer_kernels.displaced, (x.half(), 16)
    yield "may hold offsets", pointer_kernels.scattered, (x, torch.tensor([far]))
    yield None, pointer_kernels.scattered, (x.half(), torch.tensor([16]))
    yield "no plain tensor", kernels.scale, (types.SimpleNamespace(data_ptr=x.data_ptr, dtype=x.dtype), 32, 0)
    yield "a much larger buffer", kernels.scale, (torch.empty(1 << 28, dtype=torch.float16)[:32], 32, 0)
    resources.free_memory = lambda: 0
    yield "no room", pointer_kernels.copy_over, (x, x, torch.ones(1 << 20))
    yield None, pointer_kernels.copy_over, (torch.ones(1 << 20), x, x.half())


@needs_triton_3
def test_every_rank_times_a_kernel_that_may_wait_or_whose_memory_cannot_be_copied(cluster):
    def scenario(rank):
        found = []
        with compile_once.activate(leader_grace_s=60, tune_on_every_rank="other, squ*"):
            rank.init_group()
            for reason, kernel, arguments in launches_that_need_the_programs_memory(rank):
                rank.gpu.timed.clear()
                triton.autotune(kernels.configs((16, 32)), [])(kernel)[(1,)](*arguments)
                found.append((reason, len(rank.gpu.timed)))
            rank.meet("done")
        return found

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert outcome[1] == [(reason, 2 * bool(reason)) for reason, _ in outcome[1]] and not outcome.warnings
    assert all(reason in outcome.log and timed == 2 for reason, timed in outcome[0] if reason)
    outcome.assert_compiled_once()


@needs_triton_3
def test_a_timing_that_waits_for_the_other_ranks_in_a_way_that_we_cannot_see_is_left_to_all(cluster):
    def scenario(rank):
        launches = itertools.count()
        rank.gpu.effect = lambda *_: rank.meet(f"launch {next(launches)}")
        with compile_once.activate(wait_timeout_s=3600):
            rank.init_group()
            kernels.launch_tuned(kernels.tuned(kernels.configs(BLOCKS)))
        return next(launches)

    outcome = cluster.run(scenario, ranks=3, nodes=2, env=DEFAULTS)
    assert outcome.values == [len(BLOCKS) + 1] * 3 and not outcome.warnings
    assert "timing did not end within 5 s" in outcome.log and not list(cluster.folder.rglob("winner.json"))
