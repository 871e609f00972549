"""ONNX and LiteRT files, in their own runtimes. `make test-ecosystem` runs it."""

import importlib.util
import os

import numpy as np
import pytest

import kerchive
from cli.terminal import kerchive_
from zoo.base import FLAVOUR, X, Y, compiled, data, keras, layers, mlp

onnxruntime = pytest.importorskip("onnxruntime", reason="Run `make test-ecosystem`")
# Keras converts through these packages, which CI leaves out for their size.
CONVERTERS = {("jax", "onnx"): "jax2onnx", ("torch", "tflite"): "litert_torch"}


def is_possible(format):
    return importlib.util.find_spec(CONVERTERS.get((FLAVOUR, format), "numpy")) is not None


FORMATS = list(filter(is_possible, ("onnx", "tflite")))


def served(file):
    """The outputs for `X`, by the runtime's plainest calls."""
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file)
        return session.run(None, {session.get_inputs()[0].name: X})[0]
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(file))
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, X.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, X)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


class Doubling(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(2)

    def call(self, x):
        return 2 * self.head(self.norm(x))


@pytest.mark.parametrize("format", FORMATS)
def test_the_best_model_of_a_fit_is_served(format, tmp_path):
    model, file = compiled(Doubling(), "sgd"), tmp_path / f"best.{format}"
    checkpoint = kerchive.Checkpoint(tmp_path / "run", best=file, monitor="loss")
    model.fit(X, Y, verbose=0, callbacks=[checkpoint])
    np.testing.assert_allclose(served(file), model.predict_on_batch(X), atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_convert_writes_a_subclass_that_was_never_called(format, path):
    model = Doubling()
    expected = model.predict_on_batch(X)
    kerchive.save(model, path, code=True)
    assert (
        "Its outputs"
        in kerchive_("convert", path, file := path.with_suffix(f".{format}"), "--run-code").stdout
    )
    np.testing.assert_allclose(served(file), expected, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_several_inputs_and_outputs_are_checked(format, tmp_path):
    z, a = keras.Input((4,), name="z"), keras.Input((4,), name="a")
    model = keras.Model([z, a], {"y": layers.Dense(2)(z - 2 * a), "b": layers.Dense(2)(a)})
    assert kerchive.save(model, f"memory://{tmp_path.name}/m.{format}").notes == ()


@pytest.mark.parametrize("format", FORMATS[:1])
def test_a_graph_that_answers_otherwise_is_not_published(format, tmp_path, monkeypatch):
    from kerchive.frameworks import exporting

    model, write = mlp(), exporting.write

    def write_and_change(*arguments):
        write(*arguments)
        model.set_weights([data(*weight.shape) for weight in model.weights])

    monkeypatch.setattr(exporting, "write", write_and_change)
    with pytest.raises(kerchive.UnsavableError, match="other outputs"):
        kerchive.save(model, tmp_path / f"m.{format}")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("format", sorted({"onnx", "tflite"} - set(FORMATS)))
def test_a_missing_converter_is_named(format, tmp_path):
    with pytest.raises(kerchive.UsageError, match=CONVERTERS[FLAVOUR, format].replace("_", ".")):
        kerchive.save(mlp(), tmp_path / f"m.{format}")
    assert os.listdir(tmp_path) == []
