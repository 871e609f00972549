"""inspect, diff and ls on models and runs that are too large to list."""

import base64
import re

import numpy as np
import pytest

import kerchive
from cli.terminal import kerchive_
from zoo.base import X, Y, compiled, functional, keras, layers

on_torch = pytest.mark.only("torch")


def rows(*arguments, **options):
    lines = kerchive_(*arguments, **options).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    return [" ".join(line.split()) for line in lines]


def residual(odd=""):
    """Twelve blocks, of which the sixth may be `odd` in one way."""
    x = first = keras.Input((4,), name="x")
    for n in range(12):
        way = odd if n == 5 else ""
        y = layers.Dense(
            4,
            "tanh" if way == "activation" else "relu",
            trainable=way != "frozen",
            dtype="mixed_float16" if way == "policy" else None,
            name=f"block{n}_dense",
        )(x)
        y = layers.BatchNormalization(name=f"block{n}_norm")(y)
        x = layers.Add(name=f"block{n}_add")([y if way == "wiring" else x, y])
    return keras.Model(first, {"scores": layers.Dense(2, name="head")(x)})


@on_torch
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
@pytest.mark.parametrize("odd", ["", "activation", "frozen", "policy", "wiring"])
def test_a_block_that_differs_is_not_folded(tmp_path, name, odd):
    model = residual(odd)
    kerchive.save(model, tmp_path / name)
    shown = rows("inspect", tmp_path / name)
    blocks = [row.split()[0] for row in shown if re.match(r"block\S+\* ", row)]
    assert blocks == (["block0..4_*", "block5_*", "block6..11_*"] if odd else ["block0..11_*"])
    trainable = sum(int(np.prod(w.shape)) for w in model.trainable_weights)
    total = model.count_params()
    assert f"Parameters {total}: {trainable} trainable, {total - trainable} frozen" in shown
    assert "Inputs x: float32 (None, 4)" in shown
    assert any(re.fullmatch(r"Outputs scores:( float32)? \(None, 2\)", row) for row in shown)


@on_torch
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_diff_sees_another_dtype_policy(tmp_path, name):
    first, second = residual(), residual("policy")
    second.set_weights(first.get_weights())
    kerchive.save(first, tmp_path / f"a{name}")
    kerchive.save(second, tmp_path / f"b{name}")
    changes = kerchive.diff(tmp_path / f"a{name}", tmp_path / f"b{name}").architecture
    assert any(re.match("block5_dense: dtype.*mixed_float16", change) for change in changes)


def subtracting(*, swapped_inputs=False, swapped_calls=False):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    twice = layers.Rescaling(2.0, name="twice")
    calls = [once := twice(a), twice(once)]
    difference = layers.Subtract(name="minus")(calls[::-1] if swapped_calls else calls)
    return keras.Model([b, a] if swapped_inputs else [a, b], difference + b, name="m")


def chain(*stack, is_frozen=False, **compiling):
    dense = layers.Dense(4, kernel_initializer="ones", name="dense")
    model = keras.Sequential([keras.Input((4,), name="x"), dense, *stack], name="m")
    dense.kernel.trainable = not is_frozen
    model.compile(**{"optimizer": "sgd", "loss": "mse", **compiling})
    return model


def two_layers():
    return [layers.ReLU(name="relu"), layers.Rescaling(-2.0, name="scale")]


# Each makes a model in two ways, which have the same tensors.
TWINS = {
    "inputs": lambda n: subtracting(swapped_inputs=bool(n)),
    "calls": lambda n: subtracting(swapped_calls=bool(n)),
    "order": lambda n: chain(*two_layers()[:: 1 - 2 * n]),
    "loss": lambda n: chain(loss=["mse", "mae"][n]),
    "loss_weights": lambda n: chain(loss_weights=[1.0 + n]),
    "metrics": lambda n: chain(metrics=[["mse"], ["mae"]][n]),
    "closure": lambda n: chain(layers.Lambda(lambda x: x * n, output_shape=(4,), name="times")),
    "default": lambda n: chain(layers.Lambda(lambda x, k=n: x * k, output_shape=(4,), name="f")),
    "frozen": lambda n: chain(is_frozen=bool(n)),
}


@on_torch
@pytest.mark.parametrize(
    ("name", "suffix"), [(name, "h5") for name in TWINS] + [(n, "keras") for n in [*TWINS][:6]]
)
def test_diff_sees_all_that_the_files_say_and_no_more(tmp_path, name, suffix):
    first, again, other = (tmp_path / f"{stem}.{suffix}" for stem in "abc")
    for file, way in (first, 0), (again, 0), (other, 1):
        keras.backend.clear_session()
        kerchive.save(TWINS[name](way), file)
    assert not kerchive.diff(first, again).architecture
    assert kerchive.diff(first, other).architecture


@on_torch
def test_equal_biases_are_not_paired_across_layers(tmp_path):
    model = functional(layers.Dense(4, name="one"), layers.Dense(4, name="two"))
    kerchive.save(model, tmp_path / "a.h5")
    model.get_layer("one").bias.assign(np.ones(4))
    kerchive.save(model, tmp_path / "b.keras")
    assert list(kerchive.diff(tmp_path / "a.h5", tmp_path / "b.keras").removed) == ["one/bias"]
    assert "not compared" in rows("diff", tmp_path / "a.h5", tmp_path / "b.keras", code=1)[-1]


class Backbone(keras.Model):
    """Made from its config alone, as KerasHub's models are."""

    def __init__(self, **options):
        tokens = keras.Input((None,), dtype="int32", name="tokens")
        super().__init__(tokens, layers.Embedding(5, 3, name="embed")(tokens), **options)

    def get_config(self):
        return {"name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.parametrize("has_graph", [True, False])
def test_inputs_and_outputs_have_their_shapes_with_or_without_a_stored_graph(path, has_graph):
    model = Backbone()
    kerchive.save(keras.Model(model.input, model.output) if has_graph else model, path)
    expected = {"Inputs tokens: int32 (None, None)", "Outputs embed: float32 (None, None, 3)"}
    assert expected <= set(rows("inspect", path))


@on_torch
def test_diff_puts_weights_first_under_the_names_of_inspect(tmp_path):
    inner = keras.Sequential([layers.Dense(3), layers.Dropout(0.5)], name="body")
    model = compiled(functional(inner, layers.Dense(2, name="head")))
    kerchive.save(model, tmp_path / "a.h5")
    model.train_on_batch(X, Y)
    inner.layers[1].seed_generator.state.assign(np.array([10**6, 1], "int32"))
    kerchive.save(model, tmp_path / "b.h5")
    files, dense = (tmp_path / "a.h5", tmp_path / "b.h5"), inner.layers[0].name
    shown = "\n".join(rows("diff", *files, code=1))
    assert shown.index(f"body/{dense} ") < shown.index("Training state") < shown.index("seed_gen")
    assert shown.index(f"body/{dense} ") < shown.index("head ")
    assert "#" not in shown.partition("Training state")[0]
    assert "seed" not in kerchive.diff(*files).summary()
    assert "head" not in "".join(rows("diff", *files, "--only", dense, code=1))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "$a_$"
    model = functional(layers.Dense(2))
    model.compile("sgd", "mse", metrics=[keras.metrics.MeanAbsoluteError(name="_$\\x$")])
    keep = kerchive.Keep(last=2, best=1)
    model.fit(
        X,
        Y,
        epochs=14,
        validation_data=(X, Y),
        validation_freq=3,
        verbose=0,
        callbacks=[kerchive.Checkpoint(folder, keep=keep)],
    )
    return folder


@on_torch
def test_ls_plots_every_epoch_and_each_validation_where_it_was(run):
    assert "".join(rows("ls", run, "--monitor", "loss")).count("*") == 14
    shown = rows("ls", run)
    assert "val_loss" in shown and "".join(shown).count("*") == 4 and "epoch 3 14" in shown


@on_torch
def test_a_plot_has_names_as_text_and_marks_the_checkpoints(run, tmp_path):
    pytest.importorskip("matplotlib")
    kerchive_("ls", run, "--plot", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    for text in ">val__$\\x$<", ">_$\\x$<", "kept checkpoint", "best of them by val_loss":
        assert text in drawn
    page = kerchive.Run(run)._repr_html_()
    png = base64.b64decode(re.search(r'base64,(.*?)"', page)[1])
    assert "<table>" in page and png.startswith(b"\x89PNG")


class Scoring(keras.callbacks.Callback):
    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def on_epoch_end(self, epoch, logs=None):
        if "val_loss" in logs:
            logs["val_score"] = self.scores[epoch]


def train(folder, scores, on_change=None, **options):
    keras.utils.set_random_seed(0)
    calls = keras.callbacks
    watching = calls.ReduceLROnPlateau("loss"), calls.EarlyStopping("val_score", 0, 9, mode="min")
    callbacks = [Scoring(*scores), *watching, kerchive.Checkpoint(folder, on_change=on_change)]
    model = compiled(functional(layers.Dense(2)))
    model.fit(X, Y, validation_data=(X, Y), verbose=0, callbacks=callbacks, **options)


@pytest.mark.only("torch", "tf_keras")
def test_runs_are_ranked_as_their_callback_ranks_epochs(tmp_path):
    train(tmp_path / "bad", (9, 7, 8), epochs=3)
    train(tmp_path / "good", (3, 1, 2), epochs=3)
    header, first, second = rows("ls", tmp_path)[:3]
    assert "val_score" in header
    assert re.fullmatch("a good .* 2 1 2", first) and re.fullmatch("b bad .* 8 7 2", second)


@on_torch
def test_the_best_of_a_run_goes_by_the_mode_that_its_callback_was_given(tmp_path):
    train(tmp_path, (3, 1, 2), epochs=3)
    assert kerchive.Run(tmp_path).best("val_score").epoch == 2


@on_torch
def test_a_validation_stays_at_its_epoch_when_the_frequency_changes(tmp_path):
    scores = (9, 1, 9, 9, 9, 5)
    train(tmp_path / "run", scores, epochs=3, validation_freq=2)
    with pytest.warns(kerchive.CheckpointWarning, match="validation_freq"):
        train(tmp_path / "run", scores, "warn", epochs=6, validation_freq=3)
    assert re.fullmatch("a run .* 5 1 2 not kept", rows("ls", tmp_path)[1])
