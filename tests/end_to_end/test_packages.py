"""The tuners of the packages that our users run stay plain. The launch is a stand-in, and timings are made up."""

import gc
import importlib
import importlib.util

import pytest
import torch
from triton.runtime.autotuner import Autotuner

import compile_once

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla and Liger")
DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}


def describe_a_gpu():
    """fla asks as it is imported."""
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_capability = lambda *_: (9, 0)


def test_no_tuner_of_fla_or_liger_has_code_that_keeps_one_rank_from_timing_it(cluster):
    def scenario(_):
        from compile_once.core.compilers.autotune import candidates, plain
        from compile_once.core.compilers.source.constants import KernelConstants
        from compile_once.core.compilers.source.spin_loops import has_spin_loop
        from compile_once.core.compilers.source.written_arguments import reaches_other_memory

        describe_a_gpu()
        with compile_once.activate():
            for module in ("fla.ops", "fla.modules", "liger_kernel.ops", "liger_kernel.ops.mlp"):
                importlib.import_module(module)
            tuners, reasons = [each for each in gc.get_objects() if issubclass(type(each), Autotuner)], {}
            for tuner in tuners:
                kernel = candidates.jit_function_of(tuner)
                sources = [function.src for function in KernelConstants(kernel, {}).functions]
                reason = plain.why_not(tuner, Autotuner._bench.__wrapped__, kernel, tuner.configs)
                if reason or any(map(has_spin_loop, sources)) or reaches_other_memory(kernel, sources, []):
                    reasons[kernel.__name__] = reason
            with_timer = [tuner for tuner in tuners if tuner._do_bench and plain.has_default_timer(tuner)]
            return reasons, len(with_timer), sum(bool(tuner.configs[0].pre_hook) for tuner in tuners)

    reasons, with_timer, with_hook = cluster.run(scenario, env=DEFAULTS)[0]
    assert not reasons and with_timer > 200 and with_hook >= 3


def test_an_operator_of_fla_is_timed_by_one_rank_and_the_archive_serves_new_nodes(cluster):
    def scenario(rank):
        describe_a_gpu()
        with compile_once.activate(archive=rank.folder / "archive", cache_dir=rank.run / f"cache{rank.node}"):
            from fla.ops.utils.cumsum import chunk_local_cumsum_scalar, chunk_local_cumsum_scalar_kernel

            rank.init_group()
            chunk_local_cumsum_scalar(torch.ones(1, 256 + 300 * rank.index, 2), chunk_size=64)
            rank.meet("done")
        return str(chunk_local_cumsum_scalar_kernel.fn.best_config), [options for _, options in rank.gpu.timed]

    first, again = (cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS) for _ in range(2))
    assert len({winner for winner, _ in [*first, *again]}) == 1 and not first.warnings
    assert sorted(any(timed) for _, timed in first) == [False, True]  # A brief timing has options.
    first.assert_compiled_once()
    assert not again.compiles and not any(timed for _, timed in again)
