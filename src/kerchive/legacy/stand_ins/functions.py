"""TensorFlow's functions in `keras.ops`, under TensorFlow's names for them and their arguments."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from kerchive.legacy.stand_ins import images, signals
from kerchive.legacy.stand_ins.sizes import as_tensor, index_of, is_plain, unboxed

Function = Callable[..., Any]


def _alike(*values: Any) -> list[Any]:
    """The values as tensors, with the constants in the dtype of the first real tensor."""
    real = (value for value in values if not (is_plain(value) or isinstance(value, list)))
    dtype = next((keras.backend.standardize_dtype(value.dtype) for value in real), None)
    return [as_tensor(value, dtype) for value in values]


def _unary(function: Function) -> Function:
    return lambda x: function(as_tensor(x))


def _binary(function: Function) -> Function:
    return lambda x, y: function(*_alike(x, y))


def _axes(axis: Any) -> Any:
    axis = unboxed(axis)
    return tuple(axis) if isinstance(axis, list) else axis


def _squeeze(x: Any, axis: Any = None) -> Any:
    if axis is None and in_symbolic_scope():
        # Keras needs the rank, so a size that is not known yet counts as more than 1.
        axis = [n for n, size in enumerate(x.shape) if size == 1]
    return ops.squeeze(x, _axes(axis))


def _reduction(function: Function) -> Function:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        x, axes = as_tensor(x), _axes(axis)
        if axes == ():
            # The back ends disagree about this. In TensorFlow, each item is reduced by itself.
            x, axes, keepdims = ops.expand_dims(x, -1), -1, False
        found = function(x, axes, bool(keepdims))
        # TensorFlow keeps the type of integers, even for their mean.
        return ops.cast(found, x.dtype) if keras.backend.is_int_dtype(x.dtype) else found

    return reduce


def _extreme(function: Function) -> Function:
    def find(x: Any, axis: Any = None, output_type: str = "int64") -> Any:
        found = function(x, unboxed(axis) or 0)
        return found if keras.backend.backend() == "jax" else ops.cast(found, output_type)

    return find


def _getitem(x: Any, slice_spec: Any) -> Any:
    spec = unboxed(index_of(slice_spec))
    spec, x = spec if isinstance(spec, tuple) else (spec,), as_tensor(x)
    if keras.backend.backend() != "torch":
        return x[spec]
    # PyTorch takes no negative step.
    real, axis, plain = sum(s is not None and s is not ... for s in spec), 0, []
    for part in spec:
        if isinstance(part, slice) and (part.step or 1) < 0:
            x = ops.take(x, np.arange(x.shape[axis])[part].copy(), axis)
            part = slice(None)
        plain.append(part)
        axis += len(x.shape) - real if part is ... else part is not None
    return x[tuple(plain)]


def _slice(x: Any, begin: Any, size: Any) -> Any:
    pairs = zip(unboxed(begin), unboxed(size), strict=True)
    return x[tuple(slice(b, None if isinstance(n, int) and n < 0 else b + n) for b, n in pairs)]


def _split(x: Any, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    sizes, axis = unboxed(num_or_size_splits), unboxed(axis)
    if isinstance(sizes, list):
        sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
        sizes = list(itertools.accumulate(sizes))[:-1]
    return list(ops.split(x, sizes, axis))


def _conjugate(x: Any, is_wanted: Any = True) -> Any:
    is_complex = keras.backend.standardize_dtype(x.dtype).startswith("complex")
    return ops.conj(x) if is_wanted and is_complex else x


def _squared_size(x: Any) -> Any:
    return x * _conjugate(x)


def _matmul(a: Any, b: Any, **flags: Any) -> Any:
    a, b = _alike(a, b)
    a, b = _conjugate(a, flags.get("adjoint_a")), _conjugate(b, flags.get("adjoint_b"))
    a = ops.swapaxes(a, -1, -2) if flags.get("transpose_a") or flags.get("adjoint_a") else a
    b = ops.swapaxes(b, -1, -2) if flags.get("transpose_b") or flags.get("adjoint_b") else b
    return ops.matmul(a, b)


def _gather(x: Any, indices: Any, axis: Any = None, batch_dims: int = 0, **_: Any) -> Any:
    x, indices = as_tensor(x), as_tensor(indices)
    axis = (batch_dims if axis is None else unboxed(axis)) % len(x.shape)
    if not batch_dims:
        return ops.take(x, indices, axis)
    if axis != batch_dims:
        raise NotImplementedError("gather with batch_dims and a later axis")
    rest = tuple(x.shape[axis + 1 :])
    rows = ops.reshape(indices, (*ops.shape(indices)[:axis], -1, *[1] * len(rest)))
    return ops.reshape(ops.take_along_axis(x, rows, axis), (*ops.shape(indices), *rest))


def _pad(x: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Any:
    sides = unboxed(paddings)
    # Any mode has the same shape, and JAX cannot mirror along an axis of an unknown size.
    if mode.upper() == "CONSTANT" or in_symbolic_scope():
        return ops.pad(x, sides, constant_values=unboxed(constant_values))
    if keras.backend.backend() != "torch":
        return ops.pad(x, sides, mode.lower())
    # PyTorch mirrors only the last axes, and never their edges.
    for axis, side in enumerate(sides):
        if any(side):
            x = ops.take(x, np.pad(np.arange(x.shape[axis]), side, mode.lower()), axis)  # type: ignore[call-overload]
    return x


def _cumulative(function: Function, neutral: int) -> Function:
    def run(x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Any:
        axis = unboxed(axis) % len(x.shape)
        x = ops.flip(x, axis) if reverse else x
        if exclusive:
            sides = [(int(n == axis), 0) for n in range(len(x.shape))]
            x = ops.pad(x[(slice(None),) * axis + (slice(-1),)], sides, constant_values=neutral)
        return ops.flip(function(x, axis), axis) if reverse else function(x, axis)

    return run


def _norm(x: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Any:
    options = {"axis": _axes(axis), "keepdims": bool(keepdims)}
    if ord not in ("euclidean", "fro") and isinstance(options["axis"], tuple):
        return ops.norm(x, ord, **options)
    if ord == np.inf:
        return ops.max(ops.abs(x), **options)
    power = 2 if isinstance(ord, str) else ord
    return ops.sum(ops.abs(x) ** power, **options) ** (1 / power)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    total = ops.sum(ops.square(ops.abs(x)), _axes(axis), keepdims=True)
    return ops.multiply(x, ops.rsqrt(ops.maximum(total, epsilon)))


def _one_hot(
    x: Any,
    depth: int,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
) -> Any:
    hot = ops.one_hot(x, unboxed(depth), -1 if axis is None else axis, dtype or "float32")
    on, off = 1 if on_value is None else on_value, off_value or 0
    return hot * (on - off) + off


def _bias_add(x: Any, bias: Any, data_format: str | None = None) -> Any:
    x, bias = _alike(x, bias)
    is_first = (data_format or "").startswith("NC")
    return x + (ops.reshape(bias, (-1, *[1] * (len(x.shape) - 2))) if is_first else bias)


def _range(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Any:
    start, limit, delta = unboxed((0, start, delta) if limit is None else (start, limit, delta))
    is_whole = not any(isinstance(bound, float) for bound in (start, limit, delta))
    return ops.arange(start, limit, delta, dtype or ("int32" if is_whole else "float32"))


def _filled(value: int) -> Function:
    return lambda shape, dtype="float32", **_: ops.full(_shape(shape), value, dtype)


def _shape(shape: Any) -> Any:
    shape = unboxed(shape)
    return tuple(shape) if isinstance(shape, list | tuple) else (shape,)


def _reshape(x: Any, shape: Any) -> Any:
    x, sizes = as_tensor(x), _shape(shape)
    try:
        return ops.reshape(x, sizes)
    except Exception:  # Each back end has errors of its own.
        if not in_symbolic_scope():
            raise
    # To infer shapes, Keras gives all unknown sizes one value: the batch's, and its multiples too.
    return ops.zeros([x.shape[0] if size == -1 else size for size in sizes], x.dtype)


def _cast(x: Any, dtype: Any) -> Any:
    """As in TensorFlow, a tensor of that dtype comes back itself, and so keeps its mask."""
    x, standard = as_tensor(x), keras.backend.standardize_dtype
    return x if standard(x.dtype) == standard(dtype) else ops.cast(x, dtype)


def _top_k(x: Any, k: int = 1, sorted: bool = True, **_: Any) -> Any:
    return list(ops.top_k(x, unboxed(k)))


_SAME_UNARY = (
    "abs ceil cos cosh erf exp expm1 floor log log1p log_sigmoid logical_not negative reciprocal "
    "round rsqrt sigmoid sign sin sinh softplus softsign sqrt square tan tanh relu relu6 elu selu "
    "stop_gradient"
)
_SAME_BINARY = (
    "add subtract multiply divide divide_no_nan maximum minimum equal not_equal greater less "
    "greater_equal less_equal logical_and logical_or logical_xor"
)
_UNARY = {name: f"arc{name[1:]}" for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")}
_UNARY |= {"is_nan": "isnan", "is_inf": "isinf", "is_finite": "isfinite", "rint": "round"}
_UNARY |= {name: name for name in _SAME_UNARY.split()}
_BINARY = {"truediv": "divide", "realdiv": "divide", "pow": "power", "eq": "equal"}
_BINARY |= {"floordiv": "floor_divide", "floor_div": "floor_divide", "ne": "not_equal"}
_BINARY |= {"floormod": "mod", "mod": "mod"} | {name: name for name in _SAME_BINARY.split()}
_REDUCTIONS = {name: name for name in ("sum", "mean", "max", "min", "prod", "all", "any", "std")}
_REDUCTIONS |= {"variance": "var", "logsumexp": "logsumexp"}

FUNCTIONS: dict[str, Function] = {
    **{name: _unary(getattr(ops, ours)) for name, ours in _UNARY.items()},
    **{name: _binary(getattr(ops, ours)) for name, ours in _BINARY.items()},
    **{f"reduce_{name}": _reduction(getattr(ops, ours)) for name, ours in _REDUCTIONS.items()},
    **dict.fromkeys(("silu", "swish"), lambda x, beta=1.0: x * ops.sigmoid(beta * x)),
    **dict.fromkeys(("identity", "ensure_shape"), lambda x, shape=None: as_tensor(x)),
    "argmax": _extreme(ops.argmax),
    "argmin": _extreme(ops.argmin),
    "cumsum": _cumulative(ops.cumsum, 0),
    "cumprod": _cumulative(ops.cumprod, 1),
    "getitem": _getitem,
    "slice": _slice,
    "split": _split,
    "gather": _gather,
    "pad": _pad,
    "matmul": _matmul,
    "norm": _norm,
    "l2_normalize": _l2_normalize,
    "one_hot": _one_hot,
    "bias_add": _bias_add,
    "range": _range,
    "top_k": _top_k,
    "zeros": _filled(0),
    "ones": _filled(1),
    **images.FUNCTIONS,
    **signals.FUNCTIONS,
    "atan2": lambda y, x: ops.arctan2(*_alike(y, x)),
    "squared_difference": _binary(lambda x, y: _squared_size(x - y)),
    "scalar_mul": lambda scalar, x: ops.multiply(*_alike(scalar, x)),
    "add_n": lambda inputs: functools.reduce(ops.add, _alike(*inputs)),
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "log_softmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
    "moments": lambda x, axes, shift=None, keepdims=False: [
        function(x, _axes(axes), bool(keepdims)) for function in (ops.mean, ops.var)
    ],
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.minimum(
        *_alike(ops.maximum(*_alike(x, clip_value_min)), clip_value_max)
    ),
    "where": lambda condition, x, y: ops.where(condition, *_alike(x, y)),
    "cast": _cast,
    "convert_to_tensor": lambda x, dtype=None, **_: as_tensor(x, dtype),
    "zeros_like": lambda x, dtype=None, **_: ops.zeros_like(x, dtype),
    "ones_like": lambda x, dtype=None, **_: ops.ones_like(x, dtype),
    "fill": lambda dims, value, **_: ops.broadcast_to(as_tensor(value), _shape(dims)),
    "reshape": _reshape,
    "broadcast_to": lambda x, shape: ops.broadcast_to(as_tensor(x), _shape(shape)),
    "tile": lambda x, multiples: ops.tile(as_tensor(x), _shape(multiples)),
    "repeat": lambda x, repeats, axis=None: ops.repeat(as_tensor(x), unboxed(repeats), axis),
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(
        _conjugate(as_tensor(x), conjugate), _axes(perm)
    ),
    "matrix_transpose": lambda x, conjugate=False: ops.swapaxes(
        _conjugate(as_tensor(x), conjugate), -1, -2
    ),
    "expand_dims": lambda x, axis: ops.expand_dims(as_tensor(x), _axes(axis)),
    "squeeze": _squeeze,
    "concat": lambda values, axis: ops.concatenate(_alike(*values), unboxed(axis)),
    "stack": lambda values, axis=0: ops.stack(_alike(*values), axis),
    "unstack": lambda x, num=None, axis=0: list(ops.unstack(x, num, axis)),
    "reverse": lambda x, axis: ops.flip(x, _axes(axis)),
    "roll": lambda x, shift, axis: ops.roll(x, _axes(shift), _axes(axis)),
    "sort": lambda x, axis=-1, direction="ASCENDING": (
        ops.sort(x, axis) if direction == "ASCENDING" else ops.flip(ops.sort(x, axis), axis)
    ),
    "tensordot": lambda a, b, axes: ops.tensordot(*_alike(a, b), unboxed(axes)),
    "einsum": lambda equation, inputs: ops.einsum(equation, *_alike(*inputs)),
    "band_part": lambda x, num_lower, num_upper: ops.triu(
        x if num_upper < 0 else ops.tril(x, num_upper),
        -(x.shape[-2] if num_lower < 0 else num_lower),
    ),
}
