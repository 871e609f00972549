"""The `Configs` adapter for Keras 3."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kerchive.frameworks.base.configs import Configs
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.keras3.shortcuts import PLAIN_TYPES, Shortcuts
from kerchive.frameworks.kinds import Role


class _UnsharedConfig(dict[str, Any]):
    """A config that nothing else holds. Keras would spend half of `get_config` on copying it."""

    def __deepcopy__(self, _: Any) -> dict[str, Any]:
        return dict(self)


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

    def _serialise_for_stock(self, original: Any, obj: Any) -> Any:
        """Keras's own form, but without compile settings, and without importing TensorFlow."""
        cls = type(obj)
        if cls in PLAIN_TYPES:
            return obj
        # Keras would come back through the hook for each item.
        again = self._serialise_for_stock
        if cls is dict or cls is _UnsharedConfig:
            return {k: v if type(v) in PLAIN_TYPES else again(original, v) for k, v in obj.items()}
        if cls is list or cls is tuple:
            return cls([v if type(v) in PLAIN_TYPES else again(original, v) for v in obj])
        if not hasattr(obj, "get_config"):
            return original(obj)
        library = self._objects.private("saving.serialization_lib")
        config = library.serialize_with_public_class(cls, again(original, obj.get_config()))
        if self._objects.role(obj) is Role.LAYER and (build := obj.get_build_config()) is not None:
            config["build_config"] = again(original, build)
        return _UnsharedConfig(config)

    def stock(self, model: Any) -> str:
        with self._serialise.handled_by(self._serialise_for_stock):
            config = model.get_config()
        if isinstance(model, self._keras.Sequential):
            # The classic loader builds a Sequential only if a layer is in the classic form.
            first = config["layers"][0]
            config["layers"][0] = {"class_name": first["class_name"], "config": first["config"]}
        return self._stock_json(model, config, "legacy.saving.json_utils")
