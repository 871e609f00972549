"""When the callback saves, what it refuses, and how a run ends and goes on."""

import copy
import os
import pickle
import signal
import threading

import numpy as np
import pytest

import kerchive
from kerchive import Checkpoint, Keep
from training import fits
from training.kit import ONE, ONE_OF_EACH, Crash, CrashAt, calls, fit, network
from zoo.base import assert_same, differ, keras, layers, values


@ONE_OF_EACH
def test_it_saves_when_told_and_at_the_end_and_tells_callbacks(tmp_path):
    class Told(calls.Callback):
        def on_checkpoint(self, saved):
            told.append((saved.step, kerchive.open(saved).step, threading.current_thread()))

    model = network()
    cadences = [
        ({}, [6, 12, 18]),
        ({"every_steps": 4, "background": False}, [4, 8, 12, 16, 18]),
        ({"every_epochs": 2}, [12, 18]),
        ({"every_seconds": 1e-9, "background": False}, list(range(1, 19))),
        ({"every_seconds": 1e6}, [18]),
    ]
    for number, (options, steps) in enumerate(cadences):
        told, checkpoint = [], Checkpoint(tmp_path / str(number), keep=None, **options)
        fit(model, checkpoint, Told())
        assert told == [(step, step, threading.main_thread()) for step in steps]
        assert len(list((tmp_path / str(number)).glob("*.h5"))) == len(steps)
    assert_same(values(kerchive.load(checkpoint.run.latest()).weights), values(model.weights))


@pytest.mark.thorough("tensorflow")
def test_a_finished_run_trains_no_more_and_more_epochs_go_on(tmp_path, capsys):
    def train(folder, epochs, averages=True):
        model = network(keras.optimizers.Adam(0.3, use_ema=averages, ema_momentum=0.8))
        checkpoint = Checkpoint(tmp_path / folder)
        return model, fits.outcome(model, fit(model, checkpoint, epochs=epochs)), checkpoint

    model, first, checkpoint = train("run", 2)
    assert checkpoint.resumed is None
    assert_same(values(kerchive.load(tmp_path / "run").weights), values(model.weights))
    model, second, checkpoint = train("run", 2)
    assert (second, checkpoint.resumed.finished) == (first, True)
    assert "had finished at step 12" in capsys.readouterr().err
    assert train("run", 4)[1] == train("whole", 4)[1]
    # On JAX, stock Keras cannot fit a model again once it has taken its averages.
    _, (model, _, _) = (train("plain", 1, averages=False) for _ in range(2))
    assert fit(model, epochs=1).epoch == [0]


@ONE_OF_EACH
def test_a_run_that_stopped_early_stays_stopped_with_its_best_weights(tmp_path):
    def train():
        stop = calls.EarlyStopping("loss", min_delta=9, patience=2, restore_best_weights=True)
        model = network()
        return fits.outcome(model, fit(model, stop, Checkpoint(tmp_path), epochs=9)), model

    (first, model), (second, _) = train(), train()
    assert first == second
    assert first["epochs"] == [0, 1, 2]
    assert_same(values(kerchive.load(tmp_path).weights), values(model.weights))
    assert differ(
        values(kerchive.load(kerchive.Run(tmp_path).list()[1]).weights), model.get_weights()
    )


@ONE_OF_EACH
def test_callbacks_are_matched_by_class_and_name_and_state_comes_along(tmp_path):
    class Named(calls.Callback):
        def __init__(self, name, stride):
            super().__init__()
            self.name, self.stride, self.total = name, stride, 0
            self.samples = np.ones(500_000)

        def on_epoch_end(self, epoch, logs=None):
            self.total += self.stride

    class Own(calls.Callback):
        got = None

        def get_state(self):
            return "mine"

        def set_state(self, state):
            self.got = state

    state = {"rng": np.random.default_rng(1), "note": "first"}
    with pytest.raises(Crash):
        others = Named("a", 1), Named("b", 10), Named("c", 5), Own(), CrashAt(2)
        fit(network(), Checkpoint(tmp_path, state=state, metadata={"rate": 0.1}), *others)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    a, b, own, again = (
        Named("a", 1),
        Named("b", 10),
        Own(),
        {"rng": np.random.default_rng(), "note": ""},
    )
    fit(network(), own, CrashAt(9), b, checkpoint := Checkpoint(tmp_path, state=again), a)
    assert (a.total, b.total, own.got, again["note"]) == (3, 30, "mine", "first")
    assert again["rng"].random() == state["rng"].random()
    assert checkpoint.resumed.reasons == ("the callback Named(c) is gone",)
    assert kerchive.open(checkpoint.run.list()[0]).metadata == {"rate": 0.1}
    assert checkpoint.run.latest().nbytes < a.samples.nbytes


@ONE
def test_a_checkpoint_of_another_run_fails_before_any_step_and_stays(tmp_path):
    fit(network(), Checkpoint(tmp_path), epochs=1)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    wider = keras.Sequential([keras.Input((4,)), layers.Dense(9), layers.Dense(2)])
    wider.compile("adam", "mse")
    frozen = network()
    frozen.layers[0].trainable = False
    frozen.compile("adam", "mse")
    for model, options, error in [
        (wider, {}, kerchive.MismatchError),
        (network("sgd"), {}, kerchive.MismatchError),
        (frozen, {}, kerchive.MismatchError),
        (network(), {"resume": False}, kerchive.ExistsError),
    ]:
        before = values(model.weights)
        with pytest.raises(error, match="URL"):
            fit(model, CrashAt(0), Checkpoint(tmp_path, **options))
        assert_same(values(model.weights), before)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


@ONE
def test_what_would_fail_at_the_first_save_fails_when_training_starts(tmp_path):
    (file := tmp_path / "file").touch()
    for checkpoints, error in [
        ([Checkpoint(file / "run")], kerchive.StoreError),
        ([Checkpoint("/proc/self/run")], kerchive.StoreError),
        ([Checkpoint(tmp_path, state={"lock": threading.Lock()})], kerchive.UnsavableError),
        ([Checkpoint(tmp_path), Checkpoint(tmp_path / "two")], kerchive.UsageError),
    ]:
        with pytest.raises(error):
            fit(network(), CrashAt(0), *checkpoints)


@ONE
def test_a_model_that_cannot_be_recorded_warns_once_and_still_resumes(tmp_path):
    class Locking(fits.Unbuilt):
        def call(self, x):
            with self.lock:
                return super().call(x)

    def model():
        made = Locking()
        made.lock = threading.Lock()
        made.compile("adam", "mse")
        return made

    with pytest.warns(kerchive.CheckpointWarning, match="lock") as caught:
        fit(model(), Checkpoint(tmp_path), epochs=2)
    assert sum(warning.category is kerchive.CheckpointWarning for warning in caught) == 1
    with pytest.warns(kerchive.CheckpointWarning):
        fit(model(), checkpoint := Checkpoint(tmp_path))
    assert (checkpoint.resumed.step, checkpoint.resumed.reasons) == (12, ())


@ONE
def test_a_damaged_checkpoint_is_passed_over_and_all_damaged_is_an_error(tmp_path):
    whole = fits.outcome(model := network(), fit(model, Checkpoint(tmp_path)))
    (tmp_path / "step-000000018.h5").write_bytes(b"")
    with pytest.warns(kerchive.CheckpointWarning, match="step-000000018"):
        history = fit(model := network(), checkpoint := Checkpoint(tmp_path))
    assert fits.outcome(model, history) == whole
    assert checkpoint.resumed.passed_over == ("step-000000018.h5",)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    with pytest.raises(kerchive.CorruptError):
        fit(network(), CrashAt(0), Checkpoint(tmp_path))


@ONE
def test_the_best_is_kept_between_saves_by_steps_and_a_wrong_metric_is_refused(tmp_path):
    def train(folder, monitor):
        checkpoint = Checkpoint(
            tmp_path / folder, every_steps=5, keep=Keep(best=1, monitor=monitor)
        )
        return fit(network(), checkpoint, validation_data=fits.VALIDATION, epochs=4).history

    losses = train("right", "val_mae")["val_mae"]
    assert kerchive.Run(tmp_path / "right").best("val_mae").metrics["val_mae"] == min(losses)
    with pytest.raises(kerchive.UsageError, match=r"val_accuracy.*val_mae"):
        train("wrong", "val_accuracy")
    assert kerchive.Run(tmp_path / "wrong").latest().step == 6


@ONE_OF_EACH
def test_rows_written_before_the_first_checkpoint_are_not_doubled(tmp_path):
    (log := tmp_path / "log.csv").write_text("an earlier experiment\n")

    def train(*more):
        checkpoint = Checkpoint(tmp_path / "run", every_steps=100)
        fit(network(), calls.CSVLogger(str(log), append=True), checkpoint, *more)

    with pytest.raises(Crash):
        train(CrashAt(2))
    train()
    assert [row[:2] for row in log.read_text().splitlines()] == ["an", "0,", "1,", "2,"]
    hidden = [".kerchive-journal", ".kerchive-owner"]
    assert sorted(os.listdir(tmp_path / "run")) == [*hidden, "step-000000018.h5"]


@pytest.mark.only("tensorflow", "tf_keras")
def test_tensorboard_goes_on_from_its_step(tmp_path):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    def train(logs, *more):
        board = calls.TensorBoard(str(tmp_path / logs), update_freq=1, write_graph=False)
        try:
            fit(network(), Checkpoint(tmp_path / "run", every_steps=8), board, *more)
        except Crash:
            # Its events are buffered until then.
            board.on_train_end()
            raise

    def steps(logs):
        events = (
            e for f in (tmp_path / logs / "train").iterdir() for e in summary_iterator(str(f))
        )
        return sorted(e.step for e in events for v in e.summary.value if v.tag == "batch_loss")

    with pytest.raises(Crash):
        train("first", CrashAt(1, 2))
    # Keras 2 logs batches only if another callback asks for them.
    train("second", CrashAt(9, 9))
    assert steps("second")[0] == steps("first")[-1] + 1
    assert len(steps("first") + steps("second")) == 18


@ONE
def test_other_data_starts_the_epoch_again_and_says_so(tmp_path):
    with pytest.raises(Crash):
        fit(network(), Checkpoint(tmp_path, every_steps=4), CrashAt(1, 3))
    history = fit(network(), checkpoint := Checkpoint(tmp_path, on_change="warn"), batch_size=4)
    assert history.epoch == [0, 1, 2]
    assert "was 6 batches of 8" in str(checkpoint.resumed)
    assert checkpoint.run.latest().step == 8 + 2 * 11


@ONE
def test_it_works_on_another_thread_and_leaves_the_handler_as_it_was(tmp_path):
    def handler(*_):
        pass

    def failing():
        yield from [(fits.X, fits.Y)] * 4
        raise Crash

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        thread = threading.Thread(target=fit, args=(network(), Checkpoint(tmp_path / "thread")))
        thread.start()
        thread.join()
        fit(network(), Checkpoint(tmp_path / "main"))
        assert signal.getsignal(signal.SIGTERM) is handler
        with pytest.raises(Crash):
            network().fit(failing(), shuffle=False, callbacks=[Checkpoint(tmp_path / "data")])
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert kerchive.Run(tmp_path / "thread").steps() == [6, 12, 18]


@ONE
def test_a_loop_of_another_kind_is_saved_by_epochs(tmp_path):
    def loop(epochs):
        model, checkpoint = network(), Checkpoint(tmp_path)
        callbacks = calls.CallbackList([checkpoint], model=model, epochs=epochs, steps=1)
        model.stop_training = False
        with pytest.warns(kerchive.CheckpointWarning, match="between epochs"):
            callbacks.on_train_begin()
        for epoch in range(epochs):
            callbacks.on_epoch_end(epoch, {"loss": model.train_on_batch(fits.X, fits.Y)[0]})
            if model.stop_training:
                break
        callbacks.on_train_end()
        return int(model.optimizer.iterations), checkpoint.resumed and checkpoint.resumed.exact

    assert [loop(2), loop(5), loop(5)[0]] == [(2, None), (5, False), 5]


def test_it_is_a_callback_that_can_be_copied(tmp_path):
    checkpoint = Checkpoint(tmp_path, every_steps=2)
    for twin in (checkpoint, copy.deepcopy(checkpoint), pickle.loads(pickle.dumps(checkpoint))):
        assert isinstance(twin, calls.Callback) and isinstance(twin, Checkpoint)
        assert twin.run.list() == []


@ONE
def test_a_resume_is_logged_even_if_it_is_not_printed(tmp_path, caplog):
    fit(network(), Checkpoint(tmp_path), epochs=1)
    caplog.set_level("INFO", "kerchive")
    fit(network(), checkpoint := Checkpoint(tmp_path, verbose=False), epochs=2)
    assert str(checkpoint.resumed) in caplog.messages
