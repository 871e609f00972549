"""Lookalikes of layers, models and losses, with Keras 2's statistics and its value of the loss."""

import math
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.models.functional import Functional

from kerchive.frameworks.kinds import original_of
from kerchive.legacy.stand_ins.lookalikes import View, lookalike
from kerchive.legacy.stand_ins.masks import mask_of, set_mask

_LOGITS = "_kerchive_logits"


class _UnbiasedVariance(keras.layers.Layer):  # type: ignore[misc]
    """Multiplies a batch's variance by n/(n-1) for the moving one, as TensorFlow's kernel did."""

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if not (training and self.trainable):
            return super().call(inputs, training=training)
        kept = self.moving_variance * self.momentum
        outputs = super().call(inputs, training=training)
        count = ops.cast(math.prod(ops.shape(inputs)) // kept.shape[0], kept.dtype)
        added = self.moving_variance - kept
        self.moving_variance.assign(kept + added * count / ops.maximum(count - 1, 1))
        return outputs


class _FrozenPenalties:
    """Adds the penalties of frozen weights to the loss too."""

    non_trainable_weights: list[Any]

    def _get_regularization_losses(self) -> list[Any]:
        frozen = (weight for weight in self.non_trainable_weights if weight.regularizer)
        trained = super()._get_regularization_losses()  # type: ignore[misc]
        return [*trained, *(weight.regularizer(weight) for weight in frozen)]


class _GivesLogits(keras.layers.Layer):  # type: ignore[misc]
    """Hangs the values before its activation on its output, for a cross-entropy to find."""

    def call(self, inputs: Any) -> Any:
        logits = original_of(type(self)).call(View(self, activation=lambda x: x), inputs)
        set_tensor_attr(outputs := self.activation(logits), _LOGITS, logits)
        return outputs


class _TakesLogits(keras.losses.Loss):  # type: ignore[misc]
    """Scores the values before the last activation, even if that does not suit it."""

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        logits = get_tensor_attr(y_pred, _LOGITS)
        if logits is None:
            return super().__call__(y_true, y_pred, sample_weight)
        set_mask(logits, mask_of(y_pred))
        of_logits = original_of(type(self)).from_config(self.get_config() | {"from_logits": True})
        return of_logits(y_true, logits, sample_weight)


_ACTIVATED = """
    Activation Dense EinsumDense Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose
    Conv3DTranspose DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D
"""
_CROSSENTROPIES = "Binary BinaryFocal Categorical CategoricalFocal SparseCategorical"

LOOKALIKES = [
    lookalike(keras.layers.BatchNormalization, "Keras2FusedBatchNormalization", _UnbiasedVariance),
    lookalike(Functional, "Keras2Functional", _FrozenPenalties),
    lookalike(keras.Sequential, "Keras2Sequential", _FrozenPenalties),
    *(
        lookalike(getattr(keras.layers, name), f"Keras2Logits{name}", _GivesLogits)
        for name in _ACTIVATED.split()
    ),
    *(
        lookalike(getattr(keras.losses, name), f"Keras2Logits{name}", _TakesLogits)
        for name in (f"{kind}Crossentropy" for kind in _CROSSENTROPIES.split())
    ),
]
