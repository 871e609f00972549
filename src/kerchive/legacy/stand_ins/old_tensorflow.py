"""What a Lambda knows as `tf`, on any back end. `introspection/formulas/names.py` lists its names.

A call in a Lambda is as its author wrote it, while that of an op layer has been tidied by Keras.
"""

import collections
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerchive.introspection.formulas import names
from kerchive.legacy.stand_ins import backend, expressions, sizes
from kerchive.legacy.stand_ins.functions import FUNCTIONS as _OF_OP_LAYERS
from kerchive.legacy.stand_ins.sizes import as_tensor, unboxed

Function = Callable[..., Any]

_OLD_KEYWORDS = {"keep_dims": "keepdims", "reduction_indices": "axis", "squeeze_dims": "axis"}
_OLD_KEYWORDS |= {"dim": "axis", "dimension": "axis", "dims": "axis"}
# TensorFlow's names for the first argument, which the stand-ins call `x`.
_FIRST = (
    *("input", "input_", "input_tensor", "tensor", "images", "image", "logits", "features"),
    *("value", "t", "a", "indices", "signals", "signal"),
)
_TopK = collections.namedtuple("_TopK", ["values", "indices"])


def _as_written(name: str) -> Function:
    """The function of an op layer, for arguments under any of their names."""

    def call(*args: Any, **given: Any) -> Any:
        renamed = {} if name == "fill" else _OLD_KEYWORDS
        kwargs = {renamed.get(key, key): value for key, value in given.items() if key != "name"}
        if not args:
            own, *_ = inspect.signature(_OF_OP_LAYERS.get(name, ops.shape)).parameters
            first = next((key for key in (own, *_FIRST) if key in kwargs), own)
            args = (kwargs.pop(first),)
        if name in ("shape", "size"):
            kwargs.pop("out_type", None)
        return expressions.apply(name, list(args[:1] if name == "shape" else args), kwargs)

    return call


def _cast(x: Any, dtype: Any, name: Any = None) -> Any:
    return expressions.apply("cast", [x], {"dtype": keras.backend.standardize_dtype(dtype)})


def _constant(value: Any, dtype: Any = None, shape: Any = None, name: Any = None) -> Any:
    """Numbers stay an array, as they may be sizes or paddings."""
    found = np.asarray(value, dtype and keras.backend.standardize_dtype(dtype))
    if found.dtype.kind not in "biuf":
        raise NotImplementedError("tf.constant has a stand-in for numbers alone.")
    if shape is None:
        return found
    return FUNCTIONS["reshape" if found.ndim else "broadcast_to"](found, shape)


def _is_whole(x: Any) -> bool:
    is_size = sizes.is_plain(x) and not sizes.is_known(x)
    return is_size or isinstance(x, int) or "int" in str(getattr(x, "dtype", ""))


def _div(x: Any, y: Any, name: Any = None) -> Any:
    """Python 2's division, which rounds down for whole numbers."""
    is_whole = _is_whole(x) and _is_whole(y)
    if ops.is_tensor(x) or ops.is_tensor(y):
        return _OF_OP_LAYERS["floordiv" if is_whole else "truediv"](x, y)
    return x // y if is_whole else x / y


def _gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    axis: Any = None,
    batch_dims: int = 0,
    name: Any = None,
) -> Any:
    options = {"axis": axis, "batch_dims": batch_dims}
    return expressions.apply("gather", [params, backend.as_indices(indices)], options)


def _resize_images(
    images: Any, size: Any, method: Any = "bilinear", align_corners: bool = False, name: Any = None
) -> Any:
    """TensorFlow 1's resizing, whose samples do not lie at the pixels' centres."""
    if method in (0, "bilinear"):
        return _OF_OP_LAYERS["resize_bilinear"](images, size, align_corners)
    if method in (1, "nearest"):
        return _OF_OP_LAYERS["resize_nearest_neighbor"](images, size, align_corners)
    if method in (3, "area") and not align_corners:
        # This way alone is the same in TensorFlow 2.
        return _OF_OP_LAYERS["resize"](images, size, "area")
    raise NotImplementedError(
        "tf.image.resize_images has no stand-in for bicubic, or for area with align_corners."
    )


def _lrn(
    input: Any,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    name: Any = None,
) -> Any:
    """Divide each channel by the squares of its neighbours."""
    channels = np.arange(input.shape[-1])
    is_near = ops.abs(ops.subtract(channels[:, None], channels)) <= depth_radius
    total = ops.matmul(ops.square(input), ops.cast(is_near, input.dtype))
    return input / ops.power(bias + alpha * total, beta)


def _standardized(image: Any) -> Any:
    image, axes = ops.cast(image, "float32"), (-3, -2, -1)
    count = ops.sum(ops.ones_like(image), axes, keepdims=True)
    spread = ops.maximum(ops.std(image, axes, keepdims=True), ops.rsqrt(count))
    return (image - ops.mean(image, axes, keepdims=True)) / spread


def _random(name: str, **defaults: Any) -> Function:
    def draw(shape: Any, *args: Any, **kwargs: Any) -> Any:
        order = (*defaults, "dtype", "seed")
        given = defaults | dict(zip(order, args, strict=False)) | kwargs
        given = {key: value for key, value in given.items() if key != "name" and value is not None}
        return backend.FUNCTIONS[name](shape, **given)

    return draw


_OWN: dict[str, Function] = {
    **dict.fromkeys(("lrn", "local_response_normalization"), _lrn),
    **dict.fromkeys(("normal", "random_normal"), _random("random_normal", mean=0, stddev=1)),
    **dict.fromkeys(("uniform", "random_uniform"), _random("random_uniform", minval=0, maxval=1)),
    "truncated_normal": _random("truncated_normal", mean=0, stddev=1),
    "cast": _cast,
    "to_float": functools.partial(_cast, dtype="float32"),
    "to_int32": functools.partial(_cast, dtype="int32"),
    "constant": _constant,
    "div": _div,
    "gather": _gather,
    "resize_images": _resize_images,
    "per_image_standardization": _standardized,
    "grayscale_to_rgb": lambda images, name=None: ops.repeat(images, 3, -1),
    "einsum": lambda equation, *inputs, name=None: _OF_OP_LAYERS["einsum"](equation, inputs),
    "eye": lambda num_rows, num_columns=None, *, dtype="float32", name=None: ops.eye(
        unboxed(num_rows), unboxed(num_columns), dtype=dtype
    ),
    "one_hot": lambda indices, *args, **kwargs: _as_written("one_hot")(
        backend.as_indices(as_tensor(indices)), *args, **kwargs
    ),
    "top_k": lambda *args, **kwargs: _TopK(*_as_written("top_k")(*args, **kwargs)),
}
FUNCTIONS = {name: _as_written(name) for name in expressions.NAMES if "." not in name} | _OWN


def _member(name: str) -> Any:
    """The stand-in of what has a full name. A dtype or a way to resize is its name."""
    last = name.rpartition(".")[2]
    if name in names.FUNCTIONS:
        return FUNCTIONS[last]
    return None if last == "newaxis" else last.lower().removesuffix("_neighbor")


@functools.cache
def _module(name: str) -> types.ModuleType:
    """The stand-in of one of TensorFlow's modules, with the modules that are inside it."""
    module = types.ModuleType(__name__ + name.removeprefix("tensorflow"))
    for listed in names.FUNCTIONS | names.CONSTANTS:
        if listed.startswith(f"{name}."):
            step, dot, _ = listed.removeprefix(f"{name}.").partition(".")
            setattr(module, step, _module(f"{name}.{step}") if dot else _member(listed))
    return module


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_module("tensorflow"), name):
        raise AttributeError(f"tf.{name} has no stand-in.")
    return getattr(_module("tensorflow"), name)
