"""The Composer algorithm, on real trainers."""

import atexit
import copy
import pickle
import sys

import pytest
import torch

composer = pytest.importorskip("composer")

from composer.loggers import InMemoryLogger, LoggerDestination
from composer.utils import reproducibility

from compile_once.callbacks.composer import CompileOnce, CompileOnceCallback
from rig import kernels, traces, training
from rig.composer_model import Classifier, loader
from rig.ranks import wait_until
from rig.training import DEFAULTS, KERNELS


def trainer_on(rank, *algorithms, model=None, **options):
    if rank.world > 1:
        rank.export_variables()
    reproducibility.seed_all(1)
    model = model or Classifier()
    defaults = {"train_dataloader": loader(), "eval_dataloader": loader(24), "max_duration": "1ep", "seed": 1}
    defaults |= {"optimizers": torch.optim.Adam(model.parameters(), lr=0.01), "progress_bar": False, "device": "cpu"}
    return composer.Trainer(model=model, algorithms=list(algorithms), **defaults | options), model


def test_background_tuning_moves_to_the_winner_in_mid_fit(cluster):
    def scenario(rank):
        def fit():
            trainer.fit(duration="1ep")
            return model.module.tuner.best_config.kwargs["BLOCK"] == 256

        rank.gpu.milliseconds = lambda launch: 1000 / launch.BLOCK
        trainer, model = trainer_on(rank, CompileOnce(background_tuning=True), eval_dataloader=None)
        wait_until(fit)
        trainer.close()
        return traces.patches(), traces.threads()

    outcome = cluster.run(scenario)
    assert outcome[0] == ([], []) and "background tuning has ended" in outcome.log and not outcome.warnings


def test_four_ranks_compile_once_and_agree(cluster):
    def scenario(rank):
        rank.gpu.device = rank.index
        trainer, model = trainer_on(rank, CompileOnce(), loggers=(logger := InMemoryLogger()))
        trainer.fit()
        assert ("compile_once/compiled" in logger.data) == (rank.index == 0)
        trainer.close()
        assert (traces.patches(), traces.threads()) == ([], [])
        return str(model.module.tuner.best_config), set(rank.gpu.loaded)

    outcome = cluster.run(scenario, ranks=4, nodes=2)
    outcome.assert_compiled_once(KERNELS)
    assert len({winner for winner, _ in outcome}) == 1
    assert len(set.union(*(loaded for _, loaded in outcome))) == KERNELS
    assert f"4 ranks: {KERNELS} kernels compiled" in outcome.log and not outcome.warnings


@pytest.mark.parametrize("static_graph", [False, True])
def test_results_are_bit_identical_off_on_and_with_warm_up(cluster, static_graph):
    class StaticGraph(composer.Callback):
        def fit_start(self, state, logger):
            state.model._set_static_graph()

    def scenario(rank, **settings):
        rank.export_variables()
        workers = {"num_workers": 1, "persistent_workers": True}
        trainer, model = trainer_on(
            rank,
            CompileOnce(**settings),
            train_dataloader=loader(shuffle=True, **workers),
            eval_dataloader=loader(24, **workers),
            device_train_microbatch_size=2,
            max_duration="2ep",
            loggers=(logger := InMemoryLogger()),
            **{"callbacks": StaticGraph(), "ddp_sync_strategy": "multi_auto_sync"} if static_graph else {},
        )
        trainer.fit()
        theirs = (name for name in logger.data if not name.startswith("compile_once/"))
        logged = {name: [str(value) for _, value in logger.data[name]] for name in theirs}
        return training.digest(*model.state_dict().values()), model.order, logged, training.random_streams()

    off = cluster.run(lambda rank: scenario(rank, disable=True), ranks=3)
    warm = cluster.run(lambda rank: scenario(rank, warmup=True), ranks=3)
    on = cluster.run(lambda rank: scenario(rank, warmup=False), ranks=3)
    assert off.values == on.values == warm.values
    assert len(warm.warnings) == 3 * static_graph and all("static_graph" in line for line in warm.warnings)


@pytest.mark.parametrize("door", ["algorithms", "callbacks"])
def test_eval_predict_and_fit_work_with_several_evaluators(cluster, door):
    def scenario(rank):
        rank.export_variables()
        ours = (CompileOnce if door == "algorithms" else CompileOnceCallback)(warmup=True)
        evaluators = [composer.Evaluator(label=name, dataloader=loader(16)) for name in ("near", "far")]
        callbacks = [ours] * (door == "callbacks")
        trainer, model = trainer_on(rank, *[ours][len(callbacks) :], callbacks=callbacks, eval_dataloader=evaluators)
        passes = []
        model.module.register_forward_hook(lambda *_: passes.append(1))
        trainer.eval()
        assert len(trainer.predict(loader(16))) == 2
        trainer.fit()
        trainer.close()
        trainer.close()
        assert (traces.patches(), traces.threads()) == ([], [])
        return len(passes) - len(model.order) // 4

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(KERNELS)
    assert outcome.values == [2 * 4] * 2  # Two discarded passes each for two evaluators, predict and train.
    assert not outcome.warnings


def test_kernels_in_weight_initialisation_are_covered(cluster):
    class Initialise(composer.Algorithm):
        def match(self, event, state):
            return event in (composer.Event.INIT, composer.Event.BEFORE_LOAD)

        def apply(self, event, state, logger):
            kernels.launch(50 + (event == composer.Event.INIT))

    cluster.run(lambda rank: trainer_on(rank, Initialise(), CompileOnce())[0].close(), 2, 2).assert_compiled_once(2)


def test_kernels_are_shared_under_compile_config(cluster):
    def scenario(rank, **settings):
        reproducibility.seed_all(1)
        model = Classifier()
        model.module.forward = torch.compiler.disable(model.module.forward)  # Dynamo cannot trace a stand-in GPU.
        compiled = {"compile_config": {"backend": "aot_eager"}, "max_duration": "3ba"}
        trainer, _ = trainer_on(rank, CompileOnce(**settings), model=model, **compiled)
        trainer.fit()
        return training.digest(*trainer.state.model.state_dict().values())

    warm = cluster.run(lambda rank: scenario(rank, warmup=True), ranks=2, nodes=2)
    warm.assert_compiled_once(KERNELS)
    assert "warm-up" not in warm.log
    assert warm.values == cluster.run(lambda rank: scenario(rank, disable=True), ranks=2).values


@pytest.mark.parametrize(("saved_with", "resumed_with"), [(True, False), (False, True), (True, True)])
def test_a_checkpoint_resumes_with_or_without_the_algorithm(cluster, saved_with, resumed_with):
    def run(rank, library, **options):
        trainer, model = trainer_on(
            rank, *([CompileOnce(warmup=True)] if library else []), max_duration="2ep", **options
        )
        trainer.fit()
        trainer.close()
        return training.digest(*model.state_dict().values())

    def scenario(rank):
        whole = run(rank, saved_with, save_folder="saved", save_filename="{epoch}.pt")
        return whole == run(rank, resumed_with, load_path="saved/1.pt")

    assert cluster.run(scenario)[0]


def test_an_exception_and_then_close_leaves_nothing(cluster):
    def scenario(rank):
        algorithm = copy.deepcopy(original := CompileOnce(warmup=True))
        assert repr(algorithm) == "CompileOnce(warmup=True)"
        original.job.close()
        trainer, model = trainer_on(rank, algorithm)
        model.loss = lambda *_: {}["loss"]
        with pytest.raises(KeyError):
            trainer.fit()
        trainer.close()
        return traces.patches(), traces.threads()

    outcome = cluster.run(scenario)
    assert outcome[0] == ([], []) and "the warm-up pass failed (KeyError" in outcome.log


def test_a_logger_that_is_a_collective_gets_the_calls_that_it_gets_on_stock(cluster):
    class Averaging(LoggerDestination):
        def log_metrics(self, metrics, step=None):
            torch.distributed.all_reduce(total := torch.tensor(float(len(metrics))))
            self.totals.append((step, total.item()))

    def scenario(rank, library):
        logger, callbacks = Averaging(), []
        logger.totals = []
        algorithms = [CompileOnce()] if library else []
        trainer, _ = trainer_on(rank, *algorithms, loggers=logger, callbacks=callbacks, max_duration="2ba")
        trainer.fit()
        return logger.totals, callbacks, training.replaced_methods(trainer, trainer.engine, trainer.logger)

    stock, ours = (
        cluster.run(lambda rank, on=on: scenario(rank, on), ranks=2, env=DEFAULTS, timeout_s=90) for on in (False, True)
    )
    assert ours.values == stock.values and stock[0][0] and not ours.warnings


def test_an_archives_password_reaches_no_checkpoint_or_log(cluster):
    def scenario(rank):
        algorithm = CompileOnce(archive="memory://user:hunter2@place/kernels")
        options = {"save_folder": "saved", "save_filename": "last.pt", "log_to_console": True, "log_traces": True}
        trainer, _ = trainer_on(rank, algorithm, max_duration="1ba", **options)
        trainer.fit()
        trainer.close()
        return (rank.run / "saved/last.pt").read_bytes(), pickle.loads(pickle.dumps(algorithm)).job.settings.archive

    outcome = cluster.run(scenario, env=DEFAULTS)
    checkpoint, unpickled = outcome[0]
    assert b"CompileOnce(archive='memory://" in checkpoint and b"hunter2" not in checkpoint
    assert "hunter2" not in outcome.output and "hunter2" in unpickled


def test_a_rank_that_fails_in_set_up_exits_without_waiting_for_the_others(cluster):
    def scenario(rank):
        class Failing(composer.Callback):
            def before_load(self, state, logger):
                rank.meet("inside the barrier")
                if rank.index == 1:
                    raise KeyError
                rank.wait_for("exited")  # As in a collective that the other rank never reaches.
                raise KeyError

        with pytest.raises(KeyError):
            trainer_on(rank, CompileOnce(), callbacks=Failing())
        atexit._run_exitfuncs()
        rank.signal("exited")
        rank.meet("done")
        return traces.patches(), traces.threads()

    assert cluster.run(scenario, ranks=2, env=DEFAULTS, timeout_s=90).values == [([], [])] * 2


def test_it_trains_with_no_triton(cluster):
    def scenario(rank):
        model = Classifier(torch.nn.Linear(8, 2))
        sys.modules["triton"] = None
        trainer, _ = trainer_on(rank, CompileOnce(), model=model)
        trainer.fit()
        return int(trainer.state.timestamp.batch)

    outcome = cluster.run(scenario)
    assert outcome[0] == 12 and "no usable Triton" in outcome.log
