"""TensorFlow's ways to resize an image other than plain bilinear and nearest, on any back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

Array = NDArray[Any]


def _keys_cubic(x: Array) -> Array:
    near, far = (1.5 * x - 2.5) * x**2 + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, far)


def _mitchell_cubic(x: Array) -> Array:
    near, far = (7 / 6 * x - 2) * x**2 + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return np.where(x < 1, near, far)


# For each method: how far a pixel counts, and its weight by its distance.
_KERNELS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _keys_cubic),
    "mitchellcubic": (2, _mitchell_cubic),
    "gaussian": (1.5, lambda x: np.exp(-2 * x**2)),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
}


def _weights(old: int, new: int, method: str, antialias: bool) -> Array:
    """The share of each old pixel, across the columns, in each new one."""
    # In TensorFlow's precision, as that decides whether a pixel at the kernel's edge counts.
    pixels, places = np.arange(old, dtype="float32"), np.arange(new, dtype="float32")[:, None]
    step = np.float32(old) / np.float32(new)
    if method == "area":
        overlap = np.minimum(pixels + 1, (places + 1) * step) - np.maximum(pixels, places * step)
        found = overlap.clip(0)
    else:
        if method == "bicubic" and not antialias:
            # It reads these weights from a table, with 1024 entries from one pixel to the next.
            centres = np.rint(((places + 0.5) * step - 0.5) * 1024) / 1024 + 0.5
        else:
            step = 1 / (np.float32(new) / np.float32(old))
            centres = (places + 0.5) * step
        radius, kernel = _KERNELS[method]
        distances = np.abs(pixels + 0.5 - centres) * (1 / np.maximum(step, 1) if antialias else 1)
        found = np.where(distances < radius, kernel(distances), 0)
    return np.asarray(found / found.sum(1, keepdims=True), "float32")


def resampled(x: Any, axis: int, size: int, method: str, antialias: bool) -> Any:
    """An image resized along one axis, which counts from the end."""
    weights = _weights(x.shape[axis], size, method, antialias)
    # Few pixels count in each new one, so it is a sum over those.
    counts = weights != 0
    sources = np.argsort(~counts, axis=1, kind="stable")[:, : counts.sum(1).max()]
    shares = np.take_along_axis(weights, sources, 1)
    x, shape = ops.cast(x, "float32"), (-1, *[1] * (-1 - axis))
    return sum(
        ops.multiply(ops.take(x, source.astype("int32"), axis), share.reshape(shape))
        for source, share in zip(sources.T.copy(), shares.T.copy(), strict=True)
    )
