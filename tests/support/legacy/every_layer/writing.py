"""Write families in each format, with their results: FOLDER GENERATION [FAMILY...]."""

import gc
import json
import logging
import os
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np

import flavours
from legacy.every_layer.formats import FORMATS


def _randomise(model):
    rng = np.random.default_rng(0)
    for layer in model.layers:
        # What was adapted or quantised is no arbitrary number.
        is_adapted = hasattr(layer, "vocabulary_size") or getattr(layer, "is_adapted", False)
        if is_adapted or getattr(layer, "quantization_mode", None):
            weights = [weight for weight in layer.weights if "lora" in getattr(weight, "name", "")]
        else:
            weights = layer.weights
        for weight in weights:
            if "float" in str(getattr(weight, "dtype", "")):
                found = rng.normal(0, 0.5, weight.shape)
                is_positive = "variance" in weight.name or "stddev" in weight.name
                weight.assign(np.abs(found) + 0.1 if is_positive else found)
        if weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()


def _results(keras, model, arrays):
    if keras.__name__ == "keras":
        return keras.tree.flatten(model.predict_on_batch(arrays))
    import tensorflow as tf

    found = model([tf.constant(array) for array in arrays], training=False)
    return [output.numpy() for output in tf.nest.flatten(found)]


def _flattened(nest):
    is_list = isinstance(nest, list | tuple)
    return [leaf for item in nest for leaf in _flattened(item)] if is_list else [nest]


def _model(keras, family):
    """The model of the variants that this Keras can run, and the variant behind each output."""
    inputs = [
        keras.Input(
            (*[None] * (x.ndim - 2), x.shape[-1]) if family.is_open else x.shape[1:],
            dtype="string" if x.dtype == object else x.dtype.name,
        )
        for x in family.inputs
    ]
    branches = {}
    for label, branch in family.branches.items():
        try:
            branches[label] = _flattened(branch(inputs))
        except Exception as error:
            print(f"Keras cannot build {label}: {error!r:.200}", file=sys.stderr)

    def model_of(labels):
        return keras.Model(inputs, [output for label in labels for output in branches[label]])

    def runs(labels):
        try:
            return bool(labels and _results(keras, model_of(labels), family.inputs))
        except Exception:
            return False

    labels = list(branches)
    if not runs(labels):
        labels = [label for label in labels if len(labels) > 1 and runs([label])]
    return labels and model_of(labels), [label for label in labels for _ in branches[label]]


def _record(keras, model, family, folder):
    inputs = [x.astype(str) if x.dtype == object else x for x in family.inputs]
    outputs = _results(keras, model, family.inputs)
    arrays = {f"x{n}": x for n, x in enumerate(inputs)}
    np.savez(folder / "results.npz", **arrays, **{f"y{n}": plain(y) for n, y in enumerate(outputs)})


def write(keras, generation, name, family, folder, formats=FORMATS):
    model, labels = _model(keras, family)
    if not labels:
        return
    _randomise(model)
    folder.mkdir(parents=True)
    _record(keras, model, family, folder)
    (folder / "family.json").write_text(
        json.dumps({"name": name, "generation": generation, "labels": labels})
    )
    for key in formats:
        if generation in FORMATS[key].generations:
            (folder / key).mkdir()
            try:
                FORMATS[key].write(model, folder / key)
            except Exception as error:
                print(f"Keras cannot write {name} as {key}: {error!r:.200}", file=sys.stderr)
                shutil.rmtree(folder / key)
    if name.endswith("/lora") and getattr(model.layers[-1], "quantization_mode", None):
        # These formats merge the adapters into the kernel and round it, as stock Keras then shows.
        merged = keras.saving.load_model(folder / "keras" / "model.keras")
        for key in "keras", "json+weights.h5":
            _record(keras, merged, family, folder / key)


def plain(output):
    """An output in a type that NumPy can store and compare."""
    return np.asarray(output, "float32") if output.dtype.kind == "V" else output


def main(folder, generation, names=(), formats=FORMATS):
    """Write the named families, or else all, unless the folder has them already."""
    if generation == 2:
        from legacy.every_layer import of_keras2 as source
    else:
        from legacy.every_layer import of_keras3 as source
    families = source.families()
    for name in names or families:
        if not (own := folder / name.replace("/", "-")).exists():
            write(source.keras, generation, name, families[name], own, formats)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.set_threshold(flavours.GC_THRESHOLD)
    if sys.argv[2] == "2":
        # oneDNN's kernels take more layouts on a CPU than TensorFlow's own.
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
