"""State is saved wherever the model's code keeps it: in globals, and in installed packages."""

import importlib
import json
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import flavours
import forks
import kerchive
from zoo import trips
from zoo.base import CASES, X, assert_same

pytestmark = pytest.mark.only("torch", "tf_keras")

GLOBALS = """
    from zoo.base import FLAVOUR, X, Y, keras, layers, variable

    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    encoder = layers.Dense(3, name="encoder")
    factor = variable(1.0)

    def encode(x):
        return encoder(x) * factor

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(2)

        def call(self, x):
            return self.head(encode(x))

        def train_step(self, batch):
            weights = self.trainable_weights + encoder.trainable_weights
            if FLAVOUR == "torch":
                import torch

                error = ((self(batch[0]) - batch[1]) ** 2).mean()
                gradients = torch.autograd.grad(error, [weight.value for weight in weights])
                with torch.no_grad():
                    optimizer.apply(gradients, weights)
            else:
                import tensorflow as tf

                with tf.GradientTape() as tape:
                    error = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
                optimizer.apply_gradients(zip(tape.gradient(error, weights), weights))
            return {"loss": error}

    def make():
        (model := Net())(X)
        optimizer.build(model.trainable_weights + encoder.trainable_weights)
        model.compile(optimizer)
        return model

    def step(model):
        model.train_on_batch(X, Y)
        return model.predict_on_batch(X)
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    flavours.script(tmp_path / "net.py", GLOBALS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("net")
    del sys.modules["net"]


@pytest.mark.parametrize(
    "way",
    [
        "model = kerchive.load(path, trusted='net')",
        "model = kerchive.load(path, run_code=True)",
        "kerchive.restore(model := net.make(), path)",
    ],
)
def test_a_copy_takes_the_same_steps_with_a_global_optimizer_layer_and_variable(net, path, way):
    net.step(model := net.make())
    net.factor.assign(0.5)
    net.step(model)
    assert kerchive.save(model, path, code="run_code" in way).exact
    program = f"""
        import sys, numpy, kerchive
        sys.path.insert(0, {str(Path(net.__file__).parent)!r})
        import net
        path = {str(path)!r}
        {way}
        numpy.save(path + ".npy", [net.step(model), net.step(model)])
    """
    forks.run("-c", textwrap.dedent(program))
    np.testing.assert_array_equal(np.load(f"{path}.npy"), [net.step(model), net.step(model)])


def test_a_load_leaves_alone_the_globals_that_another_model_uses(net, path, recwarn):
    net.step(model := net.make())
    kerchive.save(model, path)
    kerchive.load(path, trusted="net")
    assert not [w for w in recwarn if w.category is kerchive.FormatWarning]
    saved = model.predict_on_batch(X)
    later = net.step(model)
    with pytest.warns(kerchive.FormatWarning, match="encoder from the script.*restore"):
        kerchive.load(path, trusted="net")
    assert_same([model.predict_on_batch(X)], [later])
    kerchive.restore(model, path)
    assert_same([model.predict_on_batch(X)], [saved])


def test_a_file_for_serving_has_only_the_globals_that_predict(net, path):
    net.step(model := net.make())
    kerchive.save(model, path, include_optimizer=False)
    with kerchive.open(path) as archive:
        shared = {name.split("/")[1] for name in archive.tensors if name.startswith("@script")}
    assert shared == {"encoder", "factor"}


HIDING_PLACES = {
    "a counter in a closure": """
        def make_loss(n=0):
            def loss(y, p):
                nonlocal n
                n += 1
                return (y - p) ** 2 * n

            return loss

        loss = make_loss()
    """,
    "a counter in a global": """
        n = 0

        def loss(y, p):
            global n
            n += 1
            return (y - p) ** 2 * n
    """,
    "an unseeded array": """
        target = numpy.random.default_rng().random(2).astype("float32")

        def loss(y, p):
            return (y - p) ** 2 * keras.ops.convert_to_tensor(target)
    """,
    "a variable behind a partial": """
        factor = variable(numpy.random.default_rng().random())

        def scaled(y, p, power):
            return (y - p) ** power * factor

        loss = functools.partial(scaled, power=2)
    """,
}


@pytest.mark.only("torch")
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_restore_sets_what_a_loss_takes_from_the_script(path, place):
    program = "import functools, numpy, kerchive\n"
    program += "from zoo.base import X, Y, keras, layers, variable\n"
    program += textwrap.dedent(HIDING_PLACES[place])
    program += "model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])\n"
    program += f"model.compile('sgd', loss); path = {str(path)!r}\n"
    starts = {
        "original": "model.train_on_batch(X, Y); kerchive.save(model, path)",
        "copy": "kerchive.restore(model, path)",
    }
    for name, start in starts.items():
        end = f"model.train_on_batch(X, Y); numpy.save(path + '.{name}', model.get_weights()[0])"
        forks.run("-c", f"{program}{start}; {end}")
    np.testing.assert_array_equal(*(np.load(f"{path}.{name}.npy") for name in starts))


def install(site, package, *, from_index):
    """Give a package in `site` the metadata that pip would."""
    (info := site / f"{package}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    if not from_index:
        (info / "direct_url.json").write_text('{"url": "file:///project", "dir_info": {}}')


HELPERS = """
    from zoo.base import keras, layers, variable

    class Average:
        __slots__ = ("parts",)

        def __init__(self):
            self.parts = {"mean": [variable(0.0)]}

    class Block(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.average = Average()

        def call(self, x):
            return x + self.average.parts["mean"][0]

        def get_config(self):
            return super().get_config()

    def make():
        return keras.Sequential([keras.Input((4,)), Block()])
"""


@pytest.mark.parametrize("how", ["copied", "from_folder", "from_index"])
def test_a_variable_in_a_helper_is_saved_however_its_class_was_installed(tmp_path, path, how):
    (site := tmp_path / "site-packages").mkdir()
    flavours.script(site / "blocks.py", HELPERS)
    if how != "copied":
        install(site, "blocks", from_index=how == "from_index")
    start = f"import sys, kerchive; sys.path.insert(0, {str(site)!r}); import blocks\n"
    save = "(model := blocks.make()).layers[0].average.parts['mean'][0].assign(5.0)\n"
    save += f"kerchive.save(model, {str(path)!r})"
    load = f"model = kerchive.load({str(path)!r}, trusted='blocks')\n"
    load += "import numpy; assert (model.predict_on_batch(numpy.ones((1, 4))) == 6).all()"
    for half in save, load:
        forks.run("-c", start + half)


@pytest.mark.only("torch")
@pytest.mark.parametrize("from_index", [False, True])
def test_the_zoo_comes_back_as_well_when_it_is_installed(tmp_path, from_index):
    shutil.copytree(Path(trips.__file__).parent, (site := tmp_path / "site-packages") / "zoo")
    install(site, "zoo", from_index=from_index)
    names = list(CASES)[from_index :: 1 if flavours.IS_THOROUGH else 6]
    start = f"import pathlib, sys; sys.path.insert(0, {str(site)!r}); from zoo import trips\n"
    start += f"assert 'site-packages' in trips.__file__; folder = pathlib.Path({str(tmp_path)!r})\n"
    forks.run("-c", f"{start}for name in {names}: trips.save(name, folder)")
    wanted = [f"{way}:{name}" for way in ("load", "restore") for name in names]
    forks.run("-c", f"{start}trips.main(folder, *{wanted})")
    assert json.loads((tmp_path / "errors.torch.json").read_text()) == {}
    differing = []
    for way, name in (trip.split(":") for trip in wanted):
        original, copy = (
            np.load(tmp_path / f"{name}.{n}.npz") for n in ("original", f"{way}.torch")
        )
        if any(original[key].tobytes() != copy[key].tobytes() for key in original):
            differing.append(f"{way}:{name}")
    assert differing == []
