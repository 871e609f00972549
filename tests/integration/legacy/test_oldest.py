"""Layouts of Keras 1, Theano and cuDNN, written from their definitions and checked by NumPy."""

import json

import h5py
import numpy as np
import pytest

import kerchive
from legacy.handmade import layer, write
from legacy.references import assert_close
from zoo.base import data

pytestmark = pytest.mark.only("torch")


def hard_sigmoid(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gates(letters):
    shapes = {"W": (4, 3), "U": (3, 3), "b": (3,)}
    keys = [f"{kind}_{gate}" for gate in letters for kind in shapes]
    return {key: data(*shapes[key[0]], seed=seed) for seed, key in enumerate(keys)}


def lstm(x, w, squash):
    h = c = np.zeros((len(x), 3))
    for step in x.swapaxes(0, 1):
        i, f, g, o = (step @ w[f"W_{k}"] + h @ w[f"U_{k}"] + w[f"b_{k}"] for k in "ifco")
        c = squash(f) * c + squash(i) * np.tanh(g)
        h = squash(o) * np.tanh(c)
    return h


SEQUENCES = data(2, 5, 4)
RECURRENT = {"output_dim": 3, "inner_activation": "hard_sigmoid", "batch_input_shape": [None, 5, 4]}


def test_keras_1_gates(path):
    w = gates("icfo")
    write(path, [layer("LSTM", "a", **RECURRENT)], {"a": {f"a_{k}:0": v for k, v in w.items()}})
    assert_close(kerchive.load(path).predict_on_batch(SEQUENCES), lstm(SEQUENCES, w, hard_sigmoid))

    w, h = gates("zrh"), np.zeros((2, 3))
    for step in SEQUENCES.swapaxes(0, 1):
        z, r = (hard_sigmoid(step @ w[f"W_{k}"] + h @ w[f"U_{k}"] + w[f"b_{k}"]) for k in "zr")
        h = z * h + (1 - z) * np.tanh(step @ w["W_h"] + (r * h) @ w["U_h"] + w["b_h"])
    write(path, [layer("GRU", "a", **RECURRENT)], {"a": {f"a_{k}:0": v for k, v in w.items()}})
    assert_close(kerchive.load(path).predict_on_batch(SEQUENCES), h)


def test_cudnn(path):
    w = gates("ifco")
    # cuDNN reads each gate's block, row by row, as a matrix with a row for each unit.
    blocks = {
        k: np.hstack([w[f"{k}_{g}"].T.reshape(w[f"{k}_i"].shape) for g in "ifco"]) for k in "WU"
    }
    bias = np.hstack([w[f"b_{g}"] for g in "ifco"])
    arrays = {
        "kernel:0": blocks["W"],
        "recurrent_kernel:0": blocks["U"],
        "bias:0": np.hstack([bias - 1, 0 * bias + 1]),
    }
    config = [layer("CuDNNLSTM", "a", units=3, batch_input_shape=[None, 5, 4])]
    write(path, config, {"a": arrays}, keras_version="2.2.4", backend="tensorflow")
    assert_close(kerchive.load(path).predict_on_batch(SEQUENCES), lstm(SEQUENCES, w, sigmoid))


@pytest.mark.parametrize("ending", ["", ":0"], ids=["theano", "tensorflow"])
def test_keras_1_convolutions_with_the_channels_first(path, ending):
    x, kernel = data(2, 3, 5, 4), data(6, 3, 2, 3, seed=1)
    options = {"nb_filter": 6, "nb_row": 2, "nb_col": 3, "dim_ordering": "th", "bias": False}
    config = [layer("Convolution2D", "a", **options, batch_input_shape=[None, 3, 5, 4])]
    model = kerchive.load(write(path, config, {"a": {f"a_W{ending}": kernel}}))
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (2, 3))
    applied = kernel if ending else kernel[..., ::-1, ::-1]
    assert_close(model.predict_on_batch(x), np.einsum("bcyxij,fcij->bfyx", windows, applied))


def test_a_theano_kernel_that_flipping_leaves_as_it_is(path):
    x, kernel = data(2, 3, 3, 2), data(1, 1, 2, 4, seed=1)
    options = {"filters": 4, "kernel_size": 1, "use_bias": False}
    config = [layer("Conv2D", "a", **options, batch_input_shape=[None, 3, 3, 2])]
    write(path, config, {"a": {"a/kernel": kernel}}, backend=b"theano", keras_version=b"2.1.3")
    assert_close(kerchive.load(path).predict_on_batch(x), x @ kernel[0, 0])


def test_a_keras_1_sequential_that_merges_others(path):
    def branch(name):
        dense = layer("Dense", name, output_dim=2, bias=False, batch_input_shape=[None, 4])
        return {"class_name": "Sequential", "config": [dense]}

    config = [layer("Merge", "m", mode="mul", layers=[branch("a"), branch("b")])]
    config.append(layer("MaxoutDense", "c", output_dim=3, nb_feature=2, bias=False))
    a, b, c, x = data(4, 2), data(4, 2, seed=1), data(2, 2, 3, seed=2), data(5, 4)
    model = kerchive.load(write(path, config, {"a": {"W:0": a}, "b": {"W:0": b}, "c": {"W:0": c}}))
    assert_close(model.predict_on_batch([x, -x]), ((x @ a * (-x @ b)) @ c).max(0))


@pytest.mark.parametrize(
    "risky",
    [
        layer("TFSMLayer", "a", filepath="somewhere"),
        layer("StringLookup", "a", vocabulary="/etc/passwd"),
        layer("Lambda", "a", function="system", function_type="function", module="os"),
        layer("Activation", "a", activation={"class_name": "function", "config": "get_file"}),
    ],
    ids=lambda risky: risky["class_name"],
)
def test_an_old_file_passes_the_same_trust_check(path, risky):
    with pytest.raises(kerchive.TrustError):
        kerchive.load(write(path, [risky], {"a": {}}, keras_version="2.15.0"))


@pytest.mark.parametrize("mode", [1, 2])
def test_keras_1_batch_normalization_without_running_statistics(path, mode):
    x, names = data(5, 4), ("gamma", "beta", "running_mean", "running_std")
    w = {f"a_{name}:0": data(4, seed=seed) for seed, name in enumerate(names, 1)}
    config = [layer("BatchNormalization", "a", mode=mode, epsilon=0.1, batch_input_shape=[None, 4])]
    model = kerchive.load(write(path, config, {"a": w}))
    axis = 1 if mode == 1 else 0
    deviation = np.sqrt(x.var(axis, keepdims=True) + 0.1) + (0.1 if mode == 1 else 0)
    expected = (x - x.mean(axis, keepdims=True)) / deviation * w["a_gamma:0"] + w["a_beta:0"]
    assert_close(model.predict_on_batch(x), expected)


def test_keras_1_json_without_a_version_and_its_weights(tmp_path):
    w, config = gates("icfo"), [layer("LSTM", "lstm_1", **RECURRENT)]
    (tmp_path / "a.json").write_text(json.dumps({"class_name": "Sequential", "config": config}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["layer_names"] = [b"lstm_7"]
        file.create_group("lstm_7").update(w)
        file["lstm_7"].attrs["weight_names"] = np.array(list(w), "S")
    model = kerchive.load(tmp_path / "a.json", weights=tmp_path / "a.h5")
    assert_close(model.predict_on_batch(SEQUENCES), lstm(SEQUENCES, w, hard_sigmoid))


def test_the_fourier_transforms_of_tensorflow_2_0(tmp_path):
    def operation(op, source, **constants):
        entry = layer("TensorFlowOpLayer", op, node_def={"op": op}, constants=constants)
        return entry | {"name": op, "inbound_nodes": [[[source, 0, 0, {}]]]}

    entries = [layer("InputLayer", "x", batch_input_shape=[None, 6]) | {"name": "x"}]
    entries += [operation("RFFT", "x", **{"1": [8]}), operation("ComplexAbs", "RFFT")]
    entries += [operation("IRFFT", "RFFT", **{"1": [8]})]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["ComplexAbs", 0, 0], ["IRFFT", 0, 0]]}
    config = {"class_name": "Model", "config": {"layers": entries, **ends}}
    (tmp_path / "a.json").write_text(json.dumps(config | {"keras_version": "2.2.4-tf"}))
    with pytest.warns(UserWarning, match="architecture alone"):
        sizes, again = kerchive.load(tmp_path / "a.json").predict_on_batch(x := data(2, 6))
    assert_close(sizes, np.abs(np.fft.rfft(x, 8)))
    assert_close(again, np.pad(x, [(0, 0), (0, 2)]))
