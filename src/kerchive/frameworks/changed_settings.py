"""Find settings that were changed after their object was made, and that a copy would not follow.

A constructor may keep a choice that follows from its arguments. After a later change, the object
goes by the old choice and a copy that is made from its config by the new one.
"""

import contextlib
import functools
import inspect
from typing import Any

from kerchive.frameworks.base.objects import Objects

# Set on a layer that a load made without its constructor, which may give its parts other settings.
FROM_ATTRIBUTES = "_kerchive_from_attributes"
_ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention")
# Where Bidirectional's two layers differ from the one that its config holds.
_OF_EACH_DIRECTION = ("name", "go_backwards", "zero_output_for_mask", "trainable", "dtype")


def obstacle(objects: Objects, obj: Any, *, in_stock_keras: bool = False) -> str | None:
    """Why a copy from the object's config would compute something else. None if it would not.

    Stock Keras makes its copy without the corrections of `in_effect`.
    """
    uncorrected = in_effect(objects, obj) if in_stock_keras else {}
    if (name := _changed(objects, obj) or next(iter(uncorrected), None)) is None:
        return None
    return (
        f"had its {name} changed after it was made, so a copy would compute something else. Undo "
        "that change, or give the value to the constructor"
    )


def in_effect(objects: Objects, obj: Any) -> dict[str, Any]:
    """The settings that an object computes with, where its config now says otherwise."""
    fields = getattr(obj, "__dict__", {})
    if isinstance(obj, objects.keras.losses.Loss):
        given = fields.get("_fn_kwargs", {}).items()
        return {n: v for n, v in given if isinstance(v, int | float) and fields.get(n, v) != v}
    if type(obj).__name__ in _ATTENTION and hasattr(obj, "_dropout_layer"):
        rate = obj._dropout_layer.rate
        return {} if rate == fields.get("_dropout", fields.get("dropout")) else {"dropout": rate}
    return {}


def is_changed(objects: Objects, layer: Any) -> bool:
    """Whether a setting of one of Keras's layers is not what it was made with.

    Keras keeps a layer's arguments only if all are numbers, texts or the like.
    """
    fields, activations = vars(layer), objects.keras.activations
    if not objects.facts(type(layer)).is_keras or (kept := fields.get("_auto_config")) is None:
        return FROM_ATTRIBUTES in fields
    for name, given in (_defaults(type(layer).__init__) | kept.config).items():
        now = fields.get(name)
        if name.endswith("activation") and name in fields:
            # A name of the user's may be known only within a scope that has ended.
            with contextlib.suppress(ValueError):
                if activations.get(now) is not activations.get(given):
                    return True
        elif name != "name" and _differs(given, now):
            return True
    return False


def _differs(given: Any, now: Any) -> bool:
    """Whether a float, a flag or a text has changed. Keras itself rewrites sizes and axes."""
    if isinstance(given, str) and isinstance(now, str):
        return given.lower() != now.lower()
    return isinstance(given, float | bool) and isinstance(now, int | float) and now != given


@functools.cache
def _defaults(constructor: Any) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _changed(objects: Objects, obj: Any) -> str | None:
    keras, fields = objects.keras, getattr(obj, "__dict__", {})
    if not isinstance(obj, keras.layers.Layer) or objects.facts(type(obj)).base in objects.cores:
        return None
    if fields.get("use_bias") is False and getattr(obj, "bias", None) is not None:
        return "use_bias"
    if fields.get("_could_use_gpu_kernel"):
        return _ignored_by_fused_kernel(obj.cell)
    if "_is_causal" in fields and fields["_is_causal"] != (obj.padding == "causal"):
        return "padding"
    if "_channels_first" in fields:
        is_same = fields["_channels_first"] == (obj.data_format == "channels_first")
        return None if is_same else "data_format"
    if isinstance(obj, keras.layers.Resizing) and "_interpolation_method" in fields:
        method = objects.private("utils.image_utils").get_interpolation(obj.interpolation)
        return None if method == fields["_interpolation_method"] else "interpolation"
    if type(obj) is keras.layers.Embedding:
        return "mask_zero" if obj.mask_zero and not obj.supports_masking else None
    if type(obj) is keras.layers.ELU:
        # Keras 3's config is the constructor's arguments.
        return None if abs(obj.get_config().get("alpha", 1.0) - obj.alpha) < 1e-6 else "alpha"
    if isinstance(obj, keras.layers.Bidirectional) and "layer" in objects.every_attribute(obj):
        return _changed_direction(objects, obj)
    if type(obj).__name__ in _ATTENTION:
        parts = (part for part in obj._flatten_layers() if hasattr(part, "activation"))
        gate = getattr(obj, "_gate_dense", None)
        is_linear = all(p.activation is keras.activations.linear for p in parts if p is not gate)
        return None if is_linear else "projection's activation"
    return None


def _ignored_by_fused_kernel(cell: Any) -> str | None:
    """A setting of the cell that Keras 2's GRU and LSTM do not read if they chose that kernel."""
    is_as_fused = {
        "activation": getattr(cell.activation, "__name__", "") == "tanh",
        "recurrent_activation": getattr(cell.recurrent_activation, "__name__", "") == "sigmoid",
        "recurrent_dropout": not cell.recurrent_dropout,
    }
    return next((f"cell.{name}" for name, is_same in is_as_fused.items() if not is_same), None)


def _changed_direction(objects: Objects, both: Any) -> str | None:
    """Keras 2's Bidirectional runs two layers, and its config holds neither as it is now."""
    sides = {"forward_layer": both.forward_layer, "backward_layer": both.backward_layer}
    if not all(objects.facts(type(side)).is_keras for side in sides.values()):
        return None
    stored = dict.fromkeys(sides, both.layer.get_config())
    if (given := vars(both).get("_backward_layer_config")) is not None:
        stored["backward_layer"] = given["config"]
    for side, layer in sides.items():
        config = layer.get_config()
        pairs = [(side, config, stored[side])]
        if "cell" in config and "cell" in stored[side]:
            pairs.append((f"{side}.cell", config["cell"]["config"], stored[side]["cell"]["config"]))
        for path, now, then in pairs:
            for name, value in now.items():
                is_setting = isinstance(value, str | int | float) and name not in _OF_EACH_DIRECTION
                if is_setting and value != then.get(name, value):
                    return f"{path}.{name}"
    return None
