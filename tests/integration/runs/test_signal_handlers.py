"""Saves from the user's own signal handler work or are refused, and never change `fit`."""

import contextlib
import functools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kerchive
from zoo.base import FLAVOUR, X, Y, assert_same, compiled, keras, layers, mlp, values

NOTE = "Training will not go on bit for bit: a signal's handler saved in the middle of a step."
ADVICE = "signals=[signal.SIGUSR1]"


@contextlib.contextmanager
def handling(handler):
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@contextlib.contextmanager
def signalling(is_chosen):
    """Send the signal as each function that is chosen begins, and as it returns."""

    def watch(frame, event, argument):
        if event in ("call", "return") and is_chosen(frame):
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def new_model(**options):
    keras.utils.set_random_seed(0)
    return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(2, name="d")]), **options)


def fit(model, *callbacks):
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "validation_data": (X, Y)}
    model.fit(X, Y, verbose=0, callbacks=list(callbacks), **options)
    return values(model.weights)


@pytest.mark.parametrize(("eagerly", "with_checkpoint"), [(False, True), (True, False)])
def test_fit_ends_the_same_and_each_file_holds_a_whole_step(tmp_path, eagerly, with_checkpoint):
    reference = new_model(run_eagerly=eagerly)
    steps = [values(reference.weights)]
    record = keras.callbacks.LambdaCallback()
    record.on_train_batch_end = lambda *_, **__: steps.append(values(record.model.weights))
    expected = fit(reference, record)

    model, run = new_model(run_eagerly=eagerly), kerchive.Run(tmp_path / "own", keep=None)
    ways = [
        lambda n: kerchive.save(model, tmp_path / f"{n}.h5", durable=False),
        lambda n: kerchive.save_async(model, tmp_path / f"{n}.h5", durable=False).result(),
        lambda n: run.save(n, model, durable=False),
    ]
    reports, refusals, failures, seen = [], [], [], set()

    def handler(*_):
        try:
            reports.append(ways[len(reports) % 3](len(reports)))
        except kerchive.UsageError as error:
            refusals.append(str(error))
        except Exception as error:
            failures.append(error)

    def is_chosen(frame):
        """Each call that `fit` makes before and after its first step, and a sample of the rest."""
        caller = frame.f_back
        is_close = caller.f_code.co_name in ("fit", "evaluate", "train_step")
        is_close |= frame.f_code.co_name == "update_step"
        if is_close:
            point = caller.f_code, caller.f_lineno, frame.f_lasti > 8, min(len(begun), 2)
        else:
            point = frame.f_code
        is_new = point not in seen
        seen.add(point)
        return is_new and (is_close or len(seen) % 60 == 0)

    begun = []
    callbacks = [keras.callbacks.LambdaCallback(on_batch_begin=lambda *_, **__: begun.append(1))]
    if with_checkpoint:
        callbacks.append(kerchive.Checkpoint(tmp_path / "run", every_steps=1, verbose=False))
    with handling(handler), signalling(is_chosen):
        found = fit(model, *callbacks)

    assert failures == []
    assert_same(found, expected)
    assert refusals and all(ADVICE in refusal for refusal in refusals)
    assert {NOTE in report.notes for report in reports} == {False, FLAVOUR != "jax"}
    saved = set()
    for report in reports:
        with kerchive.open(report.target) as archive:
            counts = [p for p in archive.tensors if p.startswith("optimizer/iter")]
            step = int(archive.tensors[counts[0]]) if counts else 0
            assert_same([archive.tensors["d/kernel"], archive.tensors["d/bias"]], steps[step])
            saved.add(step)
    assert len(saved) > 2


@pytest.mark.once("jax")
def test_any_kind_of_handler_is_refused_within_another_call(path):
    model, refused = mlp(), []

    def save():
        with pytest.raises(kerchive.UsageError, match="interrupted another call"):
            kerchive.save(model, path.with_name("handler.h5"))
        refused.append(True)

    def deletes_its_arguments(label, number, frame):
        del number, frame
        save()

    def uninstalls_itself(*arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        save()

    class Callable:
        def __call__(self, number, frame):
            del number, frame
            save()

    def is_first_in_the_file(frame):
        return not refused and frame.f_globals["__name__"] == "kerchive.formats.native.layout"

    calls = [
        lambda: kerchive.save(model, path),
        lambda: kerchive.load(path),
        lambda: kerchive.restore(model, path),
        lambda: kerchive.verify(path),
    ]
    for handler in (functools.partial(deletes_its_arguments, ""), uninstalls_itself, Callable()):
        for call in calls:
            call()
            with handling(handler), signalling(is_first_in_the_file):
                call()
            assert refused.pop()
    assert not path.with_name("handler.h5").exists()
    assert_same(values(kerchive.load(path).weights), values(model.weights))


@pytest.mark.once("jax")
def test_no_save_waits_for_a_lock_of_the_threads_that_it_has_interrupted(path):
    model, outcomes = mlp(), set()

    def handler(*_):
        try:
            outcomes.add(kerchive.save_async(model, path, durable=False).result(120).tensors)
        except kerchive.UsageError:
            outcomes.add("refused")

    with handling(handler), signalling(lambda _: True), ThreadPoolExecutor(1) as pool:
        pool.submit(int)
    assert outcomes == {4, "refused"}


@pytest.mark.once("jax")
def test_a_handler_saves_while_a_write_is_waited_for(path):
    model, reports = mlp(), []
    future = kerchive.save_async(model, path)
    with (
        handling(lambda *_: reports.append(kerchive.save(model, path))),
        signalling(lambda frame: frame.f_code.co_name == "result"),
    ):
        future.result()
    assert [report.tensors for report in reports] == [4, 4]


@pytest.mark.only("jax")
def test_saves_from_hooks_of_the_data_and_after_a_failed_step_work(path):
    model, reports, batches = new_model(), [], []

    class Data(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X, Y

        def on_epoch_end(self):
            reports.append(kerchive.save(model, path))

    model.fit(Data(), epochs=2, verbose=0)
    assert len(reports) >= 2
    assert_same(values(kerchive.load(path).weights), values(model.weights))

    class Rescuing(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            frame = sys._getframe()
            while "epoch_iterator" not in frame.f_locals:
                frame = frame.f_back
            frame.f_locals["epoch_iterator"].catch_stop_iteration = self.rescue

        @contextlib.contextmanager
        def rescue(self):
            try:
                yield
            except OSError:
                kerchive.save(model, path, metadata="rescued")
                raise

        def on_train_batch_end(self, batch, logs=None):
            batches.append(batch)

    def failing():
        while len(batches) < 2:
            yield X, Y
        # The next batch is loaded from within the step.
        with pytest.raises(kerchive.UsageError, match="middle of a step"):
            kerchive.save(model, path)
        raise OSError("the data is gone")

    with pytest.raises(OSError, match="the data is gone"):
        model.fit(failing(), verbose=0, shuffle=False, callbacks=[Rescuing()])
    assert kerchive.open(path).metadata == "rescued"
    assert_same(values(kerchive.load(path).weights), values(model.weights))
