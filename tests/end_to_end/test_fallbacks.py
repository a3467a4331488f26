"""Each guarded step fails in turn, under default settings. The job must give stock's result, and warn once.

The guards are found in the source. If no scenario of `rig/guard_jobs.py` reaches one, its case fails: add a scenario.
"""

import fnmatch
import re

import pytest

from rig import guards
from rig.guard_jobs import SCENARIOS
from rig.ranks import Cluster

# The scenario to try first, by the first pattern that a guard's name matches. The others are tried if that one does
# not reach it, so a row only saves time, unless its scenario needs another stack.
FIRST_CHOICE = {
    "callbacks/*": "logged",
    "*:on_optimizer_step#*": "automatic",
    "*:register#*": "automatic",
    "*/archive/*": "upkeep",
    "*/collector.py:*": "upkeep",
    "*/publisher.py:*": "settled",
    "*/autotune/background.py:*": "background",
    "*:_tune_now#*": "background",
    "*/autotune/hooks.py:_prune#*": "warm_up",
    "*/kept_winners.py:*": "kept_winner",
    "*/autotune/*": "tuner",
    "*:needs_callers_thread#*": "tuner",
    "*/candidate_stages.py:*": "tuner",
    "*:set_note#*": "tuner",
    "*:notes#*": "tuner",
    "*/pool/queue.py:*": "tuner",
    "*:ranks_on_these_cpus#*": "tuner",
    "*/shared_cache.py:get#*": "tuner",
    "*:should_help#*": "tuner",
    "*:try_claim#*": "tuner",
    "*:states#*": "tuner",
    "*/error_notes/*": "kernel_error",
    "*/job.py:barrier#1": "kernel_error",
    "*:current_context#*": "forked_worker",
    "*:_install_hooks#*": "spawned_worker",
    "*_user_cache#*": "cache_manager",
    "*/verify.py:*": "verifying",
    "*/membership.py:claims#*": "lost_store",
    "*:_aborting#*": "interrupted_choice",
    "*/fallback/*": "choice",
    "*:refuse#*": "refused_warm_up",
    "*:may_give_up#*": "failing_warm_up",
    "*/warmup/*": "quick_warm_up",
    "*/extensions.py:*": "extension",
    "*/streaming.py:*": "streaming",
    "*:_end_start_delay#*": "early_pool",
    "*:move_away#*": "full_disk",
    "*:_build_library#*": "unshared_cpp_library",
    "*kernels.py:publish#*": "cpp_library",
    "*/cpp_kernels.py:*": "cpp_library",
    "*/tilelang.py:*": "tilelang_kernel",
    "*/cute.py:*": "cute_kernel",
    "*:_load_binary#*": "load_beside_a_compile",
    "*/pad_mm.py:*": "padding",
    "*/inductor/autotune.py:*": "templates",
    "*/coordinate_descent.py:*": "templates",
    "*/fusion.py:*": "templates",
    "*/select_algorithm.py:*": "templates",
    "*/best_configs.py:*": "cached_graph",
    "*/bundles.py:*": "cached_graph",
    "*:_load_graph#*": "cached_graph",
    "*:put_unless_known#*": "cached_graph",
    "*:keep_for_later_jobs#*": "cached_graph",
    "*/inductor/*": "graph",
    "*/pool/board.py:*": "graph",
    "*": "kernel",
}
TIME_LIMIT_S = 100  # Less than `wait_timeout_s`, so that a job fails the test if it waits for a deadline.
FROM_PEERS = ("did not enter", "the warm-up is skipped: on rank")  # What the others say of the rank that failed.

_stock_results = {}


def first_choice(guard):
    return next(SCENARIOS[name] for pattern, name in FIRST_CHOICE.items() if fnmatch.fnmatch(guard.name, pattern))


def case(guard):
    scenario = first_choice(guard)
    marks = pytest.mark.kernels if scenario.preload == "rig.preload_kernels" else scenario.needs
    return pytest.param(guard, id=guard.name, marks=marks or pytest.mark.any_stack)


@pytest.fixture
def run(cluster, libcuda):
    def on_new_nodes(scenario, guard):
        """With no guard, the job runs as on stock. Gives `None` if the job did not reach the guard."""

        def job(rank):
            if guard:
                guards.make_fail(guard, rank.run)
            return scenario(rank)

        (folder := cluster.folder / str(len(list(cluster.folder.iterdir())))).mkdir()
        env = scenario.env | {"COMPILE_ONCE_STRICT": "0", "COMPILE_ONCE_DISABLE": str(guard is None)}
        nodes = Cluster(folder, libcuda, scenario.preload)
        outcome = nodes.run(job, scenario.ranks, scenario.ranks, env=env, timeout_s=TIME_LIMIT_S)
        return outcome if guard is None or guards.has_failed(folder / "run0") else None

    return on_new_nodes


@pytest.mark.parametrize("guard", list(map(case, guards.find_all())))
def test_a_step_that_fails_costs_one_warning(run, guard):
    first = first_choice(guard)
    for scenario in [first, *(each for each in SCENARIOS.values() if each is not first and each.can_run)]:
        if outcome := run(scenario, guard):
            break
    else:
        pytest.fail(f"no scenario reaches {guard.name}, at line {guard.header.start}: add one to rig/guard_jobs.py")
    if scenario.work not in _stock_results:
        _stock_results[scenario.work] = run(scenario, None).values
    assert outcome.values == _stock_results[scenario.work]

    logged = re.findall(r"^(?:WARNING|\[compile-once\] warning:) (.*)", outcome.output, re.MULTILINE)
    warnings = [line for line in logged if not any(usual in line for usual in scenario.warns_of + FROM_PEERS)]
    assert len(warnings) == 1 and guards.MESSAGE in warnings[0], warnings
    assert "Traceback" not in outcome.output
