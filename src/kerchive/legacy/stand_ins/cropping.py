"""Keras 2's RandomCrop. When it predicts, Keras 3's returns its input as it is."""

from typing import Any

import keras
from keras import ops

from kerchive.legacy.stand_ins.images import resize

_AXES = (-3, -2)


def _smaller(left: Any, right: Any) -> Any:
    """The smaller of two sizes. Only TensorFlow may give one as a tensor."""
    are_known = isinstance(left, int) and isinstance(right, int)
    return min(left, right) if are_known else ops.minimum(left, right)


def _cut(images: Any, starts: list[Any], sizes: list[Any]) -> Any:
    for axis, start, size in zip(_AXES, starts, sizes, strict=True):
        images = ops.take(images, ops.arange(size, dtype="int32") + start, axis)
    return images


def _centre(images: Any, sizes: list[Any]) -> Any:
    shape = ops.shape(images)
    starts = [(shape[axis] - size) // 2 for axis, size in zip(_AXES, sizes, strict=True)]
    return _cut(images, starts, sizes)


def with_proportions(images: Any, sizes: list[int]) -> Any:
    """The largest part in the centre of the images that has the proportions of `sizes`."""
    height, width = ops.shape(images)[-3:-1]
    part = [
        _smaller(height, width * sizes[0] // sizes[1]),
        _smaller(width, height * sizes[1] // sizes[0]),
    ]
    return _centre(images, part)


class Keras2RandomCrop(keras.layers.RandomCrop):  # type: ignore[misc]
    """Crops at random in training. Otherwise, and for a smaller image, it resizes the centre."""

    def __init__(self, *args: Any, resizes_first: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # As Keras did before 2.7.
        self.resizes_first = resizes_first

    def call(self, data: Any, training: bool = True) -> Any:
        images = ops.cast(data, self.compute_dtype)
        if not training:
            return self._fitted(images)
        height, width = ops.shape(images)[-3:-1]
        spare = _smaller(height - self.height, width - self.width)
        if isinstance(spare, int):
            return self._cropped(images) if spare >= 0 else self._fitted(images)
        return ops.cond(spare >= 0, lambda: self._cropped(images), lambda: self._fitted(images))

    def _cropped(self, images: Any) -> Any:
        sizes, shape = [self.height, self.width], ops.shape(images)
        draws = keras.random.randint((2,), 0, 1 << 24, seed=self.generator)
        starts = [draws[n] % (shape[axis] - sizes[n] + 1) for n, axis in enumerate(_AXES)]
        return self._with_shape(_cut(images, starts, sizes))

    def _fitted(self, images: Any) -> Any:
        """The largest part in the centre that has the wanted proportions, at the wanted size."""
        sizes, (height, width) = [self.height, self.width], ops.shape(images)[-3:-1]
        if self.resizes_first:
            covering = self.width * height // width, self.height * width // height
            larger = [-_smaller(-a, -b) for a, b in zip(covering, sizes, strict=True)]
            return self._with_shape(_centre(resize(images, larger), sizes))
        return self._with_shape(resize(with_proportions(images, sizes), sizes))

    def _with_shape(self, images: Any) -> Any:
        """The result in the layer's type, and with a size that TensorFlow knows while it traces."""
        shape = ops.shape(images)
        images = ops.reshape(images, (*shape[:-3], self.height, self.width, shape[-1]))
        return ops.cast(images, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "resizes_first": self.resizes_first}
