"""One small model as a TensorFlow.js model, as YAML and in pickles, written without Keras."""

import contextlib
import io
import json
import pickle
import sys
import tarfile
import types
import zipfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

# `legacy.artifacts` wrote these, as "sharded" and "plain_old".
CHECKPOINT = Path(__file__).with_name("from_tensorflow") / "checkpoint"
SAVED_MODEL = CHECKPOINT.with_name("saved_model")

_RNG = np.random.default_rng(0)
WEIGHTS = {
    "hidden/kernel": _RNG.normal(size=(60, 3)).astype("float32"),
    "hidden/bias": _RNG.normal(size=3).astype("float32"),
    "head/kernel": _RNG.normal(size=(3, 2)).astype("float32"),
    "head/bias": _RNG.normal(size=2).astype("float32"),
}
_HIDDEN = {"name": "hidden", "units": 3, "activation": "tanh", "batch_input_shape": [None, 60]}
LAYERS = [
    {"class_name": "Dense", "config": _HIDDEN},
    {"class_name": "LeakyReLU", "config": {"name": "leaky", "alpha": 0.25}},
    {"class_name": "Dense", "config": {"name": "head", "units": 2}},
]
CONFIG = {"class_name": "Sequential", "config": {"name": "net", "layers": LAYERS}}
YAML = """\
backend: tensorflow
class_name: Sequential
config:
  layers:
  - class_name: !!python/unicode 'Dense'
    config:
      activation: tanh
      batch_input_shape: !!python/tuple [null, !!python/long '60']
      name: hidden
      units: 3
  - class_name: LeakyReLU
    config:
      alpha: !!python/object/apply:numpy.core.multiarray.scalar
      - !!python/object/apply:numpy.dtype
        args: [f4, 0, 1]
        state: !!python/tuple [3, <, null, null, null, -1, -1, 0]
      - !!binary |
        AACAPg==
      name: leaky
  - class_name: Dense
    config: {name: head, units: 2}
  name: net
keras_version: 2.2.4
"""


def predicted(x, weights=WEIGHTS):
    hidden = np.tanh(x @ weights["hidden/kernel"] + weights["hidden/bias"])
    return np.maximum(hidden, hidden / 4) @ weights["head/kernel"] + weights["head/bias"]


def _quantised(array, dtype):
    """An array's stored form, its entry's "quantization", and what it then stands for."""
    if dtype == "float16":
        return array.astype(dtype), {"dtype": dtype}, array.astype(dtype).astype("float32")
    lowest, scale = float(array.min()), float(np.ptp(array)) / np.iinfo(dtype).max
    codes = np.round((array - lowest) / scale).astype(dtype)
    meant = (codes.astype("float64") * scale + lowest).astype("float32")
    return codes, {"dtype": dtype, "min": lowest, "scale": scale}, meant


def _with_unset_arguments():
    """The config as TensorFlow.js itself writes it."""
    unset = {"scale": 1, "mode": None, "distribution": None}
    first = _HIDDEN | {"kernel_initializer": {"class_name": "VarianceScaling", "config": unset}}
    dropout = {"class_name": "Dropout", "config": {"name": "drop", "rate": None}}
    return CONFIG | {"config": [LAYERS[0] | {"config": first}, dropout, *LAYERS[1:]]}


def write_tfjs(folder, dtype=None, shard_bytes=101, keras="2.15.0"):
    """Write a layers model, and return the weights that it stands for."""
    entries, data, meant = [], b"", dict(WEIGHTS)
    # The converter sorts the layers by name.
    for name in sorted(WEIGHTS, key=lambda name: name.partition("/")[0]):
        stored = WEIGHTS[name]
        entries.append({"name": name, "shape": stored.shape, "dtype": "float32"})
        if dtype:
            stored, entries[-1]["quantization"], meant[name] = _quantised(stored, dtype)
        data += stored.tobytes()
    starts = range(0, len(data), shard_bytes)
    names = [f"./group1-shard{n + 1}of{len(starts)}.bin" for n in range(len(starts))]
    for name, start in zip(names, starts, strict=True):
        (folder / name).write_bytes(data[start : start + shard_bytes])
    is_own = keras.startswith("tfjs")
    topology = (_with_unset_arguments() if is_own else {"model_config": CONFIG}) | {
        "keras_version": keras
    }
    manifest = [{"paths": names, "weights": entries}]
    text = json.dumps({"modelTopology": topology, "weightsManifest": manifest})
    (folder / "model.json").write_text(text)
    return meant


def archive(weights="model.weights.h5", config=CONFIG):
    """The bytes of a `.keras` file."""
    with h5py.File(hdf5 := io.BytesIO(), "w") as file:
        for number, (name, array) in enumerate(WEIGHTS.items()):
            file[f"layers/{'dense_1' if 'head' in name else 'dense'}/vars/{number % 2}"] = array
    with zipfile.ZipFile(content := io.BytesIO(), "w") as members:
        members.writestr("config.json", json.dumps(config))
        members.writestr("metadata.json", json.dumps({"keras_version": "2.11.0"}))
        members.writestr(weights, hdf5.getvalue())
    return content.getvalue()


def tar(without="nothing"):
    """The bytes in which Keras 2.6 to 2.10 pickle a SavedModel."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as members:
        members.add(SAVED_MODEL, "ram://folder", filter=lambda m: None if without in m.name else m)
    return content.getvalue()


def state_of_2_2(protocol):
    """What Keras 2.2 pickles a model as."""
    groups = {"layer_names": [b"hidden", b"head"]}
    for name, array in WEIGHTS.items():
        group = groups.setdefault(name.partition("/")[0], {"weight_names": []})
        group["weight_names"].append(f"{name}:0".encode())
        group[f"{name}:0"] = pickle.dumps(np.asfortranarray(array), min(protocol, 4))
    versions = {"keras_version": b"2.2.4", "backend": b"tensorflow"}
    return versions | {"model_config": json.dumps(CONFIG).encode(), "model_weights": groups}


class Reduced:
    """Pickles as a call of a function that exists only within `importable`."""

    def __init__(self, *args, state=None):
        self.args, self.state = args, state

    def __reduce__(self):
        return sys.modules["gone"].make, self.args, self.state


@contextlib.contextmanager
def importable():
    module = types.ModuleType("gone")
    exec("def make(*args): raise SystemExit('unpickled')", vars(module))
    with mock.patch.dict(sys.modules, gone=module):
        yield


def pickled(value, protocol=4):
    with importable():
        return pickle.dumps(value, protocol)
