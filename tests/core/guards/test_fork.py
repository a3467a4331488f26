"""The fork guard."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import compile_log
import compile_once
from rig import kernels, programs
from rig.stack import TORCH, TRITON
from rig.training import Collecting, workers_survive


class Compiling(Collecting):
    def __getitem__(self, index):
        kernels.launch(0, 100)
        if TORCH >= (2, 7):
            from torch._inductor.async_compile import AsyncCompile

            return AsyncCompile.submit(lambda: index).result()
        return index


@pytest.mark.skipif(TRITON >= (3, 2), reason="later versions of Triton stop their thread pool")
@pytest.mark.parametrize("library", [False, True])
def test_workers_forked_after_a_compile_neither_crash_nor_hang(cluster, library):
    def scenario(rank):
        with compile_once.activate(disable=not library):
            gc.disable()  # The fault needs the compiler's dead cycle to be there at the fork.
            for tag in range(4):
                kernels.normalise[(1,)](torch.ones(64), TAG=tag)
            return workers_survive(60 if library else 8)

    assert cluster.run(scenario)[0] == library


@pytest.mark.parametrize("library", [False, True])
def test_a_child_leaves_a_dead_cycle_to_its_parent(cluster, library):
    """A gloo group stands in for the CUDA objects that the GPU tests use."""

    def scenario(rank):
        with compile_once.activate(disable=not library):
            gc.disable()
            cycle = [torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)]
            cycle.append(cycle)
            del cycle
            return workers_survive(60 if library else 8)

    assert cluster.run(scenario)[0] == library


@pytest.mark.parametrize("collecting", [False, True])
def test_the_collector_is_left_as_it_was_on_both_sides(cluster, collecting):
    def child_state():
        if not (child := os.fork()):
            os._exit(gc.isenabled() + 2 * bool(gc.get_freeze_count()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def scenario(rank):
        gc.unfreeze()  # Ranks start with what the rig froze.
        (gc.enable if collecting else gc.disable)()
        with compile_once.activate():
            guarded = child_state()
        return guarded, child_state(), gc.isenabled(), gc.get_freeze_count()

    assert cluster.run(scenario)[0] == (collecting + 2, collecting, collecting, 0)


def test_a_fork_waits_for_a_thread_that_is_starting_a_process(cluster):
    def scenario(rank):
        starting, execute = threading.Event(), subprocess.Popen._execute_child
        subprocess.Popen._execute_child = lambda *args: (starting.set(), time.sleep(0.3), execute(*args))
        blocked = []
        for library in (False, True):
            with compile_once.activate(disable=not library):
                starting.clear()
                thread = threading.Thread(target=subprocess.check_output, args=(["true"],))
                thread.start()
                starting.wait()
                if not (child := os.fork()):
                    time.sleep(3600)
                thread.join(60 if library else 2)
                blocked.append(thread.is_alive())
                os.kill(child, 9)
                thread.join()
        return blocked

    assert cluster.run(scenario)[0] == [True, False]


def test_a_worker_that_compiles_takes_part_in_the_job(cluster):
    def scenario(rank):
        with compile_once.activate() as job:
            rank.init_group()
            if TORCH >= (2, 7):
                from torch._inductor.async_compile import AsyncCompile

                for future in [AsyncCompile.submit(lambda: time.sleep(0.1)) for _ in range(2)]:
                    future.result()
            with job.barrier("step"):
                kernels.launch(0)
                assert [int(batch) for batch in DataLoader(Compiling(), num_workers=2, timeout=100)] == [0, 1]
            return job.report().total.compiled

    outcome = cluster.run(scenario, ranks=2, nodes=2, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    outcome.assert_compiled_once(2)
    assert outcome.values == [2, 2]


@pytest.mark.slow
@pytest.mark.any_stack
def test_fifty_transitions_to_eval_leak_no_thread_or_descriptor(cluster):
    from lightning.pytorch import Callback, LightningModule, Trainer

    from compile_once.callbacks.lightning import CompileOnce

    def scenario(rank):
        counts = []

        class Module(LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                kernels.normalise[(1,)](torch.ones(64), TAG=self.current_epoch)
                return self.weight.sum()

            def validation_step(self, batch):
                self.log("batches", 1.0, reduce_fx="sum", batch_size=1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        class Count(Callback):
            def on_train_epoch_end(self, trainer, module):
                assert trainer.callback_metrics["batches"] == 1
                counts.append((threading.active_count(), psutil.Process().num_fds()))

        rank.export_variables()
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = Trainer(strategy="ddp", devices=2, max_epochs=50, callbacks=[CompileOnce(), Count()], **options)
        trainer.fit(Module(), *(DataLoader(Collecting(), num_workers=1, timeout=60) for _ in range(2)))
        return counts

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(50)
    for counts in outcome:
        assert len(counts) == 50
        # A loader's feeder thread and pipes end a moment after it, so single readings can be high.
        for early, late in zip(zip(*counts[:10], strict=True), zip(*counts[40:], strict=True), strict=True):
            assert min(late) <= min(early)


@pytest.mark.any_stack
def test_a_spawned_worker_that_runs_the_scripts_activation_again_stays_a_worker(cluster):
    script = cluster.folder / "train.py"
    script.write_text(
        textwrap.dedent("""
        import multiprocessing, os
        import compile_log, compile_once
        from rig import driver, kernels

        rank = int(os.environ["RANK"])
        os.environ["COMPILE_ONCE_CACHE_DIR"] = f"node{rank}"
        compile_log.install(rank)
        driver.Gpu(rank).install()
        job = compile_once.activate()

        if __name__ == "__main__":
            with job.barrier("load"):
                worker = multiprocessing.get_context("spawn").Process(target=kernels.launch, args=(0,))
                worker.start()
                worker.join()
                assert worker.exitcode == 0
        """)
    )
    output = programs.run(cluster, *programs.torchrun(2), script, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert len(compile_log.read(cluster.folder / "compiles")) == 1
    assert output.count("[compile-once] sharing") == 1 and "2 ranks: 1 kernel compiled" in output
    assert "[compile-once] warning" not in output
