"""Models from TensorFlow.js, YAML and pickles give the numbers of their weights."""

import functools
import http.server
import json
import pickle
import shutil
import struct
import threading

import joblib
import numpy as np
import pytest

import kerchive
from legacy import packed
from legacy.references import assert_close
from zoo.base import IS_KERAS3, X, Y, compiled, functional, layers

pytestmark = pytest.mark.thorough("tensorflow", "torch", "tf_keras")
INTO = "keras3" if IS_KERAS3 else "tf_keras"
WIDE = np.random.default_rng(0).normal(size=(2, 60)).astype("float32") / 8


@pytest.mark.parametrize(("keras", "dtype"), [("2.15.0", "uint8"), ("tfjs-layers 1.3.1", None)])
def test_a_tfjs_model_loads_and_fills_the_same_model_from_yaml(tmp_path, keras, dtype):
    expected = packed.predicted(WIDE, packed.write_tfjs(tmp_path, dtype, keras=keras))
    assert_close(kerchive.load(tmp_path / "model.json", into=INTO).predict_on_batch(WIDE), expected)
    (tmp_path / "model.yaml").write_text(packed.YAML)
    model = kerchive.load(tmp_path / "model.yaml", weights=tmp_path, into=INTO)
    assert_close(model.predict_on_batch(WIDE), expected)


def test_tfjs_weights_fill_a_model_with_other_names_in_the_configs_order(tmp_path):
    packed.write_tfjs(tmp_path)
    parts = layers.Dense(3, "tanh"), layers.LeakyReLU(0.25), layers.Dense(2)
    kerchive.restore(model := functional(*parts, shape=(60,)), tmp_path)
    assert_close(model.predict_on_batch(WIDE), packed.predicted(WIDE))


def test_the_statistics_of_a_tfjs_normalization_do_not_name_their_layer(tmp_path):
    own = {"name": "n", "batch_input_shape": [None, 1], "axis": [-1], "mean": None}
    layer = {"class_name": "Normalization", "config": own | {"variance": None, "invert": False}}
    config = {"class_name": "Sequential", "config": {"name": "net", "layers": [layer]}}
    entries = [{"name": name, "shape": [1], "dtype": "float32"} for name in ("mean", "variance")]
    entries.append({"name": "count", "shape": [], "dtype": "int32"})
    content = {
        "modelTopology": {"keras_version": "2.15.0", "model_config": config},
        "weightsManifest": [{"paths": ["weights.bin"], "weights": entries}],
    }
    (tmp_path / "model.json").write_text(json.dumps(content))
    (tmp_path / "weights.bin").write_bytes(struct.pack("<ffi", 1, 4, 9))
    model = kerchive.load(tmp_path / "model.json", into=INTO)
    assert_close(model.predict_on_batch(np.array([[7.0]])), np.array([[3.0]]))


@pytest.mark.parametrize("content", [packed.archive("variables.h5"), None], ids=["2.11", "2.2"])
def test_an_old_pickle_loads(path, content):
    model = packed.Reduced(content) if content else packed.Reduced(state=packed.state_of_2_2(2))
    path.write_bytes(packed.pickled(model, 2))
    assert_close(kerchive.load(path, into=INTO).predict_on_batch(WIDE), packed.predicted(WIDE))


@pytest.mark.parametrize("compress", [None, 0, 3, "xz"])
def test_a_model_that_was_pickled_beside_arrays_trains_on(path, compress):
    (model := compiled(functional(layers.Dense(2)))).train_on_batch(X, Y)
    arrays = np.ones((40, 9)), np.array(["a", None], object), np.array(["ab", "c"])
    bundle = {"before": arrays, "model": model, "after": np.zeros(3, "f4,i8")}
    if compress is None:
        path.write_bytes(pickle.dumps(bundle))
    else:
        joblib.dump(bundle, path, compress)
    copy = kerchive.load(path, into=INTO)
    for each in model, copy:
        each.train_on_batch(X, Y)
    assert_close(copy.predict_on_batch(X), model.predict_on_batch(X))


def test_a_pickle_from_the_patch_loads(path):
    model = functional(layers.Dense(2))
    with kerchive.patch_keras():
        path.write_bytes(pickle.dumps([model]))
    assert_close(kerchive.load(path).predict_on_batch(X), model.predict_on_batch(X))


def test_a_web_server_serves_the_models_of_several_files(tmp_path):
    packed.write_tfjs(tmp_path)
    shutil.copytree(packed.SAVED_MODEL, tmp_path / "saved model")
    shutil.copytree(packed.CHECKPOINT, tmp_path / "weights")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            saved = "saved%20model", "saved%20model/", "saved%20model/saved_model.pb"
            for name in "model.json", *saved, "weights/ckpt":
                assert not kerchive.diff(f"{url}/{name}", tmp_path / name.replace("%20", " "))
        finally:
            server.shutdown()
