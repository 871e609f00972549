"""A run keeps the user's work: through NaN, a change of mind, a second job and a failing store."""

import contextlib
import datetime
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import kerchive
from kerchive import Checkpoint, Keep, Run
from training import fits, stateful
from training.kit import ONE, ONE_OF_EACH, Crash, CrashAt, calls, fit, network, said
from zoo.base import assert_same, values

POISON = {"epoch": None}


def poison(model):
    def maybe(epoch, logs):
        if epoch == POISON["epoch"]:
            model.set_weights([weight * np.nan for weight in model.get_weights()])

    return calls.LambdaCallback(on_epoch_begin=maybe)


def train_with_nan(folder, epoch, *others, epochs=7, **options):
    POISON["epoch"], model = epoch, network()
    checkpoint = Checkpoint(folder, **options)
    with said() as warned:
        history = fit(model, poison(model), *others, checkpoint, epochs=epochs)
    return fits.outcome(model, history), checkpoint.resumed, warned


@ONE_OF_EACH
def test_nan_prunes_no_finite_checkpoint_and_a_resume_goes_back_to_that(tmp_path):
    expected = train_with_nan(tmp_path / "whole", None)[0]
    (warning,) = train_with_nan(run := tmp_path / "run", 2, keep=Keep(last=1))[2]
    assert "Step 12 is kept" in warning
    assert Run(run).steps() == [12, 42]
    with pytest.warns(kerchive.CheckpointWarning, match="diverged"):
        assert np.isfinite(kerchive.load(run).get_weights()[0]).all()
    found, resumed, warned = train_with_nan(run, None, keep=Keep(last=1))
    assert (found, resumed.step, resumed.finished) == (expected, 12, False)
    assert resumed.passed_over == ("step-000000042.h5",) and "diverged" in warned[0]
    # The step after the checkpoint was the poisoned one.
    assert resumed.confirmed is False


@ONE
def test_a_run_that_nan_has_stopped_or_was_never_finite_is_not_finished(tmp_path):
    train_with_nan(tmp_path / "stopped", 2, calls.TerminateOnNaN())
    assert train_with_nan(tmp_path / "stopped", None, calls.TerminateOnNaN())[1].step == 12
    train_with_nan(tmp_path / "never", 0, epochs=3)
    found, resumed, warned = train_with_nan(tmp_path / "never", None, epochs=2)
    assert (resumed, found["epochs"], Run(tmp_path / "never").steps()) == (None, [0, 1], [6, 12])
    assert "starts afresh" in warned[0]


@ONE
def test_nan_does_not_replace_the_one_file_of_a_run(tmp_path):
    with pytest.raises(kerchive.UnsavableError, match="NaN"):
        train_with_nan(tmp_path, 2, filename="one.h5")
    assert kerchive.open(tmp_path).step == 12


@ONE
def test_resume_from_begins_a_branch_that_a_restart_goes_on_with(tmp_path):
    def train(rate, crash, **options):
        checkpoint = Checkpoint(tmp_path / "run", keep=Keep(last=2, every=12), **options)
        model = network(fits.keras.optimizers.Adam(rate))
        with contextlib.suppress(Crash):
            fit(model, CrashAt(crash), checkpoint, epochs=8)
        return checkpoint.resumed and checkpoint.resumed.step

    train(0.1, 9)
    assert train(0.01, 3, resume_from=12) == 12
    run = Run(tmp_path / "run")
    assert run.steps() == [12, 18]
    assert [saved.step for saved in run.list(abandoned=True)] == [12, 18, 24, 36, 42, 48]
    assert train(0.01, 5, resume_from=12) == 18
    assert train(0.01, 6) == 30
    assert train(0.001, 3, resume_from=12) == 12
    assert run.latest().step == 18
    with pytest.raises(kerchive.NotFoundError, match="no step 7"):
        train(0.001, 3, resume_from=7)


@ONE
def test_resume_from_takes_a_checkpoint_of_another_run(tmp_path):
    expected = fits.outcome(model := network(), fit(model, Checkpoint(tmp_path / "first")))
    source = Run(tmp_path / "first").list()[0]
    for step in (6, 18):
        checkpoint = Checkpoint(tmp_path / "second", resume_from=source.url)
        model = network()
        assert fits.outcome(model, fit(model, checkpoint)) == expected
        assert checkpoint.resumed.step == step
    assert (Run(tmp_path / "first").steps(), checkpoint.run.steps()) == ([6, 12, 18], [12, 18])


@ONE
@pytest.mark.parametrize("background", [True, False])
def test_a_later_fit_takes_over_and_the_earlier_stops_without_saving(tmp_path, background):
    def start_another(epoch, logs):
        if epoch == 2 and threading.current_thread() is threading.main_thread():
            earlier.run.wait()
            later = threading.Thread(target=train, args=(Checkpoint(tmp_path, keep=None), 4))
            later.start()
            later.join()
            files.update({file: file.read_bytes() for file in tmp_path.glob("*.h5")})

    def train(checkpoint, epochs):
        fit(
            network(), calls.LambdaCallback(on_epoch_begin=start_another), checkpoint, epochs=epochs
        )

    files, earlier = {}, Checkpoint(tmp_path, keep=Keep(last=1), background=background)
    with pytest.raises(kerchive.TakenOverError, match="URL of its own"):
        train(earlier, 9)
    assert {file: file.read_bytes() for file in tmp_path.glob("*.h5")} == files
    assert Run(tmp_path).steps() == [12, 18, 24]


def epochs_in(log):
    return [row.partition(",")[0] for row in log.read_text().splitlines()]


@ONE_OF_EACH
def test_a_resume_removes_from_a_shared_log_only_the_rows_that_it_will_write_again(tmp_path):
    def train(name, epochs, crash=9, log="log.csv"):
        logger = calls.CSVLogger(str(tmp_path / log), append=True)
        checkpoint = Checkpoint(tmp_path / name, every_epochs=2)
        fit(network(), logger, CrashAt(crash), checkpoint, epochs=epochs)
        return epochs_in(tmp_path / log)

    with pytest.raises(Crash):
        train("a", 4, crash=3)
    # The same seed, so that its rows are the same as the first run's.
    assert train("b", 3) == ["epoch", *"012", *"012"]
    assert train("a", 4) == ["epoch", *"01", *"012", *"23"]
    assert train("b", 3) == ["epoch", *"01", *"012", *"23"]
    (tmp_path / "other.csv").write_text("mine\n")
    assert train("a", 5, log="other.csv") == ["mine", "4"]


@ONE_OF_EACH
@pytest.mark.parametrize("crash", [(2, 1), (4, 1), (9, 9)])
def test_two_phases_that_share_a_log_and_a_dataset_end_as_if_left_alone(tmp_path, crash):
    def script(folder, crash=(9, 9)):
        model, source, log = network(), stateful.Reshuffling(), tmp_path / f"{folder}.csv"
        for first, last in (0, 2), (2, 5):
            logger = calls.CSVLogger(str(log), append=bool(first))
            others = [logger, CrashAt(*crash), Checkpoint(tmp_path / folder / str(first))]
            options = {"epochs": last, "initial_epoch": first, "shuffle": False, "verbose": 0}
            history = model.fit(source, callbacks=others, **options)
        return fits.outcome(model, history), log.read_text(), source.order

    with contextlib.suppress(Crash):
        script("killed", crash)
    assert script("killed") == script("whole")


@ONE
def test_a_run_does_not_go_on_from_the_nan_that_its_best_weights_replaced(tmp_path):
    def train(epochs):
        stop = calls.EarlyStopping("loss", patience=1, restore_best_weights=True)
        return train_with_nan(tmp_path, 1, stop, epochs=epochs)

    # To `assert_equal`, the NaN in the two histories is the same.
    np.testing.assert_equal(train(5)[0], train(5)[0])
    with pytest.raises(kerchive.UsageError, match=r"NaN.*resume_from"):
        train(6)


@ONE
def test_a_log_loses_and_doubles_no_row_if_the_hidden_files_are_gone(tmp_path):
    def train(crash):
        logger = calls.CSVLogger(str(tmp_path / "log.csv"), append=True)
        fit(network(), logger, CrashAt(crash), Checkpoint(tmp_path, every_epochs=2), epochs=4)

    with pytest.raises(Crash):
        train(3)
    with open(tmp_path / "log.csv", "a") as log:
        log.write("2,of another run\n")
    for hidden in tmp_path.glob(".kerchive-*"):
        hidden.unlink()
    train(9)
    assert epochs_in(tmp_path / "log.csv") == ["epoch", *"01223"]


@ONE
def test_an_object_of_another_library_is_named_and_never_written(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    library = """
        class Search:
            trials = 0
            def get_state(self):
                return self.trials
            def set_state(self, trials):
                self.trials = trials
    """
    (packages / "searching.py").write_text(textwrap.dedent(library))
    monkeypatch.syspath_prepend(packages)
    from searching import Search

    class Reporting(calls.Callback):
        def __init__(self):
            super().__init__()
            self.helpers = {"search": Search()}

        def on_epoch_end(self, epoch, logs=None):
            self.helpers["search"].trials += 1

    fit(network(), Reporting(), Checkpoint(tmp_path / "run"), epochs=2)
    fit(network(), reporting := Reporting(), checkpoint := Checkpoint(tmp_path / "run"))
    assert reporting.helpers["search"].trials == 1
    assert "Reporting.helpers.search.trials changes" in str(checkpoint.resumed)


@ONE
def test_an_attribute_that_turns_out_to_be_unsavable_is_named_and_training_goes_on(tmp_path):
    class Dated(calls.Callback):
        def __init__(self):
            super().__init__()
            self.days, self.count = [], 0

        def on_epoch_end(self, epoch, logs=None):
            self.days.append(np.array([datetime.date(2026, 1, 1)]))
            self.count += 1

    fit(network(), Dated(), Checkpoint(tmp_path), epochs=2)
    fit(network(), dated := Dated(), checkpoint := Checkpoint(tmp_path))
    assert dated.count == 3 and "Dated.days changes" in str(checkpoint.resumed)


def spoiled(folder, *steps, epochs, **options):
    """Train with a folder where each of these checkpoints should go."""
    for step in steps:
        (folder / f"step-{step:09d}.h5").mkdir(parents=True)
    model = network()
    try:
        with said() as warned:
            fit(model, Checkpoint(folder, keep=None, **options), epochs=epochs)
    except kerchive.StoreError as error:
        return int(model.optimizer.iterations), str(error)
    return Run(folder).steps(), warned


@ONE
@pytest.mark.parametrize("background", [True, False])
def test_only_several_failures_in_a_row_or_the_last_one_end_training(tmp_path, background):
    steps, warned = spoiled(tmp_path / "a", 6, 12, 24, 30, epochs=6, background=background)
    assert steps == [18, 36]
    assert [message.split()[4] for message in warned] == ["6", "12", "24", "30"]
    step, error = spoiled(tmp_path / "b", 6, 12, 18, epochs=9, background=background)
    assert 18 <= step <= 24 and "step-000000018" in error
    step, error = spoiled(tmp_path / "c", 12, epochs=2, background=background)
    assert step == 12 and "step-000000012" in error
    assert spoiled(tmp_path / "d", 6, epochs=9, background=background, max_failures=1)[0] <= 12
    kerchive.save(network(), tmp_path / "later.h5")


@ONE
@pytest.mark.parametrize("edited", [1, 1_500_000])
def test_large_samples_stay_out_of_a_checkpoint_and_are_restored_or_named(tmp_path, edited):
    class Large(stateful.Rows):
        def __init__(self):
            super().__init__()
            self.samples = np.zeros(2_000_000)

    def train(epochs):
        source, checkpoint = Large(), Checkpoint(tmp_path)
        spoil = calls.LambdaCallback(on_epoch_end=lambda *_: source.samples[:edited].__iadd__(1))
        fits.small().fit(source, epochs=epochs, verbose=0, callbacks=[spoil, checkpoint])
        return checkpoint, source.samples[0]

    assert train(1)[0].run.latest().nbytes < 1_000_000
    checkpoint, first = train(2)
    assert (first, checkpoint.resumed.exact) == ((2, None) if edited == 1 else (1, False))
    assert edited == 1 or "Large.samples is not what it was" in str(checkpoint.resumed)


@ONE
def test_readers_are_safe_beside_a_trainer_that_prunes(tmp_path):
    reader = """if True:
        import sys, pathlib, warnings, kerchive
        warnings.simplefilter("error")
        run, rounds = kerchive.Run(sys.argv[1], filename="{step}.h5"), 0
        print(flush=True)
        while not pathlib.Path(sys.argv[1], "done").exists():
            assert kerchive.verify(sys.argv[1]).files and run.list() and run.best() and run.latest()
            with kerchive.open(sys.argv[1]) as archive:
                assert archive.state["step"] == archive.step
            rounds += 1
        print(rounds)
    """
    model, run = fits.small(), Run(tmp_path, filename="{step}.h5", keep=Keep(last=1, best=1))

    def save(step):
        run.save(step, model, state={"step": step}, metrics={"val_loss": -step}, durable=False)

    save(0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", reader, tmp_path], **pipes) as process:
        try:
            process.stdout.readline()
            for step in range(1, 200):
                save(step)
        finally:
            (tmp_path / "done").touch()
        rounds, errors = process.communicate(timeout=300)
    assert process.returncode == 0 and int(rounds), errors
    assert sorted(os.listdir(tmp_path)) == ["199.h5", "done"]
    assert_same(values(kerchive.load(tmp_path).weights), values(model.weights))
