"""Keras 2's configs, as its last release and as Keras 3 take them, with the same results.

An argument is dropped only where it changes nothing. Any other that Keras 3 lacks is an error.
"""

import re
from typing import Any

import numpy as np

from kerchive.legacy.config import operations
from kerchive.legacy.config.ir import Name, ObjectSpec, flattened, mapped
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot.records import STAND_INS

# Keras 3 has no such layers. The first three are also gone from Keras 2.
STOOD_IN = (
    "Highway",
    "MaxoutDense",
    "Keras1BatchNormalization",
    "LocallyConnected1D",
    "LocallyConnected2D",
    "RandomHeight",
    "RandomWidth",
)
ACTIVATIONS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax", "swish_f32": "swish"}
# The count comes from a file, which must not be able to fill the memory.
_MOST_BINS = 1 << 20

_KERNELS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_WITHOUT_EFFECT = {
    r"(Depthwise|Separable)Conv\dD": ("groups", *_KERNELS),
    r"Conv\dDTranspose": ("groups",),
    r"SpatialDropout\dD": ("noise_shape", "trainable"),
    r"Embedding": ("input_length", "sparse"),
    r"(LSTM|GRU|SimpleRNN)(Cell)?": ("implementation", "enable_caching_device"),
    r"MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    r"Discretization": ("trainable",),
    r"BatchNormalization": ("fused",),
    r"(String|Integer)Lookup": ("has_input_vocabulary",),
}
_OFF_UNLESS_SET = (
    "dynamic",
    "num_constants",
    "virtual_batch_size",
    "adjustment",
    "robust_masking",
    "softmax_robust_masking",
)
# Names under which some releases wrote their own classes.
_ALIASES = {
    **dict.fromkeys(("BatchNormalizationV1", "BatchNormalizationV2"), "BatchNormalization"),
    **dict.fromkeys(("UnifiedLSTM", "LSTMV1"), "LSTM"),
    **dict.fromkeys(("UnifiedGRU", "GRUV1"), "GRU"),
}


def modern(cls: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and config of a layer of any Keras 2, as its last release takes them."""
    cls = _ALIASES.get(cls) or re.sub(
        r"^((?:Separable|Depthwise)?Conv)olution(?=\dD)|^((?:Global)?MaxPool)(?=\dD)",
        lambda found: found[1] or f"{found[2]}ing",
        cls,
    )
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
    # Which of TensorFlow's generators the process that saved it had chosen.
    config.pop("rng_type", None)
    if cls == "Embedding" and "float" not in str(config.get("dtype")):
        # Early releases gave it the type of its input.
        config.pop("dtype", None)
    for key in ("alpha", "theta", "max_value", "negative_slope", "threshold"):
        if hasattr(config.get(key), "item"):
            config[key] = config[key].item()
    return cls, config


def for_keras3(spec: ObjectSpec, stored: KerasContent) -> ObjectSpec:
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
    elif cls == "Discretization":
        _discretization(config)
    elif cls == "SeparableConv1D" and config.get("padding") == "causal":
        spec.cls = Name(STAND_INS, "Keras2SeparableConv1D")
    elif cls == "LSTM" and config.get("dtype") == "float64":
        # The fused loop of Keras 3 on PyTorch fails on doubles.
        config["use_cudnn"] = False
    elif cls == "RandomCrop":
        spec.cls = Name(STAND_INS, "Keras2RandomCrop")
        config |= {"data_format": "channels_last", "resizes_first": stored.version < (2, 7)}
    elif cls == "ThresholdedReLU":
        spec.cls, config["threshold"] = Name("keras.layers", "ReLU"), config.pop("theta", 1.0)
    elif cls == "MultiHeadAttention" and config.get("value_dim") not in (None, config["key_dim"]):
        # JAX's fused attention needs equal widths. Any dropout avoids it, and this drops nothing.
        config["dropout"] = config.get("dropout") or 1e-12
    elif cls == "BatchNormalization" and isinstance(axis := config.get("axis"), list | tuple):
        config["axis"] = axis[0] if len(axis) == 1 else axis
    elif (
        cls == "UpSampling2D" and stored.is_standalone and config.get("interpolation") == "bilinear"
    ):
        return _old_upsampling(spec)
    inner = config.get("layer") if cls == "Bidirectional" else None
    if isinstance(inner, ObjectSpec) and inner.cls.name == "TimeMajor":
        for key in config.keys() & {"layer", "backward_layer"}:
            config[key] = config[key].config["layer"]
        config["time_major"] = True
    if cls == "Bidirectional" and not config.get("backward_layer"):
        _add_backward_layer(config)
    if config.pop("time_major", False):
        name, config["name"] = config["name"], f"{config['name']}_batch_major"
        wrapper = {"layer": spec, "name": name, "trainable": config.get("trainable", True)}
        return ObjectSpec(Name(STAND_INS, "TimeMajor"), wrapper, spec.stored_name)
    return spec


def _discretization(config: dict[str, Any]) -> None:
    if "int" in str(config.get("dtype")):
        # It was the type of the result, and now the input would be cast to it.
        del config["dtype"]
    if config.get("bin_boundaries") is None and config.get("output_mode", "int") != "int":
        # Their count gives the output's width. The boundaries themselves come with the weights.
        config["bin_boundaries"] = [0.0] * min(config["num_bins"] - 1, _MOST_BINS)


def _add_backward_layer(config: dict[str, Any]) -> None:
    """Keras 2 gave the second layer the opposite direction, where Keras 3 always goes backwards."""
    first = config["layer"]
    if first.config.get("go_backwards"):
        changes = {"go_backwards": False, "name": f"backward_{first.config.get('name', 'layer')}"}
        config["backward_layer"] = _copy(ObjectSpec(first.cls, first.config | changes))


def _copy(value: Any) -> Any:
    if isinstance(value, ObjectSpec):
        return ObjectSpec(value.cls, mapped(_copy, value.config))
    return value


def _old_upsampling(spec: ObjectSpec) -> ObjectSpec:
    config = spec.config
    options = {"factors": list(config["size"]), "data_format": config.get("data_format")}
    found = operations.layer_that_calls("upsample_from_corner", options, config["name"])
    found.stored_name = spec.stored_name
    return found


def initialiser(cls: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    config.pop("dtype", None)
    if {"scale", "mode", "distribution"} <= config.keys():
        config["distribution"] = re.sub("^normal$", "truncated_normal", config["distribution"])
        return "VarianceScaling", config
    return cls.removesuffix("V2"), config


def _array(value: Any) -> Any:
    """A constant, which Keras 2 stored as nested lists, as an array. All else stays as it is."""
    leaves = flattened(value)
    if not (isinstance(value, list) and leaves and all(isinstance(x, int | float) for x in leaves)):
        return value
    array = np.array(value)
    return array.astype({"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype))


def restore_constants(layer: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Turn the constant tensors among a call's arguments back into arrays."""
    if isinstance(args[0], list):
        args[0] = list(map(_array, args[0]))
    is_keras = isinstance(layer, ObjectSpec) and (
        layer.cls.is_keras or layer.cls.module == STAND_INS
    )
    for key, value in kwargs.items():
        # These are lists of tensors.
        if key in ("initial_state", "constants") or (
            key == "mask" and is_keras and layer.cls.name.endswith("Attention")
        ):
            kwargs[key] = list(map(_array, value)) if isinstance(value, list) else value
        elif is_keras or key.endswith("mask"):
            kwargs[key] = _array(value)


def arguments_for_keras3(layer: ObjectSpec, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Rewrite a call's arguments. Keras 2 lists an RNN's first state among its inputs."""
    is_recurrent = re.fullmatch(r".*(RNN|LSTM|GRU)(\dD)?|Bidirectional|TimeMajor", layer.cls.name)
    if is_recurrent and isinstance(args[0], list):
        args[0], *kwargs["initial_state"] = args[0]
    for key in ("training", "attention_mask", "initial_state", "constants"):
        if kwargs.get(key, ...) is None:
            del kwargs[key]
    if layer.cls.name.endswith("Attention") and layer.config.get("causal"):
        kwargs["use_causal_mask"] = True
