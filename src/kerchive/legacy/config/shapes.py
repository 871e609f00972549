"""The input shapes that a Sequential's config leaves out, as far as its weights give them."""

import re
from typing import Any

from kerchive.legacy.config import graphs, masks
from kerchive.legacy.config.ir import Name, ObjectSpec, flattened
from kerchive.legacy.readers import summary
from kerchive.legacy.readers.stored import KerasContent

Shape = tuple[int | None, ...]

_RECURRENT = re.compile(r"(Simple)?RNN|GRU|LSTM|Bidirectional")


def _first_weights(config: Any, weights: KerasContent) -> dict[str, Shape]:
    """The shape of the first weight of each of a Sequential's layers, by the layer's name."""
    entries = [(entry["config"], path) for entry, path in summary.members(config)]
    names = [str(entry.get("name")) if isinstance(entry, dict) else "" for entry, _ in entries]
    if weights.tree is not None:
        groups = [list(weights.tree.find(path).arrays()) for _, path in entries]
    elif weights.tracked is not None:
        # An input layer that Keras made by itself is in the config, and not in a checkpoint.
        names = [
            n
            for n, (entry, _) in zip(names, summary.members(config), strict=True)
            if entry["class_name"] != "InputLayer"
        ]
        stored = weights.tracked.root.children
        groups = [
            stored[f"layer-{n}"].weights() if f"layer-{n}" in stored else []
            for n in range(len(names))
        ]
    else:
        listed = weights.groups or {}
        is_by_order = len(listed) == len(names) and listed.keys() != set(names)
        groups = list(listed.values()) if is_by_order else [listed.get(n, []) for n in names]
    return {name: found[0].array.shape for name, found in zip(names, groups, strict=True) if found}


def _input_rank(layer: ObjectSpec) -> int | None:
    """The rank of a layer's input, if its class or its config says."""
    cls, inner = masks.replaced_class(layer.cls.name), layer.config.get("layer")
    if cls == "TimeDistributed":
        return 1 + ((_input_rank(inner) if isinstance(inner, ObjectSpec) else None) or 2)
    if found := re.search(r"(\d)D", cls):
        return int(found[1]) + (3 if "LSTM" in cls else 2)
    if cls == "BatchNormalization" and (axis := flattened(layer.config.get("axis", -1))[0]) > 1:
        return int(axis) + 1
    return {"Embedding": 2, "RepeatVector": 2}.get(cls, 3 if _RECURRENT.fullmatch(cls) else None)


def _output_rank(layer: ObjectSpec, rank: int) -> int:
    cls, config = masks.replaced_class(layer.cls.name), layer.config
    if cls == "Flatten" or (cls.startswith("Global") and not config.get("keepdims")):
        return 2
    if cls == "Reshape":
        return 1 + len(config["target_shape"])
    if _RECURRENT.fullmatch(cls) or cls.startswith("ConvLSTM"):
        return rank if config.get("layer", layer).config.get("return_sequences") else rank - 1
    return rank + 1 if cls in ("Embedding", "RepeatVector") else rank


def _input_shape(layer: ObjectSpec, weight: Shape, rank: int) -> Shape:
    """An input shape from which a layer builds a first weight of this shape."""
    cls, config = masks.replaced_class(layer.cls.name), layer.config
    if cls == "TimeDistributed" and isinstance(config["layer"], ObjectSpec):
        return (None, *_input_shape(config["layer"], weight, rank - 1))
    if cls == "PReLU":
        return (None, *weight)
    shape: list[int | None] = [None] * rank
    axis, width = flattened(config.get("axis", -1))[0], weight[0] if weight else None
    if "Conv" in cls:
        width = weight[-1] if "Transpose" in cls else (weight[-2] or 1) * config.get("groups", 1)
        if config.get("data_format") == "channels_first":
            axis = 2 if "LSTM" in cls else 1
    if cls != "Embedding" and axis is not None:
        shape[min(axis, rank - 1)] = width
    return tuple(shape)


def complete(model: Any, config: Any, weights: KerasContent) -> dict[ObjectSpec, Shape]:
    """A shape to build each layer from, if the model is a Sequential with no input shape.

    Such a model takes whatever fits its weights. One that lacks only its input's width gets it.
    """
    if not (isinstance(model, ObjectSpec) and model.cls == Name("keras", "Sequential")):
        return {}
    layers = [layer for layer in model.config["layers"] if isinstance(layer, ObjectSpec)]
    first = _first_weights(config, weights)
    if layers and graphs.is_input(layers[0]):
        key = "batch_shape" if "batch_shape" in layers[0].config else "batch_input_shape"
        shape = list(layers[0].config.get(key) or ())
        for scaler in (layer for layer in layers[1:2] if layer.cls.name == "Normalization"):
            axes = [axis for axis in flattened(scaler.config.get("axis")) if axis is not None]
            for axis, size in zip(axes, first.get(scaler.stored_name, ()), strict=False):
                shape[axis] = shape[axis] or size
            layers[0].config[key] = tuple(shape)
        return {}
    # The layers up to the first that says its rank all keep it, or else flatten.
    leading = next((x for x in layers if _input_rank(x) or _output_rank(x, 9) != 9), None)
    rank, found = (leading and _input_rank(leading)) or 2, {}
    for layer in layers:
        rank = _input_rank(layer) or rank
        if layer.stored_name in first:
            found[layer] = _input_shape(layer, first[layer.stored_name], rank)
        rank = _output_rank(layer, rank)
    return found
