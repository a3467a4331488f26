"""The Lightning callback, on real trainers."""

import copy
import os
import pickle
import signal
import sys
import threading
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import IterableDataset

import compile_once
from compile_once.callbacks.lightning import CompileOnce
from rig import kernels, traces, training
from rig.namespaces import mounted
from rig.stack import TORCH
from rig.training import DEFAULTS, KERNELS, Classifier, loader


def test_four_ranks_compile_once_and_agree(cluster):
    def scenario(rank):
        rank.gpu.device = rank.index
        trainer = training.trainer(rank, callback := CompileOnce(), logger=CSVLogger("logs", version=0))
        trainer.fit(model := Classifier(), loader(), loader(16))
        assert (traces.patches(), traces.threads()) == ([], [])
        if rank.index == 0:
            logged = float(training.figures_in(trainer.logger)[-1]["compile_once/compiled"])
            assert logged == callback.report().total.compiled == KERNELS
        return str(model.net.tuner.best_config), set(rank.gpu.loaded)

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    outcome.assert_compiled_once(KERNELS)
    assert len({winner for winner, _ in outcome}) == 1
    assert len(set.union(*(loaded for _, loaded in outcome))) == KERNELS
    assert not outcome.warnings


@pytest.mark.any_stack
def test_background_tuning_moves_to_the_winner_in_mid_fit_and_leaves_nothing_behind(cluster):
    class UntilTuned(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            launched.append(module.net.tuner.best_config.kwargs["BLOCK"])
            trainer.should_stop = not trainer.strategy.reduce(torch.tensor(launched[-1] - 256), reduce_op="sum")

    launched = []

    def scenario(rank):
        rank.gpu.milliseconds = lambda launch: 1000 / launch.BLOCK
        callbacks = CompileOnce(background_tuning=True, warmup=True), UntilTuned()
        training.trainer(rank, *callbacks, max_epochs=-1, limit_val_batches=0).fit(Classifier(), loader())
        return launched[-1], traces.patches(), traces.threads()

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    assert outcome.values == [(256, [], [])] * 2
    assert "background tuning has ended" in outcome.log and not outcome.warnings


@pytest.mark.parametrize("static_graph", [False, True])
def test_results_are_bit_identical_off_on_and_with_warm_up(cluster, static_graph):
    def scenario(rank, **settings):
        seed_everything(1, workers=True)
        strategy = DDPStrategy(static_graph=static_graph, bucket_cap_mb=0.01)
        # Lightning accumulates under no_sync, which DDP does not allow with a static graph, library or not.
        options = {
            "accumulate_grad_batches": 1 if static_graph else 2,
            "max_epochs": 2,
            "logger": training.Recorder(),
        }
        trainer = training.trainer(rank, CompileOnce(**settings), strategy=strategy, **options)
        workers = {"num_workers": 1, "persistent_workers": True}
        trainer.fit(model := Classifier(), loader(shuffle=True, **workers), loader(24, **workers))
        moments = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
        return (
            training.digest(*model.state_dict().values(), *moments),
            model.order,
            trainer.logger.rows,
            {name: value.item() for name, value in trainer.callback_metrics.items()},
            training.random_streams(),
        )

    off, warm, on = (
        cluster.run(lambda rank, settings=settings: scenario(rank, **settings), ranks=3)
        for settings in ({"disable": True}, {"warmup": True}, {})
    )
    assert off.values == on.values == warm.values
    assert len(warm.warnings) == 3 * static_graph
    assert all("the warm-up is skipped: DistributedDataParallel(static_graph=True)" in line for line in warm.warnings)


def test_the_warm_up_compiles_before_the_real_step_of_each_phase(cluster):
    def scenario(rank):
        passes = []
        model = Classifier()
        model.net.register_forward_hook(lambda net, *_: passes.append(net.training))
        training.trainer(rank, CompileOnce(warmup=True), limit_train_batches=2).fit(model, loader(), loader(4))
        return passes

    # Sanity check: a pass that queues, a pass that tunes, the real one. Training: nothing left to tune, so one pass.
    assert cluster.run(scenario)[0] == [False] * 3 + [True] * 3 + [False]


def test_every_entry_point_works_in_any_order_on_one_trainer(cluster):
    def scenario(rank):
        scopes = []

        class Watch(Callback):
            def watch(self, trainer, *_):
                scopes.append(callback.job._activation.phases._open_scopes)

            on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = watch

        trainer = training.trainer(rank, callback := CompileOnce(warmup=True), Watch(), max_epochs=2)
        model = Classifier()
        for run in (
            lambda: trainer.predict(model, loader(16)),
            lambda: trainer.test(model, [loader(16), loader(16)], verbose=False),
            lambda: trainer.fit(model, loader(16), loader(16)),
            lambda: trainer.validate(model, loader(16), verbose=False),
        ):
            run()
            assert (traces.patches(), traces.threads()) == ([], [])
        return scopes

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(KERNELS)
    sanity, first_epoch, second_epoch = [1, 0], [1, 0, 1, 0], [0, 0, 1, 0]
    assert outcome.values == [[1, 0] * 3 + sanity + first_epoch + second_epoch + [1, 0]] * 2
    assert not outcome.warnings


def test_kernels_in_the_constructor_and_configure_model_are_covered(cluster):
    class Initialised(Classifier):
        def __init__(self):
            super().__init__()
            kernels.launch(50)

        def configure_model(self):
            kernels.launch(60)

    def scenario(library):
        def run(rank):
            psutil.disk_partitions = mounted((rank.cache, "nfs"))
            os.environ["TMPDIR"] = str(rank.run / f"local{rank.node}")
            os.makedirs(os.environ["TMPDIR"], exist_ok=True)
            trainer = training.trainer(rank, CompileOnce(disable=not library), limit_train_batches=0)
            trainer.fit(Initialised(), loader())

        return run

    outcome = cluster.run(scenario(True), ranks=2, nodes=2)
    on_the_mount = [path for path in cluster.folder.glob("node*/**/*") if path.is_file()]
    assert {path.suffix or path.name for path in on_the_mount} == {".pack", "created", "inductor-created"}
    # Before there is a store each node compiles the constructor's kernel; configure_model's is shared by all.
    assert len(outcome.compiles) == 2 + 1
    cluster.run(scenario(False), ranks=2, nodes=2)
    assert len(list(cluster.folder.glob("node*/triton/*/*.cubin"))) == 4


@pytest.mark.any_stack
def test_a_rank_with_no_batch_stalls_no_one(cluster):
    class Shard(IterableDataset):
        def __init__(self, size):
            self.size = size

        def __iter__(self):
            return (training.Noisy(8)[index] for index in range(self.size))

    def scenario(rank):
        trainer = training.trainer(rank, CompileOnce(warmup=True, barrier_timeout_s=3600, wait_timeout_s=3600))
        data = torch.utils.data.DataLoader(Shard(8 * rank.index), batch_size=4)
        trainer.validate(model := Classifier(), data, verbose=False)
        rank.meet("done")  # Rank 0 hosts the store.
        return len(model.order)

    outcome = cluster.run(scenario, ranks=2, nodes=2, timeout_s=120)
    assert outcome.values == [0, 8] and not outcome.warnings


@pytest.mark.parametrize("where", ["configure_model", "a compile", "SIGTERM"])
def test_a_failure_leaves_no_patch_thread_or_claim(cluster, where):
    class Failing(Classifier):
        def configure_model(self):
            if where == "configure_model":
                raise KeyError

    def scenario(rank):
        def fail():
            if where != "SIGTERM":
                raise KeyError
            # As a scheduler does, to every rank. This one goes last, since Lightning's handler waits for the others.
            pids = sorted((int(path.name[4:]) for path in rank.run.glob("pid-*")), key=os.getpid().__eq__)
            for pid in pids if not (rank.run / "signal-sent").exists() else ():
                rank.signal("sent")
                os.kill(pid, signal.SIGTERM)

        (rank.run / f"pid-{os.getpid()}").touch()
        before, failing = traces.variables(), [fail]
        rank.before_each_compile(lambda: failing and failing.pop()())
        trainer = training.trainer(rank, CompileOnce(warmup=where == "SIGTERM"))
        with pytest.raises(SystemExit if where == "SIGTERM" else KeyError):
            trainer.fit(Failing(), loader())
        assert (traces.patches(), traces.threads(), traces.variables()) == ([], [], before)
        assert not training.replaced_methods(trainer.strategy)
        failing.clear()
        with compile_once.activate(wait_timeout_s=3600) as job:
            kernels.launch(1)
            rank.meet("launched")  # Rank 0 hosts the store.
            return job.report().total.fallbacks

    assert cluster.run(scenario, ranks=2 if where == "SIGTERM" else 1, nodes=1, timeout_s=120)[0] == 0


class Spawned(Classifier):
    """A spawned rank starts with nothing of the test's but this object."""

    def setup(self, stage):
        import compile_log
        from rig.driver import Gpu

        compile_log.install(self.global_rank)
        Gpu(self.global_rank).install()
        self.net.tuner = kernels.tuned(kernels.configs((64, 128, 256)))


@pytest.mark.any_stack
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_ranks_that_lightning_starts_itself_share_their_kernels(cluster, strategy):
    def scenario(rank):
        model = Spawned()
        model.net.tuner = None
        training.trainer(rank, CompileOnce(leader_grace_s=60), strategy=strategy, devices=2).fit(
            model, loader(), loader()
        )

    outcome = cluster.run(scenario)
    outcome.assert_compiled_once(KERNELS)
    assert f"2 ranks: {KERNELS} kernels compiled" in outcome.output


def test_ranks_that_slurm_starts_share_their_kernels(cluster):
    def scenario(rank):
        slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2, "JOB_ID": 7, "JOB_NAME": "train", "LOCALID": 0}
        slurm |= {"PROCID": rank.index, "NODEID": rank.index, "NODELIST": "127.0.0.1"}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()}, MASTER_PORT=str(rank.port))
        rank.export_variables = lambda: None
        trainer = training.trainer(rank, CompileOnce(), devices=1, num_nodes=2)
        trainer.fit(Classifier(), loader(), loader())
        return type(trainer.strategy.cluster_environment).__name__, "RANK" in os.environ

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(KERNELS)
    assert outcome.values == [("SLURMEnvironment", False)] * 2
    assert outcome.log.count("sharing Triton kernels on 2 ranks") == 1


def test_the_callback_works_with_the_pytorch_lightning_package(cluster):
    def scenario(rank):
        import pytorch_lightning as pl

        methods = {name: vars(Classifier)[name] for name in ("validation_step", "configure_optimizers")}
        model = type("Model", (pl.LightningModule,), methods)()
        model.net, model.order = training.Net(), []
        trainer = training.trainer(rank, CompileOnce(warmup=True), make=pl.Trainer)
        trainer.validate(model, loader(8), verbose=False)
        return len(model.order)

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(KERNELS - 1)
    assert outcome.values == [4, 4] and not outcome.warnings


def test_fabric_shares_kernels_through_the_context_manager(cluster):
    def scenario(rank):
        from lightning.fabric import Fabric

        rank.export_variables()
        with compile_once.activate() as job:
            (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
            model = fabric.setup(training.Net())
            assert job.warm_up(lambda: fabric.backward(model(torch.ones(4, 8)).sum()), model)
            with job.barrier("train"):
                fabric.backward(model(torch.ones(4, 8)).sum())

    cluster.run(scenario, ranks=2, nodes=2).assert_compiled_once(KERNELS - 1)


@pytest.mark.skipif(TORCH < (2, 7), reason="FSDP needs a GPU in this torch")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_results_are_the_same_with_warm_up(cluster, version):
    def scenario(rank, **settings):
        from lightning.pytorch.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard

        class Sharded(Classifier):
            def configure_model(self):
                kernels.launch(60)
                if version == 2:
                    fully_shard(self.net.layers[4], mesh=self.device_mesh["data_parallel"])
                    fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        seed_everything(1)
        options = {"accumulate_grad_batches": 2, "logger": training.Recorder()}
        if version == 1:
            strategy = training.fsdp_on_cpu(auto_wrap_policy={torch.nn.Linear})
        else:
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer = training.trainer(rank, CompileOnce(**settings), strategy=strategy, **options)
        trainer.fit(model := Sharded(), loader(), loader(16))
        shards = [getattr(each, "_local_tensor", each) for each in [*model.parameters(), *model.buffers()]]
        return training.digest(*shards), trainer.logger.rows, training.random_streams()

    warm = cluster.run(lambda rank: scenario(rank, warmup=True), ranks=2, nodes=2)
    warm.assert_compiled_once(KERNELS + 1)
    assert not warm.warnings
    assert warm.values == cluster.run(lambda rank: scenario(rank, disable=True), ranks=2).values


def test_a_compiled_module_with_mixed_precision_is_the_same_with_warm_up(cluster):
    def scenario(rank, **settings):
        seed_everything(1)
        model = Classifier()
        model.net.layers.compile(backend="aot_eager")
        trainer = training.trainer(rank, CompileOnce(**settings), precision="bf16-mixed", limit_train_batches=3)
        trainer.fit(model, loader(), loader(8))
        return training.digest(*model.state_dict().values())

    warm = cluster.run(lambda rank: scenario(rank, warmup=True))
    assert not warm.warnings
    assert warm.values == cluster.run(lambda rank: scenario(rank, disable=True)).values


@pytest.mark.parametrize("why", ["manual optimization", "dataloader_iter"])
def test_steps_that_cannot_be_rehearsed_run_once(cluster, why):
    def scenario(rank):
        calls = []

        class Manual(Classifier):
            automatic_optimization = False

            def training_step(self, batch):
                calls.append(1)

        class Iterating(Classifier):
            def training_step(self, dataloader_iter):
                calls.append(next(dataloader_iter))

        model = Iterating() if why == "dataloader_iter" else Manual()
        training.trainer(rank, CompileOnce(warmup=True)).fit(model, loader(8))
        return len(calls)

    outcome = cluster.run(scenario)
    assert outcome[0] == 2 and why in outcome.warnings[0]


@pytest.mark.parametrize("has_collectives", [False, True])
def test_a_rank_whose_rehearsal_fails_goes_on_only_if_no_other_depends_on_it(cluster, has_collectives):
    def scenario(rank):
        model, failures = Classifier(), [MemoryError]
        if has_collectives:
            model.unused = torch.nn.SyncBatchNorm(1, affine=False)
            model.on_validation_model_eval = lambda: None  # It has none in eval mode.

        def fail_once(*_):
            if failures:
                raise failures.pop()

        model.net.register_forward_pre_hook(fail_once)
        try:
            training.trainer(rank, CompileOnce(warmup=True)).validate(model, loader(8), verbose=False)
        except MemoryError:
            return "raised"
        finally:
            rank.meet("done")
        return "went on"

    assert cluster.run(scenario, ranks=2).values == ["raised" if has_collectives else "went on"] * 2


def test_a_batch_that_cannot_be_copied_is_not_rehearsed(cluster):
    def scenario(rank):
        batches = iter([(torch.ones(4, 8), threading.Lock())])
        return len(training.trainer(rank, CompileOnce(warmup=True)).predict(Classifier(), batches))

    outcome = cluster.run(scenario)
    assert outcome[0] == 1 and "the batch cannot be copied (TypeError" in outcome.warnings[0]


class Summing(LightningModule):
    """Holds a collective that nothing in its modules gives away."""

    def predict_step(self, batch):
        torch.distributed.all_reduce(total := batch[0].clone())
        return total.item()


@pytest.mark.any_stack
@pytest.mark.parametrize("copies", [0, 1])
def test_a_batch_that_one_rank_cannot_copy_for_either_pass_is_rehearsed_by_none(cluster, copies):
    def scenario(rank):
        left = [None] * (copies if rank.index == 1 else 100)

        class Large:
            def __deepcopy__(self, memo):
                if not left:
                    raise MemoryError
                return left.pop()

        batches = iter([(torch.tensor(value), Large()) for value in (1.0, 10.0, 100.0)])
        return training.trainer(rank, CompileOnce(warmup=True)).predict(Summing(), batches)

    outcome = cluster.run(scenario, ranks=2, timeout_s=60)
    assert outcome.values == [[2, 20, 200]] * 2
    assert "skipped: on rank 1, the batch cannot be copied (MemoryError" in outcome.warnings[0]


@pytest.mark.any_stack
def test_a_rank_whose_rehearsal_fails_raises_if_the_others_cannot_finish_theirs(cluster):
    def scenario(rank):
        failures = [MemoryError] * rank.index

        class Failing(Summing):
            def predict_step(self, batch):
                if failures:
                    raise failures.pop()
                return super().predict_step(batch)

        trainer = training.trainer(rank, CompileOnce(warmup=True, barrier_timeout_s=2))
        with pytest.raises(MemoryError if rank.index else RuntimeError):
            trainer.predict(Failing(), iter([(torch.tensor(1.0),)] * 3))
        return "raised"

    assert cluster.run(scenario, ranks=2, may_die=[0], timeout_s=60)[1] == "raised"


@pytest.mark.any_stack
def test_a_logger_that_is_a_collective_gets_the_calls_that_it_gets_on_stock(cluster):
    class Averaging(CSVLogger):
        def log_metrics(self, metrics, step=None):
            torch.distributed.all_reduce(total := torch.tensor(float(len(metrics))))
            self.totals.append((step, total.item()))

    def scenario(rank, library):
        logger = Averaging("logs")
        logger.totals, model = [], Classifier()
        trainer = training.trainer(rank, *[CompileOnce()] if library else [], logger=logger)
        trainer.fit(model, loader(16), loader(8))
        return logger.totals

    stock, ours = (
        cluster.run(lambda rank, on=on: scenario(rank, on), ranks=2, env=DEFAULTS, timeout_s=90) for on in (False, True)
    )
    assert ours.values == stock.values and stock[0] and not ours.warnings


@pytest.mark.any_stack
def test_a_logger_that_fails_costs_one_warning(cluster):
    def scenario(rank):
        logger = CSVLogger("logs")
        logger.experiment.log_metrics = mock.Mock(side_effect=OSError("no space left"))
        trainer = training.trainer(rank, CompileOnce(), logger=logger)
        return len(trainer.predict(Classifier(), loader(8)) + trainer.predict(Classifier(), loader(8)))

    outcome = cluster.run(scenario, env=DEFAULTS)
    (warning,) = outcome.warnings
    assert outcome[0] == 4 and "writing the figures to CSVLogger failed (OSError: no space left)" in warning


def test_set_up_has_long_timeouts_with_no_method_replaced(cluster):
    def scenario(rank):
        seen = {}

        class Watching(Classifier):
            def look(self, where):
                seen[where] = training.timeout_s(), training.replaced_methods(self.trainer, self.trainer.strategy)

            def configure_model(self):
                self.look("configure_model")

            def configure_optimizers(self):
                self.look("wrapping")
                return super().configure_optimizers()

            def on_train_batch_start(self, batch, number):
                self.look(number)

        strategy = DDPStrategy(timeout=timedelta(seconds=200))
        training.trainer(rank, CompileOnce(), strategy=strategy).fit(Watching(), loader(16))
        return seen

    long, short = (1800, []), (200, [])
    expected = {"configure_model": long, "wrapping": long, 0: long, 1: short}
    assert cluster.run(scenario, ranks=2, env=DEFAULTS).values == [expected] * 2


class Picklable(LightningModule):
    """Lightning gives each callback the module's `log`, and so the module is pickled with it."""

    def predict_step(self, batch):
        kernels.launch(int(batch[2][-1]))


@pytest.mark.any_stack
@pytest.mark.parametrize("warmup", [False, True])
def test_copies_of_the_trainer_are_their_own_and_a_checkpoint_has_no_secret(cluster, warmup):
    def scenario(rank):
        copies = []

        class Copying(Callback):
            def setup(self, trainer, *_, **__):
                copies.append(copy.copy(trainer.strategy))
                pickle.dumps(callback)

            on_predict_batch_start = setup

        callback = CompileOnce(warmup=warmup, archive="memory://user:hunter2@place/kernels")
        trainer = training.trainer(rank, callback, Copying())
        trainer.predict(Picklable(), loader(8))
        trainer.save_checkpoint("saved.ckpt")
        assert b"hunter2" not in (rank.run / "saved.ckpt").read_bytes()
        assert len(copies) == 3 and not training.replaced_methods(*copies)
        for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
            assert (traces.patches(), traces.threads()) == ([], [])
            assert twin.job.settings == callback.job.settings and "hunter2" in twin.job.settings.archive
        training.trainer(rank, twin).predict(Picklable(), loader(12))
        return twin.report().total.compiled

    outcome = cluster.run(scenario, env=DEFAULTS)
    assert outcome[0] == 1 and "hunter2" not in outcome.output


def test_it_trains_with_no_triton(cluster):
    class Plain(LightningModule):
        def predict_step(self, batch):
            return batch[2]

    def scenario(rank):
        sys.modules["triton"] = None
        return len(training.trainer(rank, CompileOnce(warmup=True)).predict(Plain(), loader(16)))

    outcome = cluster.run(scenario, ranks=2)
    assert outcome.values == [2, 2] and "no usable Triton" in outcome.log and not outcome.warnings
