"""The MLflow flavor, with a real registry and a real server. `make test-ecosystem` runs it."""

import json
import os
import shutil
import signal
import socket
import sys
import time
import urllib.request

import numpy as np
import pytest

import flavours
import kerchive
import manual
from golden import V2, assert_goes_on, interface
from zoo.base import X, Y, assert_same, compiled, keras, layers, mlp, ops, values

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow", reason="Run `make test-ecosystem`")
pytestmark = pytest.mark.thorough("tensorflow")


def gated():
    """A model that no server could import, and that has no config for `mlflow.keras`."""

    class Gated(keras.Model):
        def __init__(self, body):
            super().__init__()
            self.body, self.scale = body, np.float32([2, 3])

        def call(self, x):
            return self.body(x) * ops.convert_to_tensor(self.scale)

    model = compiled(Gated(mlp()))
    model.train_on_batch(X, Y)
    return model


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mlflow"), gated()
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    experiment = mlflow.create_experiment("test", (folder / "artifacts").as_uri())
    with mlflow.start_run(experiment_id=experiment):
        info = kerchive.mlflow.log_model(model, name="net", registered_model_name="gated")
    return model, info


def test_a_registered_model_loads_with_the_callers_consent_alone(registered, monkeypatch):
    model, info = registered
    assert {"kerchive", "python_function"} == set(info.flavors)
    assert [spec.shape for spec in (*info.signature.inputs, *info.signature.outputs)] == [
        (-1, 4),
        (-1, 2),
    ]
    with pytest.raises(kerchive.TrustError):
        kerchive.mlflow.load_model("models:/gated/1")
    with pytest.raises(kerchive.TrustError, match="KERCHIVE_RUN_CODE"):
        mlflow.pyfunc.load_model("models:/gated/1", model_config={"run_code": True})
    twin = kerchive.mlflow.load_model(f"runs:/{info.run_id}/net", run_code=True)
    assert_same(values(twin.optimizer.variables), values(model.optimizer.variables))
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    predictions = mlflow.pyfunc.load_model("models:/gated/1").predict(X)
    np.testing.assert_array_equal(predictions, model.predict(X, verbose=0))


def answer_of(server, port):
    body, headers = (
        json.dumps({"inputs": X.tolist()}).encode(),
        {"Content-Type": "application/json"},
    )
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(1200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                with opener.open(request, timeout=300) as response:
                    return json.load(response)["predictions"]
        assert server.poll() is None, "The server has ended"
        time.sleep(0.25)
    raise TimeoutError


@pytest.mark.only("torch")
def test_a_registered_model_is_served(registered, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The server runs `uvicorn` by name, which is in the folder that MLflow was installed to.
    folders = [os.path.dirname(sys.executable), os.path.join(mlflow.__path__[0], "..", "bin")]
    variables = {
        "KERCHIVE_RUN_CODE": "1",
        "MLFLOW_TRACKING_URI": mlflow.get_tracking_uri(),
        "PATH": os.pathsep.join([*folders, os.environ["PATH"]]),
    }
    command = "-m mlflow models serve -m models:/gated/1 --env-manager local -h 127.0.0.1 -p"
    options = {"variables": variables, "stdout": None, "stderr": None, "cwd": tmp_path}
    with flavours.start(*command.split(), port, start_new_session=True, **options) as server:
        try:
            predictions = answer_of(server, port)
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
    np.testing.assert_allclose(predictions, registered[0].predict(X, verbose=0), rtol=1e-6)


@pytest.mark.parametrize("has_example", [False, True])
def test_several_inputs_and_outputs_go_by_name(tmp_path, has_example):
    z, a = keras.Input((None, 4), name="z"), keras.Input((4,), name="a")
    pooled = layers.GlobalAveragePooling1D()(z)
    model = keras.Model(
        [z, a], [layers.Dense(2, name="y")(pooled - a), layers.Dense(1, name="b")(z)]
    )
    inputs = [X.reshape(2, 4, 4), X[:2]]
    example = inputs if has_example else None
    kerchive.mlflow.save_model(
        model, tmp_path, input_example=example, extra_pip_requirements=["six"]
    )
    found = mlflow.pyfunc.load_model(str(tmp_path)).predict({"a": inputs[1], "z": inputs[0]})
    assert_same([found["y"], found["b"]], model.predict(inputs, verbose=0))
    required = (tmp_path / "requirements.txt").read_text().split()
    assert {f"kerchive=={kerchive.__version__}", "six"} < set(required)
    assert f"{keras.__name__.partition('.')[0]}=={keras.__version__}" in required
    with pytest.raises(kerchive.ExistsError):
        kerchive.mlflow.save_model(model, tmp_path)


@pytest.mark.only("torch")
def test_bfloat16_outputs_are_served_as_float32(tmp_path):
    inputs = keras.Input(X.shape[1:])
    model = keras.Model(inputs, layers.Dense(2, dtype="mixed_bfloat16")(inputs))
    kerchive.mlflow.save_model(model, tmp_path / "model", pip_requirements=[])
    served = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    assert served.metadata.get_output_schema().numpy_types() == [np.float32]
    expected = model.predict(X, verbose=0).astype("float32")
    np.testing.assert_array_equal(served.predict(X), expected, strict=True)


def test_shipped_modules_are_imported_only_if_they_are_trusted(tmp_path, monkeypatch):
    source = """
        import keras

        class Twice(keras.layers.Layer):
            def call(self, x):
                return 2 * x
    """
    module = flavours.script(tmp_path / "shipped_net.py", source)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    model = keras.Sequential([keras.Input((4,)), __import__("shipped_net").Twice()])
    kerchive.mlflow.save_model(model, tmp_path / "model", code=False, code_paths=[str(module)])
    module.unlink()
    del sys.modules["shipped_net"], sys.path[-1]
    with pytest.raises(kerchive.TrustError):
        kerchive.mlflow.load_model(tmp_path / "model", trusted="other")
    assert not [folder for folder in sys.path if str(tmp_path) in folder]
    twin = kerchive.mlflow.load_model(tmp_path / "model", trusted="shipped_net")
    np.testing.assert_array_equal(twin.predict_on_batch(X), 2 * X)

    # Another version's module, of the same name.
    shutil.copytree(tmp_path / "model", tmp_path / "next")
    module = tmp_path / "next/code/shipped_net.py"
    module.write_text(module.read_text().replace("2 * x", "3 * x"))
    with pytest.raises(kerchive.RebuildError, match="not the shipped_net that was logged"):
        kerchive.mlflow.load_model(tmp_path / "next", trusted="shipped_net")


@pytest.mark.only("torch")
def test_a_model_that_the_release_saved_predicts_and_trains(monkeypatch):
    folder = V2 / "mlflow" / "model"
    assert_goes_on(kerchive.mlflow.load_model(folder, run_code=True), folder)
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    served = mlflow.pyfunc.load_model(str(folder)).predict(X)
    np.testing.assert_allclose(served, np.load(folder.with_suffix(".npz"))["now"], atol=1e-5)


@pytest.mark.only("torch")
def test_the_released_interface_to_mlflow_and_ray_is_kept():
    assert interface.broken_since_release("ecosystem") == []


@pytest.mark.only("torch")
def test_the_docstrings_examples_run(registered, tmp_path_factory):
    names = manual.documented("kerchive.mlflow")
    assert sorted(names) == manual.public(kerchive.mlflow)
    mlflow.set_experiment("test")
    for name in names:
        manual.assert_example_runs(getattr(kerchive.mlflow, name), tmp_path_factory.mktemp(name))
