"""Give a model a seeded, random order of Keras's calls, and collect its answers."""

import json
import random
import re
import tempfile
import warnings

import numpy as np
import optree

import kerchive
from zoo.base import FLAVOUR, to_numpy, values

# In a config: ids, the seed that each new initialiser draws, and the shapes of a build, which
# Keras 2 does not note when a parent builds a layer by hand.
INCIDENTAL = ("shared_object_id", "seed", "build_config")


def _text(text):
    """A text as an array, without what Keras and kerchive put on names to keep them apart."""
    return [np.array(re.sub(r"_\d+|_kerchive_stored\.", "", text))]


def _arrays(results):
    return [to_numpy(leaf) for leaf in optree.tree_leaves(results)]


def _logs(logs):
    # By the numbers in generated names, so that dense_9 stays before dense_10.
    names = sorted(logs, key=lambda name: re.sub(r"\d+", lambda found: found[0].zfill(9), name))
    return [*_text(" ".join(names)), *(np.array(logs[name]) for name in names)]


def predict(case, model):
    return _arrays(model.predict(case.x, batch_size=8, verbose=0))


def evaluate(case, model):
    return _logs(model.evaluate(case.x, case.y, batch_size=8, verbose=0, return_dict=True))


def fit(case, model):
    if case.step is not None and FLAVOUR == "jax":
        return []  # Keras's loop cannot run such a model, and its failure empties the variables.
    # TensorFlow's own shuffle has state that cannot be read.
    shuffle = FLAVOUR in ("jax", "torch")
    return _logs(model.fit(case.x, case.y, batch_size=8, shuffle=shuffle, verbose=0).history)


def train_on_batch(case, model):
    if case.step is not None:
        return case.train(model) or []
    return _logs(model.train_on_batch(case.x, case.y, return_dict=True))


def summary(case, model):
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line), line_length=400)
    return _text(" ".join(re.findall(r"[\w?.,()\[\]]+", " ".join(lines))))


def get_config(case, model):
    def plain(value):
        if isinstance(value, str) and value.startswith("4w"):
            return "a lambda's bytecode"
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key not in INCIDENTAL}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return _text(json.dumps(plain(model.get_config()), default=lambda value: type(value).__name__))


def export(case, model):
    if FLAVOUR in ("jax", "torch"):
        # Their converters are slow or not installed, and get no more from the model than this.
        from keras.src.export.export_utils import get_input_signature

        specs = optree.tree_leaves(get_input_signature(model))
        return _text(str([(tuple(spec.shape), spec.dtype) for spec in specs]))
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        kerchive.save(model, f"{folder}/model", format="saved_model")
        loaded = tf.saved_model.load(f"{folder}/model")
        return _arrays(getattr(loaded, "serve", loaded)(tf.nest.map_structure(tf.constant, case.x)))


CALLS = (predict, evaluate, fit, train_on_batch, summary, get_config, export)


def answers(case, model, seed):
    """Each call's answer, or the kind of its error, and the weights at the end."""
    results = {}
    for call in random.Random(seed).sample(CALLS, len(CALLS)):
        try:
            results[call.__name__] = call(case, model)
        except Exception as error:
            results[f"{call.__name__} failed"] = _text(type(error).__name__)
    return results | {"weights": values(case.weights(model))}
