"""Each kernel is compiled once in a job. Compiles are counted at the compiler."""

import os
import pickle
import random
import sys
import time

import pytest
import torch
import torch.distributed as dist
import triton

import compile_once
from rig import kernels, training
from rig.ranks import wait_until
from rig.stack import TRITON, needs_triton_3


def launching(*tags, **settings):
    def scenario(rank):
        with compile_once.activate(**settings) as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch(*tags)
            return rank.gpu.loaded, job.report()

    return scenario


def test_stock_ranks_each_compile_every_kernel(cluster):
    assert len(cluster.run(launching(0, 1, disable=True), ranks=2, nodes=2).compiles) == 4


def test_rank_0_compiles_and_all_ranks_load_its_bytes(cluster):
    outcome = cluster.run(launching(0, 1, 2, leader_grace_s=60), ranks=4, nodes=2)
    outcome.assert_compiled_once(3)
    assert outcome.compilers == {0: 3}
    assert all(loaded == outcome[0][0] and len(loaded) == 3 for loaded, _ in outcome)
    for _, report in outcome:
        assert [(each.compiled, each.received) for each in report.ranks.values()] == [(3, 0), (0, 3), (0, 3), (0, 3)]
        assert report.total.compile_s > 0 and report.total.wait_s > 0 and report.total.fallbacks == 0
    lines = outcome.log.splitlines()
    start, summary, _ = (line for line in lines if "waited 5 s" not in line and "compiling for" not in line)
    assert "sharing Triton kernels on 4 ranks" in start
    assert "4 ranks: 3 kernels compiled" in summary and "9 received" in summary


def test_compiling_and_sharing_draw_from_no_random_stream(cluster):
    def scenario(rank):
        before = training.random_streams()
        triton.runtime.cache.random = random
        launching(0)(rank)
        return training.random_streams() == before

    assert cluster.run(scenario, ranks=2, nodes=2).values == [True, True]


def test_a_node_fetches_each_entry_once(cluster):
    def scenario(rank):
        from compile_once.core.distributed import blobs

        fetched, download = [], blobs.download
        blobs.download = lambda *args: fetched.append(args[1]) or download(*args)
        launching(0, 1, 2, leader_grace_s=60)(rank)
        return fetched

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    assert outcome[0] == outcome[1] == []
    assert len(outcome[2] + outcome[3]) == len(set(outcome[2] + outcome[3])) == len(cluster.entries(node=1))


def test_a_second_job_finds_everything_in_cache(cluster):
    cluster.run(launching(0, 1), ranks=2, nodes=2)
    outcome = cluster.run(launching(0, 1), ranks=2, nodes=2)
    assert not outcome.compiles
    assert outcome[0][1].total.cached == 4


def test_launchers_are_linked_once(cluster):
    def scenario(rank):
        rank.gpu.real_launchers = True
        return launching(0, 1)(rank)[1].total.launchers

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    assert 0 < len(outcome.links) == outcome[0]
    assert len(outcome.links) == len(list((cluster.folder / "node1").rglob("*.so")))


@needs_triton_3
@pytest.mark.skipif(TRITON < (3, 5) and not os.path.exists("/usr/bin/ld.lld"), reason="this Triton links with ld.lld")
def test_amd_kernels_and_host_binaries_are_built_once(cluster):
    def scenario(rank):
        from triton.backends.amd import driver

        rank.gpu.backend, rank.gpu.arch = "hip", "gfx90a"
        source = """#include <Python.h>
            static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "hip_launcher", NULL, -1, NULL};
            PyMODINIT_FUNC PyInit_hip_launcher(void) { return PyModule_Create(&module); }"""
        with compile_once.activate() as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch(0, 1)
                assert driver.compile_module_from_src(source, "hip_launcher").__name__ == "hip_launcher"
        return rank.gpu.loaded

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    outcome.assert_compiled_once(2)
    assert outcome.agree() and len(outcome.links) == 1
    assert len(list((cluster.folder / "node1").rglob("*.hsaco"))) == 2


def test_ranks_with_different_gpus_each_get_their_own_binary(cluster):
    def scenario(rank):
        rank.gpu.arch = (90, 80)[rank.index % 2]
        return launching(0, leader_grace_s=0.1)(rank)[0]

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    outcome.assert_compiled_once(2)
    assert outcome[0] == outcome[2] != outcome[1] == outcome[3]


def test_processes_with_no_store_share_through_their_node(cluster):
    def scenario(rank):
        with compile_once.activate():
            rank.meet("active")
            kernels.launch(0, 1)

    cluster.run(scenario, ranks=3).assert_compiled_once(2)


@pytest.mark.any_stack
def test_activation_works_after_the_process_group_and_without_with(cluster):
    def scenario(rank):
        rank.init_group()
        job = compile_once.activate()
        rank.meet("active")
        kernels.launch(0, 1)
        dist.destroy_process_group()
        kernels.launch(2 + rank.index)
        job.close()

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(4)
    assert not outcome.warnings


def test_the_process_group_can_be_destroyed_and_made_again_on_its_port(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            for turn in range(2):
                rank.meet(turn)
                rank.init_group()
                with job.barrier("step"):
                    kernels.launch(turn)
                    dist.all_reduce(torch.ones(1))
                dist.destroy_process_group()

    cluster.run(scenario, ranks=2, nodes=2).assert_compiled_once(2)


def test_a_file_store_is_named_and_the_job_runs(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            dist.init_process_group("gloo", f"file://{rank.run}/store", world_size=2, rank=rank.index)
            with job.barrier("step"):
                kernels.launch(0)

    outcome = cluster.run(scenario, ranks=2)
    outcome.assert_compiled_once(1)
    assert "not a TCPStore" in outcome.log


@pytest.mark.parametrize("library", [False, True])
def test_a_compile_error_reaches_every_rank_that_needs_the_kernel(cluster, library):
    def scenario(rank):
        with compile_once.activate(disable=not library, wait_timeout_s=3600, leader_grace_s=60) as job:
            rank.init_group()
            with pytest.raises(triton.compiler.CompilationError, match="no_such_name") as caught:
                kernels.undefined[(1,)](torch.ones(1))
            rank.meet("failed")  # The owner is alive and holds the traceback, so only its notice frees the others.
            with job.barrier("afterwards"):
                kernels.launch(0)
        return type(caught.value).__name__

    outcome = cluster.run(scenario, ranks=3, nodes=2, timeout_s=120)
    assert outcome.values == ["CompilationError"] * 3
    assert not library or len(outcome.compiles) == 1


def test_an_error_of_the_c_compiler_reaches_every_rank(cluster):
    def scenario(rank):
        rank.gpu.real_launchers = True
        with compile_once.activate(wait_timeout_s=3600):
            rank.init_group()
            with pytest.raises(Exception, match="exit status 1") as caught:
                kernels.launch(0)
            rank.meet("failed")
        return type(caught.value).__name__

    assert (
        cluster.run(scenario, ranks=2, nodes=2, env={"CC": "false"}, timeout_s=120).values == ["CalledProcessError"] * 2
    )


@pytest.mark.any_stack
@pytest.mark.parametrize("warm_node", [0, 1])
def test_a_warm_node_serves_a_cold_one_that_is_slower_than_the_timeout(cluster, warm_node):
    def scenario(library):
        def run(rank):
            with compile_once.activate(disable=not library):
                if rank.node == warm_node:  # Fills the cache, in a process that then forgets the kernels.
                    if not (child := os.fork()):
                        kernels.launch(0, 1)
                        os._exit(0)
                    os.waitpid(child, 0)
                else:
                    rank.before_each_compile(lambda: time.sleep(3600))
                rank.init_group(timeout_s=6)
                for tag in (0, 1):
                    dist.barrier()
                    if rank.node == warm_node and library:  # The cold rank gets to each kernel first.
                        rank.wait_for(tag)
                    kernels.launch(tag)
                    rank.signal(tag)
                    try:
                        dist.all_reduce(torch.ones(1))
                    except RuntimeError:
                        return "timed out"
            return "finished"

        return run

    assert cluster.run(scenario(False), ranks=2, nodes=2, may_die=[1 - warm_node])[warm_node] == "timed out"
    outcome = cluster.run(scenario(True), ranks=2, nodes=2)
    assert outcome.values == ["finished"] * 2
    assert outcome.compilers == {warm_node: 2}


def test_an_entry_that_is_on_no_list_is_offered_when_it_is_used(cluster):
    cluster.run(launching(0))

    def scenario(rank):
        from compile_once.core.exchange import warm_nodes

        warm_nodes.MAX_LISTS = 0
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                kernels.launch(0)

    assert not cluster.run(scenario, ranks=2, nodes=2).compiles


def test_a_listed_entry_that_is_damaged_is_declined_and_compiled(cluster):
    cluster.run(launching(0))
    next((cluster.folder / "node0").rglob("*.cubin")).write_bytes(b"")

    def scenario(rank):
        with compile_once.activate(leader_grace_s=0, wait_timeout_s=3600) as job:
            rank.init_group()
            dist.barrier()
            with job.barrier("step"):
                kernels.launch(*[0] * rank.index)

    assert cluster.run(scenario, ranks=2, nodes=2, timeout_s=120).compilers == {1: 1}


@pytest.mark.any_stack
def test_pipeline_stages_compile_their_own_kernels_and_pay_the_grace_once(cluster):
    def scenario(rank):
        from compile_once.core.exchange.wait_policy import GraceState

        graces, write = [], GraceState.write
        GraceState.write = lambda self, times, serves: (serves or graces.append(times), write(self, times, serves))
        with compile_once.activate(leader_grace_s=1) as job:
            rank.init_group()
            with job.barrier("step"):
                if rank.index:
                    dist.recv(torch.ones(1), rank.index - 1)
                kernels.launch(*range(10 * rank.index, 10 * rank.index + 4))
                if rank.index < 2:
                    dist.send(torch.ones(1), rank.index + 1)
            return list(graces)

    outcome = cluster.run(scenario, ranks=3, nodes=3)
    assert outcome.compilers == {0: 4, 1: 4, 2: 4}
    assert outcome.values == [[], [1], [1]]
    assert not outcome.warnings


def test_a_long_wait_names_the_kernel_and_the_rank(cluster):
    def scenario(rank):
        from compile_once.core.exchange import claims

        claims.NOTICE_S = 0.2
        heard = lambda: "has waited" in (rank.run / "log1").read_text()
        rank.before_each_compile(lambda: wait_until(heard))
        launching(0, leader_grace_s=60)(rank)

    assert "for kernel scale from rank 0" in cluster.run(scenario, ranks=2).log


@needs_triton_3
@pytest.mark.parametrize("keep_ir", [False, True])
def test_ir_is_sent_only_when_asked_for_and_can_be_read_either_way(cluster, keep_ir):
    def scenario(rank):
        with compile_once.activate(keep_ir=keep_ir, leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                kernel = kernels.scale[(1,)](torch.ones(32), 32, TAG=0, BLOCK=32)
            stages = sorted(kernel.asm) if rank.index else [name for name, _ in sorted(kernel.asm.items())]
            return kernel.asm["ptx"], kernel.asm.get("ttgir"), kernel.asm.get("hsaco"), stages, "llir" in kernel.asm

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.agree() and ".entry scale" in outcome[1][0]
    assert bool(list((cluster.folder / "node1").rglob("*.ptx"))) == keep_ir
    assert len(outcome.compiles) == (1 if keep_ir else 2)


@pytest.mark.skipif(TRITON < (3, 2), reason="an older Triton's entries always have their IR")
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_received_kernel_that_inductor_will_export_is_pickled_with_its_ir(cluster, is_exported):
    def scenario(rank):
        kernels.scale.inductor_meta = {"store_cubin": is_exported}
        with compile_once.activate(leader_grace_s=60) as job:
            rank.init_group()
            with job.barrier("step"):
                kernel = kernels.scale[(1,)](torch.ones(32), 32, TAG=0, BLOCK=32)
            return "ptx" in pickle.loads(pickle.dumps(kernel.asm))

    assert cluster.run(scenario, ranks=2, nodes=2).values == [True, is_exported]


@needs_triton_3
def test_tritons_debugging_switches_still_work(cluster):
    cluster.run(launching(0))
    dump = cluster.folder / "dump"
    switches = {"TRITON_ALWAYS_COMPILE": "1", "TRITON_KERNEL_DUMP": "1", "TRITON_DUMP_DIR": str(dump)}
    assert len(cluster.run(launching(0), env=switches).compiles) == 1
    assert list(dump.rglob("scale.ttgir"))


@pytest.mark.skipif(TRITON >= (3, 0), reason="only Triton 2 keys on the order of a set")
def test_keys_do_not_depend_on_the_hash_seed(cluster):
    import subprocess

    program = "import compile_once, rig.driver, rig.kernels as k; rig.driver.Gpu(0).install(); {}; k.launch(0)"
    for activation, entries in [("pass", 2), ("compile_once.activate()", 3)]:
        for seed in "12":
            variables = cluster.variables(cluster.folder) | {"PYTHONHASHSEED": seed, "PYTHONPATH": ":".join(sys.path)}
            subprocess.run([sys.executable, "-c", program.format(activation)], env=os.environ | variables, check=True)
        assert len(list(cluster.folder.rglob("*.cubin"))) == entries
