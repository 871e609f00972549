"""Layers that resize images as TensorFlow does. Keras 3 leaves that to each back end."""

from typing import Any

import keras
from keras import ops

from kerchive.legacy.stand_ins.cropping import with_proportions
from kerchive.legacy.stand_ins.images import resize


class Keras2Resizing(keras.layers.Resizing):  # type: ignore[misc]
    """Resizing by any of TensorFlow's methods."""

    def call(self, data: Any) -> Any:
        sizes = [self.height, self.width]
        images = with_proportions(data, sizes) if self.crop_to_aspect_ratio else data
        return ops.cast(resize(images, sizes, self.interpolation), self.compute_dtype)


class Keras2UpSampling2D(keras.layers.UpSampling2D):  # type: ignore[misc]
    """Upsampling by any of TensorFlow's methods."""

    def call(self, inputs: Any) -> Any:
        is_first = self.data_format == "channels_first"
        images = ops.transpose(inputs, (0, 2, 3, 1)) if is_first else inputs
        sizes = [
            old * factor for old, factor in zip(ops.shape(images)[1:3], self.size, strict=True)
        ]
        images = resize(images, sizes, self.interpolation)
        return ops.transpose(images, (0, 3, 1, 2)) if is_first else images
