"""Input shapes as plain data, and back."""

from typing import Any

import tensorflow as tf


def plain_shapes(shapes: Any) -> Any:
    """A nest of shapes or specs, with tuples in their place."""

    def plain(shape: Any) -> Any:
        if isinstance(shape, tf.TypeSpec):
            shape = shape.shape
        if isinstance(shape, tf.TensorShape):
            return None if shape.rank is None else tuple(shape)
        return shape

    return tf.nest.map_structure(plain, shapes) if tf.nest.is_nested(shapes) else plain(shapes)


def tensor_shapes(shapes: Any) -> Any:
    """A nest from `plain_shapes`, with TensorShapes again."""
    if isinstance(shapes, dict):
        return {key: tensor_shapes(shape) for key, shape in shapes.items()}
    if isinstance(shapes, list | tuple):
        if all(size is None or isinstance(size, int) for size in shapes):
            return tf.TensorShape(shapes)
        return (tuple if isinstance(shapes, tuple) else list)(map(tensor_shapes, shapes))
    return shapes


def shape_from(spec: Any) -> tuple[int | None, ...] | None:
    """The input shape that an InputSpec implies, if it fixes any axis."""
    rank = getattr(spec, "ndim", None) or getattr(spec, "min_ndim", None)
    if not rank or not spec.axes:
        return None
    sizes = {axis % rank: size for axis, size in spec.axes.items()}
    return tuple(sizes.get(axis) for axis in range(rank))
