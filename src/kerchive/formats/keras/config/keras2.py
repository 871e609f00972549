"""Keras 2's configs, as its last release and as Keras 3 take them, with the same results.

An argument is dropped only where it changes nothing. Any other that Keras 3 lacks is an error.
"""

import json
import re
from typing import Any

from kerchive.formats.keras.config.ir import Name, ObjectSpec
from kerchive.snapshot.records import STAND_INS

# Keras 3 has no such layers. The first two are also gone from Keras 2.
STOOD_IN = (
    "Highway",
    "MaxoutDense",
    "LocallyConnected1D",
    "LocallyConnected2D",
    "RandomHeight",
    "RandomWidth",
)
ACTIVATIONS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}

_KERNELS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_WITHOUT_EFFECT = {
    r"(Depthwise|Separable)Conv\dD": ("groups", *_KERNELS),
    r"Conv\dDTranspose": ("groups",),
    r"SpatialDropout\dD": ("noise_shape", "trainable"),
    r"Embedding": ("input_length", "sparse"),
    r"(LSTM|GRU|SimpleRNN)(Cell)?": ("implementation", "enable_caching_device"),
    r"MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    r"Softmax": ("robust_masking",),
    r"Discretization": ("trainable",),
    r"BatchNormalization": ("fused",),
    r"(String|Integer)Lookup": ("has_input_vocabulary",),
}
_OFF_UNLESS_SET = ("dynamic", "num_constants", "virtual_batch_size", "adjustment")


def modern(cls: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and config of a layer of any Keras 2, as its last release takes them."""
    if cls.startswith("CuDNN"):
        cls = cls.removeprefix("CuDNN")
        config |= {"activation": "tanh", "recurrent_activation": "sigmoid"}
        if cls == "GRU":
            config["reset_after"] = True
    elif cls == "SyncBatchNormalization":
        cls, config["synchronized"] = "BatchNormalization", True
    if cls in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    if re.fullmatch(r"(Conv)?(LSTM|GRU)(Cell|\dD)?", cls):
        config.setdefault("recurrent_activation", "hard_sigmoid")
    if re.fullmatch(r"(LSTM|GRU|SimpleRNN)(Cell)?", cls) and not config.get("implementation"):
        config.pop("implementation", None)
    if re.fullmatch(r"(Depthwise|Separable)Conv\dD|Conv\dD(Transpose)?", cls):
        config.pop("rank", None)
    if cls.startswith("Random"):
        config.pop("rng_type", None)
    if cls == "Embedding" and "float" not in str(config.get("dtype")):
        # Early releases gave it the type of its input.
        config.pop("dtype", None)
    for key in ("alpha", "theta", "max_value", "negative_slope", "threshold"):
        if hasattr(config.get(key), "item"):
            config[key] = config[key].item()
    return cls, config


def for_keras3(spec: ObjectSpec, *, resizes_from_corner: bool) -> ObjectSpec:
    """Rewrite one of Keras 2's own layers."""
    cls, config = spec.cls.name, spec.config
    for pattern, keys in _WITHOUT_EFFECT.items():
        if re.fullmatch(pattern, cls):
            for key in keys:
                config.pop(key, None)
    for key in _OFF_UNLESS_SET:
        if not config.get(key):
            config.pop(key, None)
    if cls == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    elif cls == "Discretization" and "int" in str(config.get("dtype")):
        # It was the type of the result, and now the input would be cast to it.
        del config["dtype"]
    elif cls == "ThresholdedReLU":
        spec.cls, config["threshold"] = Name("keras.layers", "ReLU"), config.pop("theta", 1.0)
    elif cls == "MultiHeadAttention" and config.get("value_dim") not in (None, config["key_dim"]):
        # JAX's fused attention needs equal widths. Any dropout avoids it, and this drops nothing.
        config["dropout"] = config.get("dropout") or 1e-12
    elif cls == "BatchNormalization" and isinstance(axis := config.get("axis"), list | tuple):
        config["axis"] = axis[0] if len(axis) == 1 else axis
    elif (
        cls == "UpSampling2D" and resizes_from_corner and config.get("interpolation") == "bilinear"
    ):
        return _old_upsampling(spec)
    inner = config.get("layer") if cls == "Bidirectional" else None
    if isinstance(inner, ObjectSpec) and inner.cls.name == "TimeMajor":
        for key in config.keys() & {"layer", "backward_layer"}:
            config[key] = config[key].config["layer"]
        config["time_major"] = True
    if config.pop("time_major", False):
        name, config["name"] = config["name"], f"{config['name']}_batch_major"
        wrapper = {"layer": spec, "name": name, "trainable": config.get("trainable", True)}
        return ObjectSpec(Name(STAND_INS, "TimeMajor"), wrapper, spec.stored_name)
    return spec


def _old_upsampling(spec: ObjectSpec) -> ObjectSpec:
    config = spec.config
    options = {"factors": list(config["size"]), "data_format": config.get("data_format")}
    call = {"call": "upsample_from_corner", "args": [{"input": 0}], "kwargs": options}
    arguments = {"expression": json.dumps(call), "name": config["name"]}
    return ObjectSpec(Name(STAND_INS, "TensorOperation"), arguments, spec.stored_name)


def initialiser(cls: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    config.pop("dtype", None)
    if {"scale", "mode", "distribution"} <= config.keys():
        config["distribution"] = re.sub("^normal$", "truncated_normal", config["distribution"])
        return "VarianceScaling", config
    return cls.removesuffix("V2"), config


def arguments_for_keras3(layer: ObjectSpec, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Rewrite a call's arguments. Keras 2 lists an RNN's first state among its inputs."""
    is_recurrent = re.fullmatch(r".*(RNN|LSTM|GRU)(\dD)?|Bidirectional|TimeMajor", layer.cls.name)
    if is_recurrent and isinstance(args[0], list):
        args[0], *kwargs["initial_state"] = args[0]
    for key in ("training", "mask", "initial_state", "constants"):
        if kwargs.get(key, ...) is None:
            del kwargs[key]
    if layer.cls.name.endswith("Attention") and layer.config.get("causal"):
        kwargs["use_causal_mask"] = True
