"""What release 992cd17 pickled still works. A pickle names modules and classes, so these may never move."""

import pickle

import pytest

import compile_once
from rig import training
from rig.programs import SAMPLES
from rig.stack import needs_composer


def load(name):
    return pickle.loads((SAMPLES / "pickles-v1" / f"{name}.pickle").read_bytes())


def test_a_lightning_callback_trains_with_its_settings(cluster):
    def scenario(rank):
        callback = load("lightning")
        training.trainer(rank, callback).fit(training.Classifier(), training.loader(), training.loader(16))
        return callback.job.settings.leader_grace_s

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(training.KERNELS)
    assert outcome.values == [30, 30] and not outcome.warnings


@needs_composer
def test_a_composer_algorithm_trains_and_keeps_the_name_that_checkpoints_store(cluster):
    def scenario(rank):
        from composer import Trainer

        from rig.composer_model import Classifier, loader

        algorithm, callback = load("composer")
        options = {"train_dataloader": loader(), "max_duration": "2ba", "progress_bar": False, "device": "cpu"}
        Trainer(model=Classifier(), algorithms=[algorithm], **options).fit()
        return repr(algorithm), repr(callback), algorithm.report().total.compiled

    outcome = cluster.run(scenario)
    outcome.assert_compiled_once(outcome[0][2])
    assert outcome[0][:2] == ("CompileOnce(leader_grace_s=30.0)", "CompileOnceCallback(leader_grace_s=30.0)")


@pytest.mark.any_stack
def test_a_report_settings_and_errors_open():
    report, settings, settings_error, error = load("values")
    late = compile_once.LateCompile("kernel add", "train", 3, "its first use")
    assert report == compile_once.Report({0: compile_once.Figures(compiled=2, late=(late,))}, 2)
    assert settings == compile_once.Settings(warmup=True)
    assert (type(settings_error), type(error)) == (compile_once.SettingsError, compile_once.CompileOnceError)
