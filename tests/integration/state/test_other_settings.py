"""`restore` and `diff` report the settings in which a model differs, and nothing else."""

import warnings

import numpy as np
import pytest

import crafting
import kerchive
from zoo.base import X, Y, compiled, functional, keras, layers

each_way = pytest.mark.parametrize("architecture", [True, False])


class Block(layers.Layer):
    """Its config does not show its inner layer's rate."""

    rate = 0.1

    def __init__(self, squash=None, **options):
        super().__init__(**options)
        self.squash = keras.activations.get(squash)
        self.drop = layers.Dropout(self.rate)
        self.seed = int(np.random.default_rng().integers(1 << 30))

    def call(self, x):
        return self.squash(self.drop(x))

    def get_config(self):
        return super().get_config() | {"squash": self.squash.__name__}


class Bare(layers.Layer):
    def __init__(self, function):
        super().__init__(name="bare")
        self.function = function

    def call(self, x):
        return self.function(x)


def network(activation="relu", l2=0.01, squash="tanh", function="elu", inner="relu", **options):
    gain, mean = options.get("gain", 2.0), np.full(3, options.get("mean", 0.0), "float32")
    stack = [
        layers.Dense(3, activation, kernel_regularizer=keras.regularizers.L2(l2), name="body"),
        Block(squash, name="block"),
        Bare(keras.activations.get(function)),
        layers.Rescaling(1.0, mean, name="shift"),
        layers.Lambda(lambda x: x * gain, name="gain"),
        layers.RepeatVector(2),
        layers.TimeDistributed(layers.Dense(2, inner), name="each"),
        options.get("pool", layers.GlobalMaxPooling1D)(name="pool"),
        layers.Dropout(0.2, seed=options.get("seed")),
    ]
    return compiled(functional(*stack), keras.optimizers.Adam(beta_1=options.get("beta", 0.9)))


EDITS = {
    "body/activation": {"activation": "tanh"},
    "body/kernel_regularizer/l2": {"l2": 0.02},
    "block/squash": {"squash": "relu"},
    "bare/function": {"function": "selu"},
    "shift/offset": {"mean": 1.0},
    "gain/function/gain": {"gain": 3.0},
    "each/layer/activation": {"inner": "tanh"},
    "pool/class": {"pool": layers.GlobalAveragePooling1D},
}


@each_way
def test_each_edit_is_reported_under_its_path(path, architecture):
    kerchive.save(network(), path, architecture=architecture)
    for setting, edit in EDITS.items():
        with pytest.warns(UserWarning, match=f"other settings.*{setting}"):
            assert kerchive.restore(network(**edit), path).other_settings == (setting,)
    assert not kerchive.restore(network("tanh"), path, only="each").other_settings


@each_way
def test_other_names_seeds_and_a_trained_rate_are_no_edit(path, architecture):
    (model := network(seed=1)).train_on_batch(X, Y)
    model.optimizer.learning_rate = 0.5
    kerchive.save(model, path, architecture=architecture)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert not kerchive.restore(network(seed=2), path).other_settings
        assert kerchive.restore(network(beta=0.5), path).other_settings == ("optimizer/beta_1",)


@each_way
def test_a_layer_that_a_users_constructor_makes_is_compared(tmp_path, monkeypatch, architecture):
    kerchive.save(network(), tmp_path / "a.h5", architecture=architecture)
    monkeypatch.setattr(Block, "rate", 0.3)
    kerchive.save(edited := network(), tmp_path / "b.h5", architecture=architecture)
    with pytest.warns(UserWarning, match="other settings"):
        assert kerchive.restore(edited, tmp_path / "a.h5").other_settings == ("block/drop/rate",)
    changes = kerchive.diff(tmp_path / "a.h5", tmp_path / "b.h5").architecture
    assert changes == ("block/drop: rate was 0.1, is 0.3",)


def test_a_released_file_has_its_table_in_its_records(path):
    kerchive.save(network(), path)
    with crafting.editing(path) as manifest:
        assert not any(setting.startswith("body") for setting in manifest.pop("settings"))
        manifest["format_version"] = 2
    assert not kerchive.restore(network(), path).other_settings
    for setting in "body/activation", "block/squash", "bare/function", "gain/function/gain":
        with pytest.warns(UserWarning, match="other settings"):
            assert kerchive.restore(network(**EDITS[setting]), path).other_settings == (setting,)


def unnamed(activation="relu"):
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.BatchNormalization()])
    inputs = keras.Input((4,))
    x = layers.Dense(3, activation)(inputs) + np.ones(3, "float32")
    return compiled(keras.Model(inputs, layers.Dense(2)(layers.Concatenate()([x, inner(x), x]))))


@pytest.mark.parametrize("suffix", [".h5", ".safetensors", ".keras"])
def test_diff_pairs_generated_names_by_class_and_position(tmp_path, suffix):
    a, b = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    first, second = unnamed(), unnamed()
    first.train_on_batch(X, Y)
    second.train_on_batch(X, Y)
    kerchive.save(first, tmp_path / "state.h5")
    kerchive.restore(second, tmp_path / "state.h5")
    kerchive.save(first, a)
    kerchive.save(second, b)
    assert not kerchive.diff(a, b), str(kerchive.diff(a, b))

    second.train_on_batch(X, Y)
    kerchive.save(second, b)
    report = kerchive.diff(a, b)
    assert not (report.added or report.removed or report.renamed or report.architecture)
    if suffix == ".h5":
        kernel = f"{second.layers[-1].name}/kernel"
        assert kernel in report.changed
        assert sum(p.startswith("optimizer/") and p.endswith(kernel) for p in report.changed) == 2
        kerchive.save(edited := unnamed("tanh"), b, architecture=False)
        change = f"{edited.layers[1].name}: activation was relu, is tanh"
        assert change in kerchive.diff(a, b).architecture


def stack(*middle):
    return functional(layers.Dense(3, name="body"), *(make() for make in middle))


@each_way
def test_other_layers_without_weights_are_reported_unless_the_restore_is_partial(
    path, architecture
):
    kerchive.save(stack(layers.ReLU, layers.Softmax), path, architecture=architecture)
    assert not kerchive.restore(stack(layers.ReLU, layers.Softmax), path).other_settings
    for middle in (layers.ELU, layers.Softmax), (layers.Softmax, layers.ReLU), (layers.ReLU,):
        with pytest.warns(UserWarning, match="other settings"):
            assert kerchive.restore(stack(*middle), path).other_settings == ("@layers",)
    for options in {"only": "body"}, {"strict": False}:
        assert not kerchive.restore(stack(layers.ELU), path, **options).other_settings


def capturing(mean=0.0, spread=1.0, default=1.0, squash="relu", gain=1.0, listed="relu", shift=0):
    means, std, function = [mean] * 4, np.float64(spread), keras.activations.get(squash)
    calls = 0

    def scale(x):
        nonlocal calls
        calls += 1
        return x * gain

    class Shifted(Bare):
        offset = shift

        def call(self, x):
            return self.function[0](x) + self.offset

    return functional(
        layers.Lambda(lambda x, k=default: function(x * k - sum(means)) / float(std), name="f"),
        layers.Activation(scale, name="g"),
        Shifted([keras.activations.get(listed)]),
    )


@each_way
def test_what_functions_capture_and_classes_hold_is_compared(path, architecture):
    (model := capturing()).predict_on_batch(X)
    kerchive.save(model, path, architecture=architecture)
    assert not kerchive.restore(capturing(), path).other_settings
    for setting, edit in {
        "f/function/means[:]": {"mean": 1.0},
        "f/function/std": {"spread": 2.0},
        "f/function/k": {"default": 2.0},
        "f/function/function": {"squash": "tanh"},
        "g/activation/gain": {"gain": 2.0},
        "bare/function/0": {"listed": "tanh"},
        "bare/offset": {"shift": 1},
    }.items():
        with pytest.warns(UserWarning, match="other settings"):
            assert kerchive.restore(capturing(**edit), path).other_settings == (setting,)


def test_diff_pairs_the_metrics_that_are_named_after_outputs(tmp_path):
    for name in "ab":
        inputs = keras.Input((4,))
        outputs = [layers.Dense(2, kernel_initializer="ones")(inputs) for _ in range(2)]
        (model := keras.Model(inputs, outputs)).compile("sgd", ["mse", "mae"])
        model.train_on_batch(X, [Y, Y])
        kerchive.save(model, tmp_path / f"{name}.h5")
    assert not (report := kerchive.diff(tmp_path / "a.h5", tmp_path / "b.h5")), str(report)
