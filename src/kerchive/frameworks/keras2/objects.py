"""The `Objects` adapter for Keras 2."""

from typing import Any

import tensorflow as tf

from kerchive.frameworks import backends
from kerchive.frameworks.backends.tensorflow_backend import parts_of, whole
from kerchive.frameworks.base.objects import Objects, swapped
from kerchive.frameworks.keras2 import required
from kerchive.frameworks.kinds import Role
from kerchive.frameworks.requirements import Requirements

_LISTS = {
    "trainable": "_trainable_weights",
    "non_trainable": "_non_trainable_weights",
    "metrics": "_metrics",
}


class Keras2Objects(Objects):
    """Tells the roles of Keras 2's objects, and keeps its lists of their parts right."""

    def __init__(self, keras: Any) -> None:
        super().__init__(keras, backends.named("tensorflow"))
        self.functional = self.private("engine.functional").Functional
        self.legacy_optimizer = keras.optimizers.legacy.Optimizer
        self.random_generator = self.private("backend").RandomGenerator
        self.keras_tensor = self.private("engine.keras_tensor")
        scaling = self.private("mixed_precision.loss_scale_optimizer")
        optimizers = (keras.optimizers.Optimizer, self.legacy_optimizer)
        self.roles = [
            (keras.metrics.Metric, Role.METRIC),
            (keras.layers.Layer, Role.LAYER),
            (optimizers, Role.OPTIMIZER),
            (keras.callbacks.Callback, Role.CALLBACK),
            ((self.random_generator, scaling._DynamicLossScaleState), Role.HOLDER),
            (self.keras_tensor.KerasTensor, Role.WIRE),
        ]
        self.cores = (
            *(keras.Sequential, self.functional, keras.Model, keras.layers.Layer, tf.Module),
            *(keras.metrics.Metric, *optimizers, keras.losses.Loss),
            *(keras.optimizers.schedules.LearningRateSchedule, keras.initializers.Initializer),
            *(keras.regularizers.Regularizer, keras.constraints.Constraint),
            keras.callbacks.Callback,
        )
        self.watched_containers = self.backend.watched_containers
        self.requirements = Requirements(keras, required.table(self))
        self.requirements.require(keras.layers.Layer.build, ["_is_default"])

    def undeclared_names(self, cls: type) -> frozenset[str]:
        if issubclass(cls, self.keras.Model):
            return frozenset({"optimizer", "_is_compiled", "_eval_data_handler"})
        return frozenset({"_steps_per_execution", "_mesh"})

    def set_attribute(self, obj: Any, name: str, value: Any) -> None:
        base: Any = self.facts(type(obj)).base
        if base is None:
            object.__setattr__(obj, name, value)
            return
        before, replaced = self.tracked(obj), vars(obj).get(name)
        if isinstance(replaced, tf.Variable):
            # Keras fails on replacing a variable that is not trainable.
            del vars(obj)[name]
        base.__setattr__(obj, name, value)
        if any(item is replaced for items in before.values() for item in items):
            self.set_tracked(obj, swapped(before, replaced, value))

    def tracked(self, obj: Any) -> dict[str, list[Any]]:
        if not isinstance(obj, self.keras.layers.Layer):
            return {}
        lists = {ours: list(vars(obj).get(name, ())) for ours, name in _LISTS.items()}
        # Beside variables, the lists may hold handlers that stand for a vocabulary.
        for name in ("trainable", "non_trainable"):
            found = (whole(item) for item in lists[name] if isinstance(item, tf.Variable))
            lists[name] = list({id(variable): variable for variable in found}.values())
        return lists

    def set_tracked(self, obj: Any, tracked: dict[str, list[Any]]) -> None:
        for ours, name in _LISTS.items():
            if ours in tracked and name in vars(obj):
                kept = [x for x in vars(obj)[name] if self.role(x) is Role.OTHER]
                vars(obj)[name] = [*kept, *(p for x in tracked[ours] for p in parts_of(x))]
