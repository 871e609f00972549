"""Small stand-ins for layers and functions that Keras 3 has dropped or changed."""

from typing import Any

import keras
from keras import ops

from kerchive.errors import UsageError
from kerchive.legacy.stand_ins.masks import mask_of, sequence_masks


def hard_sigmoid(x: Any) -> Any:
    """Keras 2's hard sigmoid, whose slope is 0.2. Keras 3's is 1/6."""
    return ops.clip(0.2 * x + 0.5, 0.0, 1.0)


class TimeMajor(keras.layers.Wrapper):  # type: ignore[misc]
    """A recurrent layer whose sequences have time as their first axis."""

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        self.layer.build((sequences_shape[1], sequences_shape[0], *sequences_shape[2:]))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return sequence_masks(self.layer, mask)

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False
    ) -> Any:
        mask = mask_of(sequences) if mask is None else mask
        mask = None if mask is None else ops.swapaxes(mask, 0, 1)
        found = self.layer(
            ops.swapaxes(sequences, 0, 1), initial_state=initial_state, mask=mask, training=training
        )
        if not self.layer.return_sequences:
            return found
        if not isinstance(found, list | tuple):
            return ops.swapaxes(found, 0, 1)
        count = 2 if getattr(self.layer, "merge_mode", "") is None else 1
        return [*(ops.swapaxes(part, 0, 1) for part in found[:count]), *found[count:]]


class WithLosses(keras.layers.Layer):  # type: ignore[misc]
    """Passes its first input on, and adds the others to the model's loss."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return mask and mask[0]

    def call(self, inputs: list[Any]) -> Any:
        for loss in inputs[1:]:
            self.add_loss(ops.mean(loss))
        return inputs[0]

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


class Keras1BatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Keras 1's other modes: 1 normalises each sample, and 2 always by the batch at hand."""

    def __init__(self, mode: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = mode

    def call(self, x: Any) -> Any:
        if self.mode == 1:
            mean, variance = ops.moments(x, [-1], keepdims=True)
            deviation = ops.sqrt(variance + self.epsilon) + self.epsilon
            return (x - mean) / deviation * self.gamma + self.beta
        others = [axis for axis in range(len(x.shape)) if axis != self.axis % len(x.shape)]
        mean, variance = ops.moments(x, others)
        weights = {"offset": self.beta, "scale": self.gamma}
        return ops.batch_normalization(
            x, mean, variance, self.axis, **weights, epsilon=self.epsilon
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode}


class _RandomSize(keras.layers.Layer):  # type: ignore[misc]
    """A layer that resized images at random in training. It can only predict here."""

    def __init__(
        self, factor: Any, interpolation: str = "bilinear", seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.factor, self.interpolation, self.seed = factor, interpolation, seed

    def call(self, images: Any, training: bool = False) -> Any:
        if training:
            raise UsageError(
                f"The layer {self.name} changes the size of images at random, which Keras 3 cannot "
                'train with. Leave it out, or load the model with into="tf_keras".'
            )
        return images

    def get_config(self) -> dict[str, Any]:
        own = {"factor": self.factor, "interpolation": self.interpolation, "seed": self.seed}
        return {**super().get_config(), **own}


class RandomHeight(_RandomSize):
    """The stand-in for Keras 2's RandomHeight."""


class RandomWidth(_RandomSize):
    """The stand-in for Keras 2's RandomWidth."""
