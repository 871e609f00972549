"""Stand-ins for an old model's losses and metrics."""

import json
from typing import Any

import keras
from keras import ops
from keras.src.losses.losses import LossFunctionWrapper

from kerchive.errors import missing_loss_error
from kerchive.legacy.stand_ins.masks import hidden_masks, mask_of


def crossentropy(y_true: Any, y_pred: Any) -> Any:
    """Keras 2's metric "ce": the cross-entropy that suits the shapes."""
    if y_pred.shape[-1] == 1:
        return keras.losses.binary_crossentropy(ops.reshape(y_true, ops.shape(y_pred)), y_pred)
    if len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1:
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)
    return keras.losses.categorical_crossentropy(y_true, y_pred)


class MissingLoss(keras.losses.Loss):  # type: ignore[misc]
    """Holds the place of a loss whose code is not here, so that the optimizer can be kept."""

    def __init__(self, name: str, arguments: str = "null") -> None:
        """`arguments` is the config of a class, as JSON, or null for a function."""
        super().__init__(name="missing_loss")
        self.wanted, self.arguments = name, arguments

    def call(self, y_true: Any, y_pred: Any) -> Any:
        raise missing_loss_error(self.wanted)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.wanted, "arguments": self.arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """The loss itself, if the caller has given it by now."""
        found = keras.saving.get_registered_object(config["name"])
        if found is None:
            return cls(**config)
        is_class = isinstance(found, type) and issubclass(found, keras.losses.Loss)
        return found.from_config(json.loads(config["arguments"]) or {}) if is_class else found


class MeanOverAllSteps(keras.losses.Loss):  # type: ignore[misc]
    """A loss whose mean counts masked steps as zeros, as in tf.keras before 2.10."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss
        found = keras.losses.get(loss)
        self._inner = found if isinstance(found, keras.losses.Loss) else LossFunctionWrapper(found)
        super().__init__(name=self._inner.name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        found, mask = self._inner(y_true, y_pred, sample_weight), mask_of(y_pred)
        if mask is None or self._inner.reduction != "sum_over_batch_size":
            return found
        return found * ops.mean(ops.cast(mask, found.dtype))

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(keras.saving.deserialize_keras_object(config["loss"]))


class MaskedMetric(keras.metrics.Metric):  # type: ignore[misc]
    """A metric that leaves masked steps out. In Keras 3, only the means of functions do."""

    def __init__(self, metric: Any) -> None:
        super().__init__(name=metric.name)
        self.metric = metric

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if (mask := mask_of(y_pred)) is not None:
            weights = ops.cast(1 if sample_weight is None else sample_weight, self.dtype)
            # Both begin with the batch's axis, and each class of a step has the step's weight.
            rank = len(y_true.shape)
            sample_weight = _with_rank(ops.cast(mask, self.dtype), rank) * _with_rank(weights, rank)
        with hidden_masks(y_pred):
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)

    def reset_state(self) -> None:
        self.metric.reset_state()

    def result(self) -> Any:
        return self.metric.result()

    def get_config(self) -> dict[str, Any]:
        return {"metric": keras.saving.serialize_keras_object(self.metric)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(keras.saving.deserialize_keras_object(config["metric"]))


def _with_rank(x: Any, rank: int) -> Any:
    while len(x.shape) < rank:
        x = ops.expand_dims(x, -1)
    return x
