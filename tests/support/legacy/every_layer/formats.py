"""The formats that each family is written in. To add one, add a line to `FORMATS`."""

import json
from collections.abc import Callable
from typing import NamedTuple

import kerchive


class Format(NamedTuple):
    # Each takes a folder of the format's own.
    write: Callable
    load: Callable
    # The generations of Keras that write it.
    generations: tuple[int, ...] = (2, 3)


def _whole(name):
    return Format(
        lambda model, folder: model.save(folder / name), lambda folder: kerchive.load(folder / name)
    )


def _json_with(name, generations):
    def write(model, folder):
        (folder / "model.json").write_text(model.to_json())
        model.save_weights(folder / name)

    def load(folder):
        return kerchive.load(folder / "model.json", weights=folder / name)

    return Format(write, load, generations)


def _write_tfjs(model, folder):
    """As TensorFlow.js's converter does: the config, and the weights under their HDF5 names."""
    weights = [w for layer in model.layers for w in layer.weights if hasattr(w, "numpy")]
    entries = [
        {"name": w.name.removesuffix(":0"), "shape": w.numpy().shape, "dtype": w.dtype.name}
        for w in weights
    ]
    if len({entry["name"] for entry in entries}) < len(entries):
        raise ValueError("The converter refuses weights that share a name.")
    config = json.loads(model.to_json())
    content = {
        "modelTopology": {"keras_version": config["keras_version"], "model_config": config},
        "weightsManifest": [{"paths": ["weights.bin"], "weights": entries}],
    }
    (folder / "model.json").write_text(json.dumps(content))
    (folder / "weights.bin").write_bytes(b"".join(w.numpy().tobytes() for w in weights))


FORMATS = {
    "h5": _whole("model.h5"),
    "keras": _whole("model.keras"),
    "json+h5": _json_with("weights.h5", (2,)),
    "json+checkpoint": _json_with("checkpoint_prefix", (2,)),
    "saved_model": Format(
        # Tracing each layer takes most of the time, and kerchive reads only the configs.
        lambda model, folder: model.save(folder / "model", save_traces=False),
        lambda folder: kerchive.load(folder / "model"),
        (2,),
    ),
    "tfjs": Format(_write_tfjs, lambda folder: kerchive.load(folder / "model.json"), (2,)),
    "json+weights.h5": _json_with("model.weights.h5", (3,)),
}
