"""What depends on the release of Python, or on what an install has brought. Each is a script."""

import importlib.util
import os
import subprocess
import sys

import pytest

import flavours
import kerchive
from manual import BLOCK
from places import ROOT

pytestmark = pytest.mark.only("jax")

GENERIC = """
import keras, numpy as np, kerchive
from keras.layers import Layer

def doubled[V](x: V) -> V:
    return x + x

class G[T: float, *Ts](Layer):
    def __init__(self, factor: T, **options):
        super().__init__(**options)
        self.factor = factor

    def call[V](self, x: V) -> V:
        return doubled(x) * self.factor

class H(G[float]):
    pass

model = keras.Sequential([keras.Input((2,)), G(3.0), H(5.0), keras.layers.Lambda(doubled)])
kerchive.save(model, "model.h5", code=True)
"""
LOAD_GENERIC = """
import numpy as np, kerchive
print(float(kerchive.load("model.h5", run_code=True)(np.ones((1, 2)))[0, 0]))
"""
PENDING_AT_EXIT = """
import sys, time
import keras, kerchive
from kerchive.stores import progress_bar

bar = progress_bar.bar
progress_bar.bar = lambda *arguments, **options: time.sleep(1) or bar(*arguments, **options)
model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024)])
kerchive.save_async(model, sys.argv[1])
"""
TRAIN = """
import keras, numpy as np, kerchive
L = keras.layers
model = keras.Sequential(
    [keras.Input((6, 3)), L.Conv1D(4, 2), L.BatchNormalization(), L.Flatten(), L.Dense(2)]
)
model.compile("adam", "mse", metrics=["mae"])
model.fit(x := np.random.rand(8, 6, 3).astype("float32"), np.ones((8, 2)), verbose=0)
kerchive.save(model, "model.h5")
model.save("model.keras")
np.savez("expected.npz", x=x, y=model.predict(x, verbose=0))
"""
SERVE = """
import numpy as np, kerchive
expected = np.load("expected.npz")
for name in ("model.h5", "model.keras"):
    found = kerchive.load(name).predict(expected["x"], verbose=0)
    np.testing.assert_allclose(found, expected["y"], atol=TOLERANCE)
print("same")
"""


@pytest.fixture
def run(tmp_path):
    def run(text, *arguments, **variables):
        command = [sys.executable, flavours.script(tmp_path / "script.py", text), *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


def test_the_readmes_example_runs(run, tmp_path):
    run("\n".join(BLOCK.findall((ROOT / "README.md").read_text())))
    assert (tmp_path / "model.h5").exists()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Type parameters came with Python 3.12.")
def test_classes_and_functions_with_type_parameters_are_stored_as_code(run):
    run(GENERIC)
    assert run(LOAD_GENERIC) == "120.0\n"


@pytest.mark.parametrize("prefix", ["", "local://"])
def test_a_save_that_is_pending_at_exit_is_finished(run, tmp_path, prefix):
    run(PENDING_AT_EXIT, f"{prefix}{tmp_path}/model.h5")
    assert kerchive.verify(tmp_path / "model.h5").tensors == 2


@pytest.mark.parametrize(("backend", "tolerance"), [("numpy", 1e-5), ("openvino", 3e-2)])
def test_a_back_end_that_only_predicts_loads_a_trained_model(run, backend, tolerance):
    if backend == "openvino" and importlib.util.find_spec("keras_openvino") is None:
        pytest.skip("keras-openvino is not installed.")
    run(TRAIN)
    assert run(SERVE.replace("TOLERANCE", str(tolerance)), KERAS_BACKEND=backend) == "same\n"
