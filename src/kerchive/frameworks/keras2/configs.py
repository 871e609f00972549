"""The `Configs` adapter for Keras 2."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerchive.frameworks.base.configs import Configs
from kerchive.frameworks.keras2.objects import Keras2Objects
from kerchive.frameworks.kinds import Role


class Keras2Configs(Configs):
    """Gets and uses the configs of Keras 2's objects."""

    _objects: Keras2Objects
    serialisers = ("saving.serialization_lib", "saving.legacy.serialization")

    def core_config(self, obj: Any) -> dict[str, Any]:
        keras = self._keras
        if isinstance(obj, keras.layers.Layer):
            config = {"name": obj.name, "dtype": obj.dtype_policy.name}
            if obj.activity_regularizer is not None and not isinstance(obj, keras.Model):
                config["activity_regularizer"] = obj.activity_regularizer
            return config
        if self._objects.role(obj) is Role.OPTIMIZER:
            core: Any = self._objects.facts(type(obj)).core
            return dict(core.get_config(obj))
        if isinstance(obj, keras.losses.Loss):
            return {"name": obj.name, "reduction": obj.reduction}
        return {"name": obj.name} if isinstance(obj, tf.Module) else {}

    def _lambda_config(self, layer: Any) -> dict[str, Any]:
        config = super()._lambda_config(layer)
        if hasattr(layer, "_batch_input_shape"):
            config["batch_input_shape"] = layer._batch_input_shape
        return config

    @contextlib.contextmanager
    def default_policy(self, name: str | None) -> Iterator[None]:
        policies = self._objects.private("mixed_precision.policy")
        previous = policies._global_policy
        # The policy is the whole process's here, so it is left alone wherever it can be.
        if name is None or name == policies.global_policy().name:
            yield
            return
        policies._global_policy = policies.Policy(name)
        try:
            yield
        finally:
            policies._global_policy = previous
