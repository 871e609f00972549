"""Files of every released format version go on opening whole.

Never rewrite these. For a new version, run this file as a program under each flavour's
environment, with tests/support on PYTHONPATH.
"""

import datetime

import numpy as np
import pytest

import flavours
import kerchive
from kerchive.snapshot.manifest import FORMAT_VERSION
from places import GOLDEN_MODELS
from zoo.base import FLAVOUR, X, Y, compiled, keras, layers

SAME_KERAS = flavours.KERAS3 if FLAVOUR in flavours.KERAS3 else ("tf_keras",)
VERSIONS = sorted({int(path.name[1]) for path in GOLDEN_MODELS.glob("v?-*.h5")} | {1, 2})


def build():
    class Scaled(keras.Model):
        def __init__(self, inner, gain):
            super().__init__()
            self.inner, self.gain = inner, gain
            self.offset = self.add_weight(name="offset", shape=(3,), initializer="ones")

        def call(self, x):
            return self.inner(x) * self.gain + self.offset

    normalization, shared, shift = layers.Normalization(), layers.Dense(4, "tanh"), 0.5
    normalization.adapt(3 * X)
    inner = keras.Sequential(
        [keras.Input((4,)), shared, layers.BatchNormalization(), layers.Dense(3)]
    )
    inputs = keras.Input((4,))
    x = shared(normalization(inputs))[..., :4]
    x = layers.Lambda(lambda x: x * x + shift)(Scaled(inner, 2.0)(x * 2))
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    return compiled(
        keras.Model(inputs, layers.Dense(2, name="head")(x)), keras.optimizers.Adam(schedule)
    )


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("writer", SAME_KERAS)
def test_a_golden_file_predicts_and_trains_on(version, writer):
    path = GOLDEN_MODELS / f"v{version}-{writer}.h5"
    expected = np.load(path.with_suffix(".npz"))
    kerchive.verify(path)
    model = kerchive.load(path, run_code=True)
    state = {"epoch": 0, "rng": np.random.default_rng()}
    report = kerchive.restore(model, path, state=state)

    assert report.metadata == {"note": "golden"}
    assert (state["epoch"], state["rng"].random()) == (3, np.random.default_rng(7).random())
    np.testing.assert_allclose(model.predict_on_batch(X), expected["now"], atol=1e-4)
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(model.predict_on_batch(X), expected["next"], atol=1e-3)


if __name__ == "__main__":
    target, golden = GOLDEN_MODELS / f"v{FORMAT_VERSION}-{FLAVOUR}.h5", build()
    for _ in range(3):
        golden.train_on_batch(X, Y)
    extras = {
        "state": {"epoch": 3, "rng": np.random.default_rng(7), "zone": datetime.UTC},
        "metadata": {"note": "golden"},
    }
    kerchive.save(golden, target, code=True, overwrite=False, **extras)
    now = golden.predict_on_batch(X)
    golden.train_on_batch(X, Y)
    np.savez(target.with_suffix(".npz"), now=now, next=golden.predict_on_batch(X))
