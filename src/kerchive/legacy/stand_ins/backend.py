"""Keras 2's `keras.backend`, which an old Lambda knows as `K`, on any back end.

Each function has its old name, arguments and meaning. `__all__` lists them.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerchive.legacy.stand_ins import layers
from kerchive.legacy.stand_ins.functions import FUNCTIONS as _TF
from kerchive.legacy.stand_ins.sizes import as_tensor as _tensor
from kerchive.legacy.stand_ins.sizes import unboxed as _unboxed

_EPSILON = 1e-7
_KEYWORDS_OF_KERAS1 = {"std": "stddev", "low": "minval", "high": "maxval"}


def _dtype(x: Any) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def _reduction(name: str, *, counts_truths: bool = False) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        x = _tensor(x)
        x = ops.cast(x, "float32") if counts_truths and _dtype(x) == "bool" else x
        return _TF[f"reduce_{name}"](x, axis, keepdims)

    return reduce


def as_indices(x: Any) -> Any:
    """Indices as whole numbers. Keras 3 finds a Lambda's shape with floats for any input."""
    return ops.cast(x, "int32") if ops.is_tensor(x) and "float" in _dtype(x) else x


def _dot(x: Any, y: Any) -> Any:
    """A product over the last axis of `x` and the last but one of `y`."""
    x, y = _tensor(x), _tensor(y)
    return ops.tensordot(x, y, [[len(x.shape) - 1], [max(len(y.shape) - 2, 0)]])


def _batch_dot(x: Any, y: Any, axes: Any = None) -> Any:
    """For each sample, a product over one axis of each. The other axes of `x` come first."""
    ranks = len(x.shape), len(y.shape)
    if axes is None:
        axes = ranks[0] - 1, max(ranks[1] - 2, 1)
    axes = (axes, axes) if isinstance(axes, int) else axes
    first, second = ["z", *"abcdefg"[: ranks[0] - 1]], ["z", *"hijklmn"[: ranks[1] - 1]]
    first[axes[0]] = second[axes[1]] = "y"
    kept = "".join(letter for letter in first + second[1:] if letter != "y")
    found = ops.einsum(f"{''.join(first)},{''.join(second)}->{kept}", x, y)
    return ops.expand_dims(found, 1) if len(kept) == 1 else found


def _clip(x: Any, min_value: Any, max_value: Any) -> Any:
    x = x if max_value is None else _TF["minimum"](x, max_value)
    return x if min_value is None else _TF["maximum"](x, min_value)


def _relu(x: Any, alpha: float = 0.0, max_value: Any = None, threshold: float = 0.0) -> Any:
    return keras.activations.relu(x, alpha, max_value, threshold)


def _switch(condition: Any, then_expression: Any, else_expression: Any) -> Any:
    """A choice whose condition lines up with the first axes, not with the last."""
    choices = [_tensor(x() if callable(x) else x) for x in (then_expression, else_expression)]
    condition = ops.cast(_tensor(condition), "bool")
    while len(condition.shape) < len(choices[0].shape):
        condition = ops.expand_dims(condition, -1)
    return ops.where(condition, *choices)


def _constant(value: Any, dtype: Any = None, shape: Any = None, name: Any = None) -> Any:
    found = _tensor(value, dtype or "float32")
    if shape is None:
        return found
    return _TF["reshape" if len(found.shape) else "broadcast_to"](found, shape)


def _padded(x: Any, padding: Any, data_format: str | None) -> Any:
    is_first = data_format == "channels_first"
    return ops.pad(x, [(0, 0), (0, 0), *padding] if is_first else [(0, 0), *padding, (0, 0)])


def _random(draw: Callable[..., Any], **defaults: float) -> Callable[..., Any]:
    def sample(shape: Any, *args: Any, dtype: Any = None, seed: Any = None, **kwargs: Any) -> Any:
        given = dict(zip([*defaults, "dtype"], args, strict=False))
        given |= {_KEYWORDS_OF_KERAS1.get(key, key): value for key, value in kwargs.items()}
        dtype = given.pop("dtype", dtype)
        values = (defaults | given).values()
        # Keras 3 would repeat one draw for a number as the seed, and Keras 2 did not.
        return draw(tuple(_unboxed(shape)), *values, dtype=dtype or "float32", seed=_seed())

    return sample


def _seed() -> Any:
    """The seed of one draw: None for the global generator, which JAX cannot trace."""
    if keras.backend.backend() != "jax":
        return None
    from jax import ShapeDtypeStruct
    from jax.experimental import io_callback

    def draw() -> Any:
        return np.random.randint(1 << 31, size=2).astype("uint32")

    return io_callback(draw, ShapeDtypeStruct((2,), "uint32"))


def _dropout(x: Any, level: float, noise_shape: Any = None, seed: Any = None) -> Any:
    """Dropout that goes on when the model predicts."""
    return keras.random.dropout(x, level, _unboxed(noise_shape), seed=_seed())


def _bias_add(x: Any, bias: Any, data_format: str | None = None) -> Any:
    if data_format == "channels_first" and len(_tensor(bias).shape) > 1:
        raise NotImplementedError(
            "K.bias_add with channels first has a stand-in for a vector alone."
        )
    return _TF["bias_add"](x, bias, "NC" if data_format == "channels_first" else None)


def _ctc_batch_cost(y_true: Any, y_pred: Any, input_length: Any, label_length: Any) -> Any:
    """The loss of each sample, from probabilities whose last class is the blank."""
    lengths = (ops.cast(ops.reshape(x, (-1,)), "int32") for x in (label_length, input_length))
    blank, logits = y_pred.shape[-1] - 1, ops.log(y_pred + _EPSILON)
    labels = ops.clip(ops.cast(y_true, "int32"), 0, blank)
    return ops.expand_dims(ops.ctc_loss(labels, logits, *lengths, mask_index=blank), 1)


def _resize_images(
    x: Any, height_factor: int, width_factor: int, data_format: str, interpolation: str = "nearest"
) -> Any:
    if interpolation != "nearest":
        raise NotImplementedError("K.resize_images has a stand-in for nearest neighbours alone.")
    rows = 2 if data_format == "channels_first" else 1
    return ops.repeat(ops.repeat(x, height_factor, rows), width_factor, rows + 1)


_AS_IN_TENSORFLOW = (
    "abs cos exp log round sigmoid sign sin softplus softsign square tanh equal not_equal greater "
    "greater_equal less less_equal maximum minimum reshape cast"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _TF[name] for name in _AS_IN_TENSORFLOW.split()},
    **{name: _reduction(name) for name in ("sum", "max", "min", "prod", "logsumexp")},
    "any": lambda x, axis=None, keepdims=False: _TF["reduce_any"](
        ops.cast(x, "bool"), axis, keepdims
    ),
    "all": lambda x, axis=None, keepdims=False: _TF["reduce_all"](
        ops.cast(x, "bool"), axis, keepdims
    ),
    "mean": _reduction("mean", counts_truths=True),
    "var": _reduction("variance", counts_truths=True),
    "std": _reduction("std", counts_truths=True),
    "argmax": lambda x, axis=-1: _TF["argmax"](x, axis),
    "argmin": lambda x, axis=-1: _TF["argmin"](x, axis),
    "cumsum": lambda x, axis=0: _TF["cumsum"](x, axis),
    "cumprod": lambda x, axis=0: _TF["cumprod"](x, axis),
    "sqrt": lambda x: ops.sqrt(_TF["maximum"](x, 0)),
    "pow": lambda x, a: _TF["pow"](x, a),
    "clip": _clip,
    "dot": _dot,
    "batch_dot": _batch_dot,
    "l2_normalize": lambda x, axis=None: _TF["l2_normalize"](x, axis),
    "relu": _relu,
    "elu": lambda x, alpha=1.0: ops.elu(x, alpha),
    "hard_sigmoid": layers.hard_sigmoid,
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "switch": _switch,
    "identity": lambda x, name=None: ops.copy(x),
    "stop_gradient": lambda variables: keras.tree.map_structure(ops.stop_gradient, variables),
    "gather": lambda reference, indices: _TF["gather"](reference, as_indices(indices)),
    "one_hot": lambda indices, num_classes: _TF["one_hot"](as_indices(indices), num_classes),
    "concatenate": lambda tensors, axis=-1: _TF["concat"](tensors, axis),
    "stack": lambda x, axis=0: _TF["stack"](x, axis),
    "expand_dims": lambda x, axis=-1: _TF["expand_dims"](x, axis),
    "squeeze": lambda x, axis: _TF["squeeze"](x, axis),
    "flatten": lambda x: ops.reshape(x, (-1,)),
    "batch_flatten": lambda x: ops.reshape(x, (ops.shape(x)[0], -1)),
    "transpose": lambda x: ops.transpose(x),
    "permute_dimensions": lambda x, pattern: _TF["transpose"](x, pattern),
    "reverse": lambda x, axes: _TF["reverse"](x, axes),
    "repeat": lambda x, n: ops.tile(ops.expand_dims(x, 1), (1, _unboxed(n), 1)),
    "repeat_elements": lambda x, rep, axis: ops.repeat(x, _unboxed(rep), axis),
    "tile": lambda x, n: _TF["tile"](x, n),
    "slice": lambda x, start, size: _TF["slice"](x, start, size),
    "temporal_padding": lambda x, padding=(1, 1): _padded(x, [padding], None),
    "spatial_2d_padding": lambda x, padding=((1, 1),) * 2, data_format=None: _padded(
        x, padding, data_format
    ),
    "spatial_3d_padding": lambda x, padding=((1, 1),) * 3, data_format=None: _padded(
        x, padding, data_format
    ),
    "resize_images": _resize_images,
    "dropout": _dropout,
    "bias_add": _bias_add,
    "ctc_batch_cost": _ctc_batch_cost,
    "constant": _constant,
    "variable": lambda value, dtype=None, name=None: _constant(value, dtype),
    "cast_to_floatx": lambda x: ops.cast(_tensor(x), "float32"),
    "arange": lambda start, stop=None, step=1, dtype="int32": ops.cast(
        _TF["range"](start, stop, step), dtype
    ),
    "eye": lambda size, dtype=None, name=None: ops.eye(size, dtype=dtype or "float32"),
    "zeros": lambda shape, dtype=None, name=None: _TF["zeros"](shape, dtype or "float32"),
    "ones": lambda shape, dtype=None, name=None: _TF["ones"](shape, dtype or "float32"),
    "zeros_like": lambda x, dtype=None, name=None: ops.zeros_like(x, dtype),
    "ones_like": lambda x, dtype=None, name=None: ops.ones_like(x, dtype),
    "random_normal": _random(keras.random.normal, mean=0.0, stddev=1.0),
    "random_uniform": _random(keras.random.uniform, minval=0.0, maxval=1.0),
    "truncated_normal": _random(keras.random.truncated_normal, mean=0.0, stddev=1.0),
    "shape": lambda x: ops.shape(x),
    "int_shape": lambda x: tuple(x.shape),
    "ndim": lambda x: len(x.shape),
    "dtype": _dtype,
    "epsilon": lambda: _EPSILON,
    "floatx": lambda: "float32",
    "backend": lambda: "tensorflow",
    "image_data_format": keras.config.image_data_format,
}
__all__ = sorted(FUNCTIONS)


def __getattr__(name: str) -> Any:
    if name not in FUNCTIONS:
        raise AttributeError(f"Keras 2's K.{name} has no stand-in.")
    return FUNCTIONS[name]
