"""Several `fit`s of one model on one URL: each trains, and a restart changes nothing."""

import contextlib
import signal

import numpy as np
import pytest

import flavours
import kerchive
from kerchive import Checkpoint, Keep, Run
from training import fits, stateful
from training.kit import ONE, ONE_OF_EACH, Crash, CrashAt, calls, fit, network, said
from zoo.base import FLAVOUR, IS_KERAS3, assert_same, keras, layers, values


def arrays():
    return {"x": fits.X, "y": fits.Y, "batch_size": 8, "validation_data": fits.VALIDATION}


def pipeline():
    return {"x": fits.dataset(), "validation_data": fits.dataset(fits.VALIDATION)}


def sequence():
    return {"x": stateful.Reshuffling(), "validation_data": fits.VALIDATION}


def fine_tune(checkpoint, data=arrays, *, crash=None, others=(), rate=0.01):
    """A head, twice, and then the whole model, with one list of callbacks.

    `crash` is a phase, an epoch and a batch, each from 0.
    """
    model, options = network(), data()
    model.layers[0].trainable = False
    model.compile("adam", "mse")
    plateau = calls.ReduceLROnPlateau(patience=1, min_delta=1, factor=0.5)
    callbacks = [plateau, crasher := CrashAt(9), *others, *filter(None, [checkpoint])]
    found = []
    for phase in range(3):
        crasher.at = crash[1:] if crash and crash[0] == phase else None
        if phase == 2:
            model.layers[0].trainable = True
            model.compile(keras.optimizers.SGD(rate, 0.9), "mse", metrics=["mae"])
        history = model.fit(epochs=2, verbose=0, callbacks=callbacks, **options)
        found.append((fits.outcome(model, history), np.random.random()))
    return found


DATA = [arrays, sequence, *([pipeline] if FLAVOUR != "torch" else [])]


@pytest.mark.parametrize(
    "data", DATA if flavours.IS_THOROUGH or FLAVOUR != "tf_keras" else DATA[-1:]
)
@pytest.mark.thorough("tensorflow")
def test_phases_end_alike_without_the_callback_with_it_and_after_a_kill(tmp_path, data):
    expected = fine_tune(None, data)
    assert fine_tune(Checkpoint(tmp_path / "whole"), data) == expected
    # Before the second phase's first checkpoint, and in the middle of the last phase.
    for crash in (1, 0, 1), (2, 0, 5):
        with pytest.raises(Crash):
            fine_tune(Checkpoint(tmp_path / str(crash), every_steps=4), data, crash=crash)
        checkpoint = Checkpoint(tmp_path / str(crash))
        assert fine_tune(checkpoint, data) == expected
    resumed = checkpoint.resumed
    assert (resumed.phase, resumed.step, resumed.epoch, resumed.exact) == (3, 28, 0, True)


@ONE
@pytest.mark.parametrize("filename", ["step-{step:09d}.h5", "{epoch}.h5", "latest.h5"])
def test_the_phases_are_one_run(tmp_path, filename, capsys):
    def script(**options):
        checkpoint = Checkpoint(
            tmp_path / "run", filename=filename, keep=Keep(last=1), best=tmp_path / "best.h5"
        )
        logger = calls.CSVLogger(str(tmp_path / "log.csv"), append=True)
        return fine_tune(checkpoint, others=[logger], **options), checkpoint.run

    with pytest.raises(Crash):
        script(crash=(2, 1, 2))
    found, run = script()
    assert found == fine_tune(None) == script()[0]
    assert "Phase 1 of 3 had finished at step 12" in capsys.readouterr().err
    assert [(saved.step, saved.epoch) for saved in run] == [(12, 2), (24, 4), (36, 6)]
    losses = [loss for outcome, _ in found for loss in outcome["history"]["val_loss"]]
    assert run.history()["val_loss"] == losses
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["epoch", *"010101"]
    loaded = kerchive.load(tmp_path / "run")
    assert [w.tobytes().hex() for w in values(loaded.weights)] == found[-1][0]["variables"][:8]
    with kerchive.open(tmp_path / "best.h5") as best:
        assert (best.metrics["val_loss"], best.step) == (min(losses), 6 * np.argmin(losses) + 6)
    run.clear()
    assert list((tmp_path / "run").glob("*.h5")) == []


@ONE
def test_an_edit_of_the_last_phase_is_refused_there_or_gets_its_own_run(tmp_path):
    fine_tune(Checkpoint(tmp_path))
    with pytest.raises(kerchive.MismatchError, match=r"learning_rate: 0.01 -> 0.02"):
        fine_tune(Checkpoint(tmp_path), rate=0.02)
    with pytest.raises(Crash):
        fine_tune(Checkpoint(tmp_path, on_change="new"), rate=0.02, crash=(2, 1, 2))
    found = fine_tune(checkpoint := Checkpoint(tmp_path, on_change="new"), rate=0.02)
    assert checkpoint.resumed.step == 30 and found == fine_tune(None, rate=0.02)
    assert (checkpoint.run.steps(), len(checkpoint.run.history()["loss"])) == ([30, 36], 6)
    assert fine_tune(Checkpoint(tmp_path)) == fine_tune(None)


@ONE
def test_more_epochs_in_an_earlier_phase_do_not_give_up_the_later_ones_unasked(tmp_path):
    def script(first, folder=tmp_path, **options):
        fit(model := network(), checkpoint := Checkpoint(folder, **options), epochs=first)
        return fits.outcome(model, fit(model, checkpoint, epochs=1))

    script(1)
    with pytest.raises(kerchive.MismatchError, match=r"(?s)fit.epochs: 1 -> 2.*later fits"):
        script(2)
    with said():
        assert script(2, on_change="warn") == script(2, tmp_path / "whole")
    Run(tmp_path).delete(12)
    with pytest.raises(kerchive.MismatchError, match="phase 1 is gone"):
        script(2)
    fit(kerchive.load(tmp_path), checkpoint := Checkpoint(tmp_path), epochs=2)
    assert (checkpoint.resumed.phase, checkpoint.run.latest().step) == (2, 24)


@ONE
def test_a_script_may_load_its_best_weights_between_phases(tmp_path):
    def script(folder, crash=9):
        model, best = network(), tmp_path / f"{folder}.h5"
        checkpoint = Checkpoint(tmp_path / folder, best=best, monitor="loss")
        fit(model, checkpoint, epochs=2)
        model.set_weights(kerchive.load(best).get_weights())
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return fits.outcome(model, fit(model, CrashAt(crash), checkpoint))

    with pytest.raises(Crash):
        script("killed", crash=2)
    assert script("killed") == script("whole")


@ONE_OF_EACH
def test_a_cell_that_runs_again_trains_on_from_the_weights_in_memory(tmp_path):
    def cells(callbacks):
        fit(model := network(), *callbacks(), epochs=1)
        fit(model, epochs=2)
        return fits.outcome(model, fit(model, *callbacks(), epochs=1))

    expected = cells(list)
    for _ in "first", "replayed":
        assert cells(lambda: [Checkpoint(tmp_path)]) == expected
    # After a restart, other training than the run has seen between its phases.
    fit(model := network(), Checkpoint(tmp_path), epochs=1)
    fit(model, epochs=3)
    before = values(model.weights)
    with pytest.raises(kerchive.MismatchError, match=r"(?s)has been trained.*resume_from=12"):
        fit(model, Checkpoint(tmp_path, on_change="warn"), epochs=1)
    assert_same(values(model.weights), before)


@pytest.mark.parametrize("how", ["Ctrl-C", "a callback", pytest.param("a step", marks=ONE)])
def test_a_fit_that_was_interrupted_resumes_and_one_that_trained_on_is_refused(tmp_path, how):
    def interrupt(model, where):
        """Once, after the tenth step."""
        if where == how and (tmp_path / "due").exists() and int(model.optimizer.iterations) == 10:
            (tmp_path / "due").unlink()
            if how != "Ctrl-C":
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    class Interrupting(calls.Callback):
        def on_train_batch_end(self, batch, logs=None):
            interrupt(self.model, "Ctrl-C" if how == "Ctrl-C" else "a callback")

    class Model(keras.Sequential):
        def compute_loss(self, *arguments, **options):
            if how == "a step":
                interrupt(self, how)
            return super().compute_loss(*arguments, **options)

    def build(*, is_interrupted=True):
        if is_interrupted:
            (tmp_path / "due").touch()
        keras.utils.set_random_seed(0)
        model = Model([keras.Input((4,)), layers.Dense(2)])
        model.compile("adam", "mse")
        return model

    def cell(model, folder):
        with contextlib.suppress(KeyboardInterrupt):
            history = fit(model, Interrupting(), checkpoint := Checkpoint(tmp_path / folder))
            return fits.outcome(model, history), checkpoint.resumed and checkpoint.resumed.exact

    expected, model = cell(build(is_interrupted=False), "whole")[0], build()
    assert [cell(model, "a"), cell(model, "a")] == [None, (expected, True)]
    model = build()
    assert cell(model, "b") is None
    fit(model, epochs=1)
    with pytest.raises(kerchive.MismatchError, match="has been trained"):
        cell(model, "b")


@ONE
def test_a_loaded_model_goes_on_if_it_is_the_latest_and_is_never_swapped(tmp_path):
    fit(network(), Checkpoint(tmp_path, keep=None))
    earlier = kerchive.load(Run(tmp_path).list()[0])
    before = values(earlier.weights)
    with pytest.raises(kerchive.MismatchError, match="resume_from=18"):
        fit(earlier, Checkpoint(tmp_path), epochs=4)
    assert_same(values(earlier.weights), before)
    fit(earlier, checkpoint := Checkpoint(tmp_path, on_change="new"), epochs=1)
    assert (int(earlier.optimizer.iterations), checkpoint.run.steps()) == (12, [6])
    found = fit(latest := kerchive.load(tmp_path), Checkpoint(tmp_path), epochs=4)
    whole = network()
    assert fits.outcome(latest, found) == fits.outcome(whole, fit(whole, epochs=4))


@ONE
def test_a_run_that_was_cleared_begins_again_and_resume_from_goes_back_once(tmp_path):
    fit(model := network(), checkpoint := Checkpoint(tmp_path, resume=False), epochs=2)
    fit(model, checkpoint, epochs=1)
    assert checkpoint.run.steps() == [6, 12, 18]
    back = Checkpoint(tmp_path, resume_from=6)
    for steps in [6, 12], [12, 18, 24]:
        fit(model, back, epochs=2)
        assert back.run.steps() == steps
    back.run.clear()
    fit(model, checkpoint, epochs=1)
    assert (checkpoint.run.steps(), int(model.optimizer.iterations)) == ([6], 30)


@ONE_OF_EACH
def test_a_log_that_each_fit_begins_anew_keeps_its_header_and_outlasts_a_refusal(tmp_path):
    def script(folder, second_crash=9, **options):
        logger = calls.CSVLogger(str(tmp_path / f"{folder}.csv"))
        model, checkpoint = network(**options), Checkpoint(tmp_path / folder)
        for crash in 9, second_crash:
            fit(model, logger, CrashAt(crash), checkpoint, epochs=2)
        return (tmp_path / f"{folder}.csv").read_text()

    with pytest.raises(Crash):
        script("killed", 0)
    assert script("killed") == script("whole")
    with pytest.raises(kerchive.MismatchError):
        script("killed", optimizer="sgd")
    assert (tmp_path / "killed.csv").read_text().startswith("epoch,loss")


@pytest.mark.only("jax", "tf_keras")
def test_a_step_that_an_earlier_phase_compiled_keeps_the_values_that_it_had(tmp_path):
    def script(*checkpoint, phases=3):
        fits.seed_everything()
        model = stateful.tunable()
        for _ in range(phases):
            history = fit(model, stateful.Retuning(), *checkpoint)
        if not IS_KERAS3:
            keras.backend.experimental.disable_tf_random_generator()
        return fits.outcome(model, history)

    script(Checkpoint(tmp_path), phases=2)
    assert script(Checkpoint(tmp_path)) == script()
