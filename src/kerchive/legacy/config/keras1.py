"""Keras 1's configs, as Keras 2 would have written them."""

import re
from typing import Any

_ARGUMENTS = {
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "inner_activation": "recurrent_activation",
    "bias": "use_bias",
    "border_mode": "padding",
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "pool_length": "pool_size",
    "length": "size",
    "atrous_rate": "dilation_rate",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "p": "rate",
    "sigma": "stddev",
    "beta_init": "beta_initializer",
    "gamma_init": "gamma_initializer",
    **dict.fromkeys(("subsample", "subsample_length", "stride"), "strides"),
    **{
        f"{old}_{kind}": f"{new}_{kind}"
        for old, new in (("W", "kernel"), ("U", "recurrent"), ("b", "bias"))
        for kind in ("regularizer", "constraint")
    },
}
_KERNEL_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_INITIALISERS = {
    "zero": "zeros",
    "one": "ones",
    "uniform": "random_uniform",
    "normal": "random_normal",
}
_CLASSES = {"TimeDistributedDense": "Dense", "Deconvolution2D": "Conv2DTranspose"}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
# Keras 2.0 and 2.1 still wrote these as Keras 1 did.
SURVIVORS = ("Merge", "Highway", "MaxoutDense")


def _penalty(found: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in found.items() if key != "name"}
    if found["name"].endswith("Regularizer") and config.keys() <= {"l1", "l2"}:
        return {"class_name": "L1L2", "config": config}
    if "m" in config:
        config["max_value"] = config.pop("m")
    return {"class_name": found["name"], "config": config}


def _merge(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    mode, common = config.get("mode"), {"name": config["name"]}
    if mode == "concat":
        return "Concatenate", common | {"axis": config.get("concat_axis", -1)}
    if mode in ("dot", "cos"):
        return "Dot", common | {"axes": config.get("dot_axes", -1), "normalize": mode == "cos"}
    if isinstance(mode, str) and mode in _MERGES:
        return _MERGES[mode], common
    function = {"function": mode, "function_type": config.get("mode_type")}
    return "Lambda", common | function | {"arguments": config.get("arguments") or {}}


def layer(cls: str, old: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A layer's class and config in Keras 2."""
    if cls == "Merge":
        return _merge(old)
    cls = _CLASSES.get(cls) or re.sub(r"^(?:Atrous)?(Separable)?Convolution", r"\1Conv", cls)
    config = {_ARGUMENTS.get(key, key): value for key, value in old.items()}
    for key, value in config.items():
        if key.endswith("_initializer") and isinstance(value, str):
            config[key] = _INITIALISERS.get(value, value)
        elif key.endswith(("_regularizer", "_constraint")) and "name" in (value or ()):
            config[key] = _penalty(value)
    if sizes := [config.pop(key) for key in _KERNEL_SIZES if key in config]:
        config["kernel_size"] = sizes
    if "dim_ordering" in config:
        is_first = config.pop("dim_ordering") == "th"
        config["data_format"] = "channels_first" if is_first else "channels_last"
    for key in ("consume_less", "input_length"):
        config.pop(key, None)
    if "forget_bias_init" in config:
        config["unit_forget_bias"] = config.pop("forget_bias_init") == "one"
    if cls in ("Embedding", "PReLU"):
        # Keras 2 dropped the embedding's own dropout too.
        config.pop("dropout", None)
        stem = "embeddings" if cls == "Embedding" else "alpha"
        return cls, {re.sub("^kernel", stem, key): value for key, value in config.items()}
    config.pop("input_dim", None)
    if "output_dim" in config:
        config["units"] = config.pop("output_dim")
    if cls == "BatchNormalization" and config.get("mode"):
        cls = "Keras1BatchNormalization"
    elif cls == "BatchNormalization":
        config.pop("mode", None)
    elif cls == "ZeroPadding2D" and len(sides := config.get("padding", ())) == 4:
        config["padding"] = [sides[:2], sides[2:]]
    elif cls == "SeparableConv2D":
        config["depthwise_initializer"] = config.pop("kernel_initializer", "glorot_uniform")
    elif cls == "Conv2DTranspose":
        config.pop("output_shape", None)
    elif cls == "Highway":
        config.pop("transform_bias", None)
    return cls, config
