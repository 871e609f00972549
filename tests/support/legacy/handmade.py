"""Files in the layout of Keras 1, written with h5py alone."""

import json

import h5py
import numpy as np


def write(path, config, weights, **attributes):
    with h5py.File(path, "w") as file:
        text = json.dumps({"class_name": "Sequential", "config": config}).encode()
        # In two chunks, as Keras splits a long list of names.
        file.attrs.update({"model_config": np.bytes_(text), "keras_version": b"1.2.2"} | attributes)
        groups, names = file.create_group("model_weights"), np.array(list(weights), "S")
        groups.attrs.update({"layer_names0": names[:1], "layer_names1": names[1:]})
        for layer, arrays in weights.items():
            group = groups.create_group(layer)
            group.attrs["weight_names"] = np.array(list(arrays), "S")
            group.update(arrays)
    return path


def layer(cls, name, **config):
    return {"class_name": cls, "config": {"name": name, **config}}
