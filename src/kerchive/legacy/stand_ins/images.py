"""TensorFlow's functions on images."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from kerchive.legacy.stand_ins.resampling import resampled
from kerchive.legacy.stand_ins.sizes import as_tensor, unboxed

_LUMINANCE = np.array([0.2989, 0.5870, 0.1140])


def _of_size(x: Any, axis: int, size: Any, dtype: Any) -> Any:
    """Zeros in the shape of a resized image. JAX computes nothing with an unknown size."""
    shape = list(x.shape)
    shape[axis] = size
    return ops.zeros(shape, dtype)


def _resized_along(
    x: Any, axis: int, size: Any, *, is_nearest: bool, align_corners: bool, is_centred: bool
) -> Any:
    """An image resized along one axis, with samples where TensorFlow takes them."""
    if in_symbolic_scope() and keras.backend.backend() == "jax":
        return _of_size(x, axis, size, x.dtype if is_nearest else "float32")
    old = ops.shape(x)[axis]
    lengths = [ops.cast(as_tensor(n), "float32") - int(align_corners) for n in (old, size)]
    places = ops.cast(ops.arange(size), "float32") + 0.5 * is_centred
    places = places * (lengths[0] / ops.maximum(lengths[1], 1.0))

    def at(indices: Any) -> Any:
        return ops.take(x, ops.clip(ops.cast(indices, "int32"), 0, old - 1), axis)

    if is_nearest:
        return at(ops.floor(places + 0.5 * align_corners))
    places = places - 0.5 * is_centred
    below = ops.floor(places)
    share = ops.reshape(places - below, (-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape))))
    first, second = (ops.cast(at(indices), "float32") for indices in (below, below + 1))
    return first + (second - first) * share


def _resizing(is_nearest: bool) -> Callable[..., Any]:
    def resize(
        x: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Any:
        options = {"align_corners": align_corners, "is_centred": half_pixel_centers}
        for axis, length in zip((-3, -2), unboxed(size), strict=True):
            x = _resized_along(x, axis, length, is_nearest=is_nearest, **options)
        return x

    return resize


def resize(
    x: Any,
    size: Any,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Any:
    """`tf.image.resize`."""
    size = unboxed(size)
    if keras.backend.backend() == "tensorflow":
        # Only there can an image's size be unknown.
        import tensorflow as tf

        return tf.image.resize(x, size, method, preserve_aspect_ratio, antialias)
    if preserve_aspect_ratio:
        old = np.array(x.shape[-3:-1], "float32")
        size = np.rint(old * (np.array(size, "float32") / old).min()).astype(int).tolist()
    if method == "nearest" or (method == "bilinear" and not antialias):
        return _resizing(method == "nearest")(x, size, half_pixel_centers=True)
    for axis, length in zip((-3, -2), size, strict=True):
        if in_symbolic_scope():
            x = _of_size(x, axis, length, "float32")
        else:
            x = resampled(x, axis, length, method, antialias)
    return x


def _to_grey(x: Any) -> Any:
    if not keras.backend.is_float_dtype(x.dtype):
        raise NotImplementedError("rgb_to_grayscale has a stand-in for floats alone")
    return ops.sum(x * as_tensor(_LUMINANCE), -1, keepdims=True)


def _upsample_from_corner(x: Any, factors: list[int], data_format: str | None) -> Any:
    """UpSampling2D on TensorFlow 1, whose samples did not lie at the pixels' centres."""
    axes = (2, 3) if data_format == "channels_first" else (1, 2)
    for axis, factor in zip(axes, factors, strict=True):
        size = ops.shape(x)[axis] * factor
        x = _resized_along(x, axis, size, is_nearest=False, align_corners=False, is_centred=False)
    return x


def _blocks(to_space: bool) -> Callable[..., Any]:
    def move(x: Any, block_size: int, data_format: str = "NHWC") -> Any:
        x, n = ops.transpose(x, (0, 2, 3, 1)) if data_format == "NCHW" else x, block_size
        batch, height, width, depth = ops.shape(x)
        if to_space:
            parts, whole = (
                (height, width, n, n, depth // n**2),
                (height * n, width * n, depth // n**2),
            )
        else:
            parts, whole = (
                (height // n, n, width // n, n, depth),
                (height // n, width // n, depth * n**2),
            )
        x = ops.transpose(ops.reshape(x, (batch, *parts)), (0, 1, 3, 2, 4, 5))
        x = ops.reshape(x, (batch, *whole))
        return ops.transpose(x, (0, 3, 1, 2)) if data_format == "NCHW" else x

    return move


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "resize": resize,
    "resize_bilinear": _resizing(is_nearest=False),
    "resize_nearest_neighbor": _resizing(is_nearest=True),
    "upsample_from_corner": _upsample_from_corner,
    "depth_to_space": _blocks(to_space=True),
    "space_to_depth": _blocks(to_space=False),
    "flip_left_right": lambda x: ops.flip(x, -2),
    "flip_up_down": lambda x: ops.flip(x, -3),
    "rgb_to_grayscale": _to_grey,
    "image.transpose": lambda x: ops.swapaxes(x, -3, -2),
}
