"""The live metric says which way is better, and checkpoints tell their readers."""

import numpy as np
import pytest

import kerchive
from kerchive import Keep, Run
from training.kit import ONE, ONE_OF_EACH, calls
from zoo.base import keras

X = np.ones((4, 2), "float32")


class Spread(keras.metrics.Mean):
    """A user's metric, which says what its name does not."""

    _direction = "up"

    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(y_pred)


def terrain(y_true, y_pred):
    return y_pred


def two_heads():
    inputs = keras.Input((2,))
    heads = [keras.layers.Dense(1, "sigmoid", name=n)(inputs) for n in ("error", "accuracy")]
    model, metrics = keras.Model(inputs, heads), keras.metrics
    model.compile(
        "sgd",
        "mse",
        metrics={
            "error": [metrics.Precision(name="m"), Spread(name="loss_like"), terrain],
            "accuracy": [metrics.MeanAbsoluteError(name="m"), metrics.Hinge(name="score")],
        },
        weighted_metrics={"error": [metrics.Recall(name="m")], "accuracy": []},
    )
    return model


def fit(model, *callbacks, epochs=1):
    data = {"x": X, "y": [X[:, :1]] * 2, "validation_data": (X, [X[:, :1]] * 2)}
    return model.fit(**data, epochs=epochs, verbose=0, callbacks=list(callbacks)).history


@ONE_OF_EACH
def test_a_run_asks_the_metrics_before_and_after_keras_builds_them(tmp_path):
    model = two_heads()
    best = {"val_error_m": 2, "error_weighted_m": 2, "val_error_loss_like": 2}
    best |= {"val_accuracy_m": 1, "accuracy_score": 1, "val_accuracy_loss": 1}
    for folder in tmp_path / "unbuilt", tmp_path / "built":
        run = Run(folder, keep=Keep(best=1, monitor="val_error_m"))
        for step, value in (1, 0.1), (2, 0.9), (3, 0.5):
            run.save(step, model, metrics=dict.fromkeys(best, value), architecture=False)
        assert run.steps() == [2, 3]
        run = Run(folder / "all")
        for step, value in (1, 0.1), (2, 0.9), (3, 0.5):
            metrics = dict.fromkeys([*best, "error_terrain"], value)
            run.save(step, model, metrics=metrics, architecture=False)
        assert {name: Run(folder / "all").best(name).step for name in best} == best
        with pytest.raises(kerchive.UsageError, match="better when low"):
            run.best("error_terrain")
        assert {*best, "error_terrain"} <= fit(model).keys()


@ONE
def test_a_metric_in_state_is_asked_too(tmp_path):
    model, run = two_heads(), Run(tmp_path, keep=Keep(best=1, monitor="roc"))
    state = {"metric": keras.metrics.AUC(name="roc")}
    for step, value in (1, 0.1), (2, 0.9), (3, 0.5):
        run.save(step, model, metrics={"roc": value}, state=state, architecture=False)
    assert run.steps() == [2, 3]


@ONE
def test_the_callback_keeps_the_best_by_the_metrics_direction(tmp_path):
    name, values = "val_accuracy_score", [0.5, 0.1, 0.9, 0.6]
    model, kernels = two_heads(), []

    def rate(epoch, logs):
        logs[name] = values[epoch]
        kernels.append(model.get_weights()[0])

    checkpoint = kerchive.Checkpoint(
        tmp_path, keep=Keep(best=1, monitor=name), best=tmp_path / "best.h5", architecture=False
    )
    fit(model, calls.LambdaCallback(on_epoch_end=rate), checkpoint, epochs=4)
    assert checkpoint.run.steps() == [2, 4]
    kerchive.restore(model, tmp_path / "best.h5")
    np.testing.assert_array_equal(model.get_weights()[0], kernels[1])


@ONE
def test_doubt_ends_a_fit_before_it_trains(tmp_path):
    model = two_heads()
    checkpoint = kerchive.Checkpoint(tmp_path / "run", keep=Keep(best=1, monitor="error_terrain"))
    with pytest.raises(kerchive.UsageError, match="better when low"):
        fit(model, checkpoint)
    assert int(model.optimizer.iterations) == 0 and not (tmp_path / "run").exists()


def jaccard_distance(y_true, y_pred):
    return y_pred


@ONE_OF_EACH
def test_a_loss_or_a_distance_among_the_metrics_is_better_when_low(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[keras.losses.CosineSimilarity(), jaccard_distance])
    names = "cosine_similarity", "jaccard_distance"
    for folder in tmp_path / "unbuilt", tmp_path / "built":
        for step, value in (1, 0.5), (2, 0.1), (3, 0.9):
            Run(folder).save(step, model, metrics=dict.fromkeys(names, value), architecture=False)
        assert [Run(folder).best(name).step for name in names] == [2, 2]
        assert {*names} <= model.fit(X, X[:, :1], verbose=0).history.keys()
