"""The `Configs` adapter for Keras 3."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kerchive.frameworks.base.configs import Configs
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.keras3.shortcuts import Shortcuts
from kerchive.frameworks.kinds import Role


class Keras3Configs(Configs):
    """Gets and uses the configs of Keras 3's objects."""

    _objects: Keras3Objects
    serialisers = ("saving.serialization_lib",)
    legacy_deserialisers = ("legacy.saving.serialization",)

    def __init__(self, objects: Keras3Objects) -> None:
        super().__init__(objects)
        self._shortcuts = Shortcuts(objects)

    @contextlib.contextmanager
    def loading(self, custom_objects: dict[str, Any], *, run_code: bool) -> Iterator[None]:
        with super().loading(custom_objects, run_code=run_code), self._shortcuts.taken():
            yield

    def core_config(self, obj: Any) -> dict[str, Any]:
        keras = self._keras
        if isinstance(obj, keras.layers.Layer):
            config = {"name": obj.name, "dtype": obj._dtype_policy}
            if obj.activity_regularizer is not None:
                config["activity_regularizer"] = obj.activity_regularizer
            return config
        if isinstance(obj, keras.optimizers.Optimizer):
            config = keras.optimizers.Optimizer.get_config(obj)
            if self._objects.role(obj._learning_rate) is not Role.VARIABLE:
                config["learning_rate"] = obj._learning_rate
            return dict(config)
        if isinstance(obj, keras.losses.Loss):
            return {"name": obj.name, "reduction": obj.reduction, "dtype": obj.dtype}
        if isinstance(obj, keras.metrics.Metric):
            return {"name": obj.name, "dtype": obj.dtype}
        is_named = isinstance(obj, (keras.Operation, *self._objects.backend.cores))
        return {"name": obj.name} if is_named else {}

    def create(self, cls: Any, config: dict[str, Any]) -> Any:
        made = super().create(cls, config)
        if cls is self._keras.Sequential and not made.built:
            # `from_config` leaves this to a build config, which an old file does not have.
            made._maybe_rebuild()
        return made

    @contextlib.contextmanager
    def default_policy(self, name: str | None) -> Iterator[None]:
        if name is None:
            yield
            return
        config = self._keras.config
        previous = config.dtype_policy()
        config.set_dtype_policy(name.rpartition("_from_")[2])
        try:
            yield
        finally:
            config.set_dtype_policy(previous)
