"""A resume notices an edited script, and a first step that is not the one that it should be."""

import shutil
import time

import numpy as np
import pytest

import kerchive
from kerchive import Checkpoint
from training import fits, stateful
from training.kit import ONE, ONE_OF_EACH, Crash, CrashAt, calls, fit, network, said
from zoo.base import CASES, IS_KERAS3, keras, layers, to_numpy, variable

X, Y = fits.X, fits.Y
schedules = keras.optimizers.schedules


class Weighted(layers.Layer):
    def __init__(self, weight):
        super().__init__(name="weighted")
        self.weight = variable(weight)

    def call(self, x):
        return x * self.weight


def scaled_loss(factor):
    return lambda true, predicted: factor * (true - predicted) ** 2


def train(
    folder,
    epochs,
    *,
    rate=0.01,
    loss="mse",
    activation="relu",
    decay=0.01,
    weight=1.0,
    more_layers=(),
    optimizer=None,
    patience=50,
    checkpoint=None,
    **options,
):
    keras.utils.set_random_seed(0)
    first = layers.Dense(3, activation, kernel_regularizer=keras.regularizers.L2(decay), name="a")
    stack = [first, Weighted(weight), *more_layers, layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(keras.optimizers.Adam(rate, **optimizer or {}), loss)
    saver = Checkpoint(
        folder, **{"metadata": {"size": "small"}, "on_change": "warn"} | (checkpoint or {})
    )
    options = {"x": X, "y": Y, "batch_size": 22, "shuffle": False, "verbose": 0} | options
    model.fit(epochs=epochs, callbacks=[calls.EarlyStopping("loss", 0, patience), saver], **options)
    return model, saver.resumed


def rate_of(model):
    return round(float(to_numpy(model.optimizer.learning_rate)), 7)


EDITS = {
    "optimizer.learning_rate: 0.01 -> 0.0001": lambda: {"rate": 1e-4},
    "optimizer.learning_rate: 0.01 -> CosineDecay": lambda: {"rate": schedules.CosineDecay(0.1, 9)},
    "optimizer.beta_1: 0.9 -> 0.5": lambda: {"optimizer": {"beta_1": 0.5}},
    "optimizer.clipnorm: None -> 0.1": lambda: {"optimizer": {"clipnorm": 0.1}},
    "compile.loss: 'mse' -> 'mae'": lambda: {"loss": "mae"},
    "a.activation: relu -> tanh": lambda: {"activation": "tanh"},
    "kernel_regularizer.l2: 0.01 -> 0.5": lambda: {"decay": 0.5},
    "weighted.weight: 1.0 -> 0.25": lambda: {"weight": 0.25},
    "-> Dense, Weighted, ReLU, Dense": lambda: {"more_layers": [layers.ReLU()]},
    "EarlyStopping.patience: 50 -> 9": lambda: {"patience": 9},
    "metadata.size: 'small' -> 'big'": lambda: {"checkpoint": {"metadata": {"size": "big"}}},
    "the data (y): float32 (44, 2)": lambda: {"y": np.concatenate([Y[:43], Y[:1]])},
    "the data (sample_weight): None -> float64 (44,)": lambda: {"sample_weight": np.arange(44.0)},
    "fit.shuffle: False -> True": lambda: {"shuffle": True},
}


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("edited"), 2)
    return folder


@pytest.fixture
def run(two_epochs, tmp_path):
    return shutil.copytree(two_epochs, tmp_path / "run")


@ONE_OF_EACH
@pytest.mark.parametrize("change", EDITS)
@pytest.mark.thorough("tf_keras")
def test_an_edit_is_listed_once_and_its_value_holds(run, change):
    edit = EDITS[change]()
    with said() as warned:
        model, resumed = train(run, 3, **edit)
    assert [change in found for found in resumed.changes] == [True], resumed.changes
    assert [change in message for message in warned] == [True]
    assert not resumed.exact and "the script has changed" in str(resumed)
    assert int(model.optimizer.iterations) == 6
    assert to_numpy(model.get_layer("weighted").weight) == edit.get("weight", 1)
    if isinstance(rate := edit.get("rate", 0.01), float):
        assert rate_of(model) == rate


@ONE_OF_EACH
def test_an_edit_becomes_the_run_and_more_epochs_are_none(run):
    train(run, 3, rate=0.5)
    with said() as warned:
        model, resumed = train(run, 4, rate=0.5)
    assert (resumed.changes, resumed.reasons, warned, rate_of(model)) == ((), (), [], 0.5)


@ONE
def test_a_finished_run_and_by_default_any_run_refuse_an_edit_and_change_nothing(run):
    files = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(kerchive.MismatchError, match=r"(?s)has finished.*the data \(x\).*clear"):
        train(run, 2, x=X[::-1])
    with pytest.raises(kerchive.MismatchError, match=r'(?s)0\.01 -> 0\.02.*"new".*"warn"'):
        train(run, 3, rate=0.02, checkpoint={"on_change": None})
    assert {file: file.read_bytes() for file in run.iterdir()} == files
    kerchive.Run(run).clear()
    assert train(run, 2, x=X[::-1])[1] is None


@ONE
def test_what_a_function_closes_over_is_a_setting(tmp_path):
    train(tmp_path, 1, loss=scaled_loss(2))
    assert train(tmp_path, 2, loss=scaled_loss(2))[1].changes == ()
    assert train(tmp_path, 3, loss=scaled_loss(3))[1].changes == ("compile.loss.factor: 2 -> 3",)


class Decaying(calls.Callback):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.began = factor, time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate.assign(self.factor**epoch / 100)


class Transformed(stateful.Rows):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps


class Table(stateful.Rows):
    def __init__(self, rows):
        super().__init__()
        self.table = pytest.importorskip("pandas").DataFrame(rows)
        self.on_epoch_end()

    def on_epoch_end(self):
        self.table = self.table.sample(frac=1, random_state=np.random.default_rng())


def graph(*, skips=False, scale=1.0, initializer="ones", code="x + 1"):
    scope = {"__name__": "__main__", "layers": layers}
    exec(f"class Own(layers.Layer):\n def call(self, x): return {code}", scope)
    first = layers.Dense(4, kernel_initializer=initializer, name="a")(inputs := keras.Input((4,)))
    second = scope["Own"](name="own")(first / scale)
    return {"model": keras.Model(inputs, layers.Add()([inputs if skips else first, second]))}


def sparse(rows):
    return {"x": pytest.importorskip("scipy.sparse").csr_matrix(rows), "y": X}


def scheduled(decay):
    scope = {"__name__": "__main__", "DECAY": decay}
    schedule = eval("lambda epoch, rate: rate * DECAY", scope)
    return {"callbacks": [calls.LearningRateScheduler(schedule)]}


# What a script gives to `fit`, before and after an edit that no layer's attribute shows.
DEEP_EDITS = {
    "Decaying.factor: 0.5 -> 0.1": lambda new: {"callbacks": [Decaying(0.1 if new else 0.5)]},
    "schedule.DECAY: 0.5 -> 0.1": lambda new: scheduled(0.1 if new else 0.5),
    r"x\.steps\): 1 steps -> 2": lambda new: {"x": Transformed([np.sin, np.cos][: 1 + new])},
    r"x\.table\)": lambda new: {"x": Table(X[new : new + 9])},
    r"\(x\): sparse": lambda new: sparse(X + new),
    "graph: as in the run": lambda new: graph(skips=new),
    "graph: ": lambda new: graph(scale=255.0 if new else 1.0),
    "a.kernel_initializer: Ones -> Zeros": lambda new: graph(initializer=["ones", "zeros"][new]),
    r"own\.call\(\)": lambda new: graph(code="x - 1" if new else "x + 1"),
}


@ONE_OF_EACH
@pytest.mark.parametrize("change", DEEP_EDITS)
@pytest.mark.thorough("tf_keras")
def test_a_finished_run_is_not_passed_off_as_that_of_other_code(tmp_path, change):
    def script(*, is_edited):
        given, checkpoint = DEEP_EDITS[change](is_edited), Checkpoint(tmp_path)
        model = given.pop("model", None)
        given = given if "x" in given else given | {"x": X, "y": X}
        if model is None:
            width = 4 if "y" in given else 2
            model = keras.Sequential([keras.Input((4,)), layers.Dense(width)])
        model.compile("sgd", "mse")
        model.fit(callbacks=[*given.pop("callbacks", []), checkpoint], epochs=2, verbose=0, **given)
        return checkpoint.resumed

    script(is_edited=False)
    assert script(is_edited=False).finished
    with pytest.raises(kerchive.MismatchError, match=change):
        script(is_edited=True)


@ONE
@pytest.mark.parametrize(
    ("edited", "is_change"),
    [
        ("lambda a, b: (b - a).sum((0, 1)) * ('one' < 'two')", True),
        ("lambda a, b: (a - b).sum((0, 1)) * ('one' > 'two')", True),
        ("lambda a, b: (a - b).sum((1,)) * ('one' < 'two')", True),
        ("lambda true, found: (true - found).sum((0, 1)) * ('a' < 'b')", False),
    ],
)
def test_operands_and_comparisons_are_code_and_the_names_of_variables_are_not(
    tmp_path, edited, is_change
):
    def changes(code, epochs):
        model, checkpoint = fits.small(), Checkpoint(tmp_path, on_change="warn")
        model.compile("sgd", eval(code, {"__name__": "__main__"}))
        with said():
            fit(model, checkpoint, epochs=epochs)
        return checkpoint.resumed and checkpoint.resumed.changes

    changes("lambda a, b: (a - b).sum((0, 1)) * ('one' < 'two')", 1)
    assert bool(changes(edited, 2)) is is_change


@ONE
def test_a_loop_of_fits_is_replayed_and_fewer_epochs_are_an_edit(tmp_path):
    def script(folder, crash=9):
        model, resumes = network(), []
        for epoch in range(4):
            checkpoint = Checkpoint(tmp_path / folder)
            history = fit(model, CrashAt(crash), checkpoint, epochs=epoch + 1, initial_epoch=epoch)
            stateful.set_rate(model, 0.5**epoch / 100)
            resumes.append(checkpoint.resumed)
        return fits.outcome(model, history), resumes[0]

    with pytest.raises(Crash):
        script("killed", crash=3)
    with said() as warned:
        found, first = script("killed")
    assert found == script("whole")[0]
    assert (first.finished, first.phases, warned) == (True, 3, [])
    fit(network(), Checkpoint(tmp_path / "long"), epochs=3)
    with pytest.raises(kerchive.MismatchError, match=r"fit\.epochs: 3 -> 1"):
        fit(network(), Checkpoint(tmp_path / "long"), epochs=1)
    with pytest.warns(kerchive.CheckpointWarning, match="lies past the last epoch"):
        fit(network(), Checkpoint(tmp_path / "long", on_change="warn"), epochs=1)


@ONE
def test_more_epochs_after_an_early_stop_are_not_exact(tmp_path):
    for epochs in (5, 6):
        stop, checkpoint = calls.EarlyStopping("loss", 9, patience=1), Checkpoint(tmp_path)
        fit(network(), stop, checkpoint, epochs=epochs)
    assert "not exact: a callback had stopped the run" in str(checkpoint.resumed)


@pytest.mark.only("tensorflow")
def test_a_finished_run_says_that_it_cannot_compare_the_data_of_a_generator(tmp_path):
    import tensorflow as tf

    signature = tf.TensorSpec((None, 4)), tf.TensorSpec((None, 2))
    for count in (0, 1):
        source = tf.data.Dataset.from_generator(lambda: [(X, Y)], output_signature=signature)
        with said() as warned:
            fits.small().fit(source, verbose=0, callbacks=[Checkpoint(tmp_path)])
        assert ["cannot be compared" in message for message in warned] == [True] * count


class Fold(stateful.Rows):
    """It shuffles without a seed, and holds a secret."""

    def __init__(self, indices):
        super().__init__()
        self.indices, self.token = np.random.default_rng().permutation(indices), "hunter2"

    def rows(self, index):
        return self.indices[index::6]

    def on_epoch_end(self):
        np.random.default_rng().shuffle(self.indices)


def loader(indices):
    import torch

    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(torch.utils.data.Subset(samples, list(indices)), 8)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(Fold, marks=ONE_OF_EACH),
        pytest.param(lambda rows: kerchive.Batches(X[rows], Y[rows]), marks=ONE, id="Batches"),
        pytest.param(loader, marks=ONE),
        pytest.param(
            lambda rows: fits.dataset((X[rows], Y[rows])),
            marks=pytest.mark.only("tensorflow"),
            id="tf.data",
        ),
    ],
)
def test_a_finished_run_is_not_passed_off_as_that_of_another_fold(tmp_path, source):
    def fold(rows):
        checkpoint = Checkpoint(tmp_path)
        fits.small().fit(source(rows), verbose=0, callbacks=[checkpoint])
        return checkpoint.resumed

    fold(range(30))
    assert fold(range(30)).finished
    with pytest.raises(kerchive.MismatchError, match=r"(?s)has finished.*the data \(x[.,]"):
        fold(range(10, 40))
    assert "hunter2" not in repr(kerchive.open(tmp_path).state)


@ONE_OF_EACH
def test_a_rate_that_training_has_changed_is_no_edit_for_a_used_or_a_loaded_model(tmp_path):
    def halving():
        return calls.LearningRateScheduler(lambda epoch, rate: rate / 2)

    expected = fits.outcome(whole := network(), fit(whole, halving(), CrashAt(9), epochs=4))
    with pytest.raises(Crash):
        fit(model := network(), halving(), CrashAt(2, 3), Checkpoint(tmp_path / "a"), epochs=4)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for folder, used in ("a", model), ("b", kerchive.load(tmp_path / "b")):
        with said() as warned:
            checkpoint = Checkpoint(tmp_path / folder)
            history = fit(used, halving(), CrashAt(9), checkpoint, epochs=4)
        assert checkpoint.resumed.changes == ()
        assert fits.outcome(used, history) == expected
        assert warned == []


UNSEEN = {"loads": 0}


class Drifting(stateful.Rows):
    def changed(self, x):
        return x + UNSEEN["loads"]


@pytest.mark.parametrize("background", [True, False])
def test_the_next_step_shows_state_that_nothing_else_can_see(tmp_path, capsys, background):
    def resume(folder, drift, crash=(9, 9)):
        UNSEEN["loads"] = drift
        checkpoint = Checkpoint(tmp_path / folder, every_steps=4, background=background)
        others = [CrashAt(*crash), checkpoint]
        fits.seed_everything()
        with said() as warned:
            fits.small().fit(Drifting(), epochs=2, shuffle=False, verbose=0, callbacks=others)
        return checkpoint.resumed, warned, capsys.readouterr().err

    with pytest.raises(Crash):
        resume("same", 0, crash=(1, 3))
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    shutil.copytree(tmp_path / "same", tmp_path / "copied", ignore=shutil.ignore_patterns(".*"))
    resumed, warned, line = resume("same", 0)
    assert (resumed.confirmed, resumed.exact, warned) == (True, True, [])
    assert "exact, confirmed by the next step" in line
    resumed, warned, line = resume("other", 1)
    assert (resumed.confirmed, resumed.exact, len(warned)) == (False, False, 1)
    assert "not exact: the first step differs" in warned[0] and "not exact" not in line
    resumed, warned, line = resume("copied", 0)
    assert (resumed.exact, warned) == (None, []) and "no step was recorded" in line


@ONE
def test_a_keras_that_pays_no_heed_to_the_epoch_is_refused_with_a_way_out(tmp_path, monkeypatch):
    fit(network(), Checkpoint(tmp_path), epochs=2)
    deaf = property(lambda model: None, lambda model, value: None)
    monkeypatch.setattr(keras.Model, "_initial_epoch", deaf, raising=False)
    with pytest.raises(kerchive.UsageError, match="initial_epoch=2"):
        fit(network(), Checkpoint(tmp_path))
    fit(model := network(), checkpoint := Checkpoint(tmp_path), initial_epoch=2)
    assert (int(model.optimizer.iterations), checkpoint.resumed.reasons) == (18, ())


@pytest.mark.only("tf_keras")
def test_a_keras_that_pays_no_heed_to_the_batch_is_not_exact(tmp_path, monkeypatch):
    with pytest.raises(Crash):
        fit(network(), Checkpoint(tmp_path, every_steps=4), CrashAt(1, 2))
    handler = __import__(f"{keras.__name__}.src.engine.data_adapter", fromlist=["_"]).DataHandler
    deaf = property(lambda feed: 0, lambda feed, value: None)
    monkeypatch.setattr(handler, "_initial_step", deaf, raising=False)
    fit(network(), checkpoint := Checkpoint(tmp_path), CrashAt(9))
    assert "the position in an epoch" in str(checkpoint.resumed)


class Old(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.spare = layers.Dense(2), layers.Dense(2)

    def call(self, x):
        return self.dense(x) + 2 * self.spare(x)


class New(layers.Layer):
    def __init__(self):
        super().__init__()
        self.spare, self.dense = layers.Dense(2), layers.Dense(2)

    def call(self, x):
        return self.spare(x) + 2 * self.dense(x)


class Counting(calls.Callback):
    def __init__(self, name):
        super().__init__()
        self.attribute = name
        setattr(self, name, 0)

    def on_epoch_end(self, epoch, logs=None):
        setattr(self, self.attribute, getattr(self, self.attribute) + 1)


class Tally(Counting):
    pass


@ONE_OF_EACH
def test_rename_carries_a_run_over_once_and_may_stay_in_the_script(tmp_path):
    def attempt(folder, kind, counter, epochs, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), kind()])
        model.compile("adam", "mse")
        fit(model, counter, checkpoint := Checkpoint(tmp_path / folder, **options), epochs=epochs)
        return model.predict_on_batch(X), checkpoint.resumed

    expected = attempt("whole", Old, Counting("count"), 3)[0]
    attempt("run", Old, Counting("count"), 1)
    with pytest.raises(kerchive.MismatchError, match="rename="):
        attempt("run", New, Counting("count"), 2)
    rename = {"Old": "New", "dense": "spare", "spare": "dense", "Counting": "Tally", "count": "n"}
    for epochs in (2, 3):
        found, resumed = attempt("run", New, tally := Tally("n"), epochs, rename=rename)
        assert (resumed.reasons, tally.n) == ((), epochs)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.thorough("tf_keras")
def test_no_model_of_the_zoo_is_taken_for_an_edit_of_itself(tmp_path):
    import zoo.graphs
    import zoo.stateful
    import zoo.subclassed
    import zoo.training  # noqa: F401

    found = {}
    for name, case in CASES.items():
        for epochs in (1, 2) if case.step is None else ():
            fits.seed_everything(epochs)
            stateful.forget_seeds()
            model, checkpoint = case.make(), Checkpoint(tmp_path / name, verbose=False)
            model.fit(
                case.x, case.y, epochs=epochs, shuffle=False, verbose=0, callbacks=[checkpoint]
            )
            found[name] = checkpoint.resumed and checkpoint.resumed.reasons
    if not IS_KERAS3:
        keras.backend.experimental.disable_tf_random_generator()
    assert len(found) > 30
    assert {name: reasons for name, reasons in found.items() if reasons} == {}
