"""The state of adapted layers, which Keras keeps outside their variables."""

import functools
import os
from typing import Any, NamedTuple

import numpy as np

from kerchive.frameworks import backends
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.kinds import StateAccessor


@functools.cache
def _lookup_class(objects: Objects) -> Any:
    return objects.private("layers.preprocessing.index_lookup").IndexLookup


def takes_vocabulary(objects: Objects, cls: type) -> bool:
    return issubclass(cls, _lookup_class(objects) | objects.keras.layers.TextVectorization)


def is_opaque(objects: Objects, layer: Any) -> bool:
    """Whether `accessors` holds all of the state of Keras's part of the layer."""
    return isinstance(layer, _lookup_class(objects))


def has_adapted_bins(objects: Objects, layer: Any) -> bool:
    """Whether it is a Discretization that gets its boundaries from `adapt`."""
    return isinstance(layer, objects.keras.layers.Discretization) and layer.num_bins is not None


def lacks_vocabulary(objects: Objects, layer: Any) -> bool:
    """Whether it is a lookup layer, or one that has a lookup inside, with no table to look in."""
    if not takes_vocabulary(objects, type(layer)):
        return False
    lookup = layer if is_opaque(objects, layer) else layer._lookup_layer
    return not int(lookup.lookup_table.size())


def without_state(objects: Objects, obj: Any, config: dict[str, Any]) -> dict[str, Any]:
    """A config without its vocabulary, which is stored as tensors and never as a file's name."""
    if takes_vocabulary(objects, type(obj)):
        config.update({key: None for key in ("vocabulary", "idf_weights") if key in config})
        # The size is known again once the vocabulary is.
        config.pop("vocabulary_size", None)
    return config


def accessors(objects: Objects, layer: Any) -> dict[str, StateAccessor]:
    """The accessors of an adapted layer's vocabulary or bin boundaries."""
    if isinstance(layer, _lookup_class(objects)):
        get, put = functools.partial(_vocabulary, layer), functools.partial(_set_vocabulary, layer)
        return {
            "vocabulary": StateAccessor(get, put, functools.partial(_check, layer), traced=True)
        }
    if has_adapted_bins(objects, layer):
        put = functools.partial(_set_boundaries, objects, layer)
        return {"bin_boundaries": StateAccessor(lambda: _boundaries(layer), put, traced=True)}
    return {}


def derives_constants(objects: Objects, layer: Any) -> bool:
    """Whether `finalize_state` must run after the layer's variables change."""
    if isinstance(layer, objects.keras.layers.Normalization):
        return bool(layer.built and layer.input_mean is None)
    return objects.facts(type(layer)).defines("finalize_state") and layer.built


def is_in_stock_config(layer: Any) -> bool:
    """Whether the layer's vocabulary was given to it, and so needs no file to bring it back."""
    if (given := getattr(layer, "input_vocabulary", None)) is None:
        return False
    # `set_vocabulary` changes the table, and not the config.
    tokens = layer.get_vocabulary(include_special_tokens=False)
    if isinstance(given, str | os.PathLike):
        return (
            type(getattr(layer.lookup_table, "_initializer", None)).__name__
            == "TextFileInitializer"
        )
    listed = [
        t.decode(errors="ignore") if isinstance(t, bytes) else t for t in np.asarray(given, object)
    ]
    specials = len(listed) - len(tokens)
    return 0 <= specials <= layer._token_start_index() and listed[specials:] == list(tokens)


class StockVocabulary(NamedTuple):
    """A lookup layer, and the content for its "vocabulary" accessor."""

    layer: Any
    content: dict[str, Any]


def stock_vocabulary(
    objects: Objects, layer: Any, assets: dict[str, bytes], variables: dict[str, Any]
) -> StockVocabulary | None:
    """A layer's vocabulary, from what a `.keras` file has for it. None if it has none."""
    layer = layer if is_opaque(objects, layer) else layer._lookup_layer
    if not (text := assets.get("vocabulary.txt")):
        return None
    lines = text.replace(b"\r\n", b"\n").split(b"\n")
    tokens = [line for line in lines[layer._token_start_index() :] if line]
    is_text = layer.vocabulary_dtype == "string"
    found = np.array(tokens, object) if is_text else np.array(list(map(int, tokens)), np.int64)
    state = {"tokens": found, "size": layer._token_start_index() + len(tokens)}
    if "idf_weights" in variables:
        state["idf_weights"] = variables["idf_weights"]
    return StockVocabulary(layer, state)


def table_vocabulary(
    objects: Objects, layer: Any, keys: Any, values: Any, idf_weights: Any
) -> StockVocabulary | None:
    """A layer's vocabulary, from a TensorFlow table. None if the layer would number it otherwise.

    With no `values`, the keys are the lines of a vocabulary's file.
    """
    layer = layer if is_opaque(objects, layer) else layer._lookup_layer
    start = layer._token_start_index()
    if not len(values):
        tokens = keys if layer.vocabulary_dtype == "string" else keys.astype(np.int64)
    else:
        indices, tokens = (keys, values) if layer.invert else (values, keys)
        # Some releases have the mask in the table too.
        order = np.argsort(indices)[np.count_nonzero(indices < start) :]
        if not np.array_equal(indices[order], start + np.arange(len(order))):
            return None
        tokens = tokens[order]
    state = {"tokens": tokens, "size": start + len(tokens)}
    if idf_weights is not None:
        state["idf_weights"] = idf_weights
    return StockVocabulary(layer, state)


def _boundaries(layer: Any) -> Any:
    boundaries = layer.bin_boundaries
    return None if boundaries is None else np.array(list(boundaries), np.float64)


def _set_boundaries(objects: Objects, layer: Any, boundaries: Any) -> None:
    objects.set_attribute(
        layer, "bin_boundaries", None if boundaries is None else boundaries.tolist()
    )


def _vocabulary(layer: Any) -> dict[str, Any]:
    to_numpy = backends.named("tensorflow").to_numpy
    # Straight from the table: get_vocabulary decodes, and loses what is not valid text.
    keys, values = map(to_numpy, layer.lookup_table.export())
    indices, tokens = (keys, values) if layer.invert else (values, keys)
    state = {"tokens": tokens[np.argsort(indices)], "size": layer._frozen_vocab_size}
    if state["size"] is not None:
        state["size"] = int(state["size"])
    if (given := layer.input_vocabulary) is not None:
        # How many of the last tokens its config lists. A file's name stands for all.
        state["given"] = len(tokens) if isinstance(given, str | os.PathLike) else len(given)
    if hasattr(layer, "idf_weights_const"):
        state["idf_weights"] = to_numpy(layer.idf_weights_const)
    return state


def _check(layer: Any, state: dict[str, Any]) -> str | None:
    """Why a stored vocabulary does not fit the layer, if it does not."""
    tokens = state["tokens"]
    if (tokens.dtype == object) != (layer.vocabulary_dtype == "string"):
        return f"the stored tokens are not of the layer's type, {layer.vocabulary_dtype}"
    size = layer._token_start_index() + len(tokens)
    if len(tokens) and state["size"] is not None and state["size"] != size:
        return "the layer has other mask or out-of-vocabulary tokens than the stored one"
    if layer.max_tokens is not None and size > layer.max_tokens:
        return f"stored {size} tokens, the layer has max_tokens={layer.max_tokens}"
    if len(tokens) and ("idf_weights" in state) != (layer.output_mode == "tf_idf"):
        return f"the stored output mode was not {layer.output_mode}"
    return None


def _set_vocabulary(layer: Any, state: dict[str, Any]) -> None:
    """Give a lookup layer a new table, from what `_vocabulary` returned."""
    import tensorflow as tf

    tokens = state["tokens"]
    if len(tokens):
        typed = tf.constant(tokens, tf.as_dtype(layer.vocabulary_dtype))
        layer.lookup_table = layer._lookup_table_from_tokens(typed)
    else:
        layer.lookup_table = layer._uninitialized_lookup_table()
    layer._frozen_vocab_size = state["size"]
    if "idf_weights" in state:
        weights = tf.constant(state["idf_weights"])
        variable = getattr(layer, "idf_weights", None)
        if variable is not None and variable.shape.is_compatible_with(weights.shape):
            variable.assign(weights)
        else:
            vars(layer)["idf_weights"] = tf.Variable(weights, trainable=False)
        layer.idf_weights_const = weights
    if layer.input_vocabulary is not None or "given" in state:
        # Keras saves and clones the layer with the vocabulary that is in its config.
        last = slice(-state.get("given", 0), None)
        layer.input_vocabulary = layer.get_vocabulary()[last]
        if "idf_weights" in state:
            layer.input_idf_weights = state["idf_weights"][: state["size"]].tolist()[last]
