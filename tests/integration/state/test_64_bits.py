"""Variables and arrays of 64 bits keep them all, or the restore is refused."""

import numpy as np
import pytest

import flavours
import kerchive
from zoo.base import RELEASE, assert_same, mlp, values

pytestmark = pytest.mark.only("jax")

EXPLICIT = """
    import os, sys
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.environ["KERAS_X64_MODE"] = "explicit_x64"
    os.chdir(sys.argv[1])
    import contextlib, jax.numpy as jnp, keras, numpy as np, kerchive

    BIG, x = 5_000_000_001, np.linspace(0, 1, 24).reshape(8, 3)

    class Counter(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight((2,), "zeros", "int64", trainable=False)

        def call(self, x):
            return x

    def build():
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(2, dtype="float64", name="wide")
        model = keras.Sequential([keras.Input((3,), dtype="float64"), Counter(), dense])
        model.compile("adam", "mse")
        return model

    def held(model):
        arrays = [np.asarray(v.value) for v in (*model.weights, *model.optimizer.variables)]
        return [(array.dtype.name, array.tolist()) for array in arrays]

    def train(epochs):
        model, checkpoint = build(), kerchive.Checkpoint("run")
        model.layers[0].seen.assign(np.full(2, BIG))
        model.fit(x, x[:, :2], epochs=epochs, shuffle=False, verbose=0, callbacks=[checkpoint])
        return model, checkpoint

    whole, checkpoint = train(2)
    assert held(whole)[0] == ("int64", [BIG, BIG]) and held(whole)[-1][0] == "float64"
    checkpoint.run.delete(2)
    resumed, checkpoint = train(2)
    assert checkpoint.resumed.step == 1 and held(resumed) == held(whole)

    third, big = np.full(2, 1 / 3), np.array([BIG])
    state = {"third": jnp.asarray(third, "float64"), "big": jnp.asarray(big, "int64")}
    kerchive.save(whole, "m.h5", state=state)
    spread = keras.distribution
    layouts = spread.LayoutMap(spread.DeviceMesh((1, 2), ["batch", "model"], spread.list_devices()))
    layouts[".*wide/kernel"] = (None, "model")
    for scope in contextlib.nullcontext, spread.ModelParallel(layout_map=layouts).scope:
        with scope():
            given = {"third": jnp.zeros(2, "float64"), "big": jnp.zeros(1, "int64")}
            kerchive.restore(restored := build(), "m.h5", state=given)
            loaded = kerchive.load("m.h5", custom_objects=[Counter])
        assert held(restored) == held(loaded) == held(whole)
        assert given["third"].tolist() == [1 / 3] * 2 and given["big"].tolist() == [BIG]
"""


@pytest.mark.skipif(RELEASE < (3, 16), reason="Keras 3.16 brought x64_mode")
def test_explicit_x64_keeps_every_bit(tmp_path):
    flavours.run(flavours.script(tmp_path / "script.py", EXPLICIT), tmp_path)


def test_a_type_that_the_back_end_would_cut_changes_nothing(path, monkeypatch):
    import jax

    kerchive.save(mlp(), path)
    before, put = values((model := mlp()).weights), jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x: put(jax.tree.map(np.float16, x)))
    with pytest.raises(kerchive.MismatchError, match=r"float32.*float16. Nothing was changed"):
        kerchive.restore(model, path)
    assert_same(values(model.weights), before)


def test_a_large_integer_is_not_cut_without_x64(path):
    import jax

    with jax.enable_x64(True):
        count = jax.numpy.asarray([5_000_000_001])
    kerchive.save(model := mlp(), path, state={"count": count})
    with pytest.raises(kerchive.MismatchError, match="KERAS_X64_MODE"):
        kerchive.restore(model, path, state={"count": None})
