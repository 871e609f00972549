"""The `Stock` adapter for Keras 3."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerchive.frameworks import preprocessing
from kerchive.frameworks.base.stock import Stock
from kerchive.frameworks.hooks import Hook
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.frameworks.keras3.shortcuts import PLAIN_TYPES
from kerchive.frameworks.kinds import Role, original_of


class _UnsharedConfig(dict[str, Any]):
    """A config that nothing else holds. Keras would spend half of `get_config` on copying it."""

    def __deepcopy__(self, _: Any) -> dict[str, Any]:
        return dict(self)


class Keras3Stock(Stock):
    """The classic HDF5 files of Keras 3."""

    json_module = "legacy.saving.json_utils"
    saving_module = "legacy.saving.saving_utils"

    def __init__(self, objects: Keras3Objects, serialise: Hook) -> None:
        super().__init__(objects, serialise)
        self._serialise_classic = Hook()
        classic = objects.private("legacy.saving.serialization")
        self._serialise_classic.attach_to_function(classic.serialize_keras_object)

    def optimizer_weights(self, optimizer: Any) -> list[Any]:
        return list(optimizer.variables)

    def weight_name(self, variable: Any) -> str:
        return str(variable.path)

    def obstacle(self, layer: Any, depth: int) -> str | None:
        if depth == 0 and _has_incomparable_weights(layer):
            return "has several weights of its own, on which the classic loader fails"
        if depth != 1 and self._needs_finalising(layer):
            return "is adapted, and stock Keras applies that only to top-level layers"
        if isinstance(layer, self._keras.layers.TorchModuleWrapper):
            return "wraps a PyTorch module, whose buffers are not among its weights"
        if isinstance(layer, self._keras.layers.Discretization):
            # Its config has the boundaries.
            return None
        return super().obstacle(layer, depth)

    def _needs_finalising(self, layer: Any) -> bool:
        """Whether a layer ignores its loaded weights until its `finalize_state` is called."""
        if not preprocessing.derives_constants(self._objects, layer):
            return False
        if type(layer) is not self._keras.layers.Normalization:
            return True
        # On PyTorch, its constants are views of its variables.
        if self._objects.backend.name == "torch" and layer.compute_dtype == layer.variable_dtype:
            return False
        mean, variance = map(self._keras.ops.convert_to_numpy, (layer.mean, layer.variance))
        return bool(np.any(mean != 0) or np.any(variance != 1))

    def builds(self, config: str) -> bool:
        # In a call's arguments, the classic loader decodes these twice.
        return '"__ellipsis__"' not in config and '"__bytes__"' not in config

    def _for_any_release(self, settings: dict[str, Any]) -> dict[str, Any]:
        def in_full(value: Any) -> Any:
            # Before 3.16, a load fails on a short name such as "mse".
            if isinstance(value, str):
                function = self._objects.private("losses").ALL_OBJECTS_DICT.get(value)
                return function.__name__ if inspect.isfunction(function) else value
            if isinstance(value, dict) and "class_name" not in value:
                return {key: in_full(item) for key, item in value.items()}
            return [*map(in_full, value)] if isinstance(value, list | tuple) else value

        keys = "loss", "metrics", "weighted_metrics"
        return settings | {key: in_full(settings.get(key)) for key in keys}

    def _described(self, obj: Any) -> dict[str, Any]:
        with (
            self._objects.private("legacy.saving.saving_options").keras_option_scope(),
            self._serialise.handled_by(self._serialised),
            self._serialise_classic.handled_by(self._classic),
        ):
            return self._keeping_tuples(obj, dict(obj.get_config()))

    def _classic(self, original: Any, obj: Any) -> Any:
        """An object in the classic form, unless the classic loader would misread that."""
        cls = original_of(type(obj))
        if not isinstance(obj, self._keras.Operation):
            return original(obj)
        namesake = getattr(self._keras.layers, cls.__name__, None)
        package = cls.__module__.partition(".")[0]
        if cls is namesake or cls is self._keras.Sequential or cls.__name__ == "Functional":
            config = self._serialised(None, dict(obj.get_config()))
            found = {"class_name": cls.__name__, "config": config}
        elif namesake is None and package not in ("keras", "keras_hub", "keras_cv", "keras_nlp"):
            found = original(obj)
            self._keeping_tuples(obj, found["config"])
        else:
            # It looks for a class by its name alone, and only among Keras's layers.
            return self._keras.saving.serialize_keras_object(obj)
        # It drops any other axis, and the layer gets its default.
        match found["config"].get("axis", -1):
            case int() | [int()]:
                return _UnsharedConfig(found)
        return self._keras.saving.serialize_keras_object(obj)

    def _serialised(self, original: Any, obj: Any) -> Any:
        """Keras's usual form, but without compile settings, and without importing TensorFlow."""
        cls = type(obj)
        if cls in PLAIN_TYPES or cls is _UnsharedConfig:
            return obj
        # Keras would come back through the hook for each item.
        again = self._serialised
        if cls is dict:
            return {k: v if type(v) in PLAIN_TYPES else again(original, v) for k, v in obj.items()}
        if cls is list or cls is tuple:
            return cls([v if type(v) in PLAIN_TYPES else again(original, v) for v in obj])
        if not hasattr(obj, "get_config"):
            return original(obj) if original else self._keras.saving.serialize_keras_object(obj)
        inner = again(original, obj.get_config())
        is_layer = self._objects.role(obj) is Role.LAYER
        if isinstance(obj, self._keras.Operation):
            inner = self._keeping_tuples(obj, inner)
        library = self._objects.private("saving.serialization_lib")
        config = library.serialize_with_public_class(original_of(cls), inner)
        if is_layer and (build := obj.get_build_config()) is not None:
            config["build_config"] = again(original, build)
        return _UnsharedConfig(config)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        # All that Keras 3 keeps, such as names, scopes and the distribution, is this thread's.
        kept = vars(self._objects.private("backend.common.global_state").GLOBAL_STATE_TRACKER)
        before = dict(kept)
        kept.clear()
        try:
            with self._on_cpu():
                yield
        finally:
            kept.clear()
            kept.update(before)

    def _on_cpu(self) -> contextlib.AbstractContextManager[Any]:
        backend = self._objects.backend
        if backend.name == "jax" and backend.adopts_arrays():
            # It is there already, and would compile each operation anew for a named device.
            return contextlib.nullcontext()
        # PyTorch would copy a tensor from "cpu" to "cpu:0", and older JAX needs the number.
        return self._keras.device("cpu" if backend.name == "torch" else "cpu:0")  # type: ignore[no-any-return]

    def layer_from(self, config: str, custom_objects: dict[str, Any]) -> Any:
        with (
            self._objects.private("legacy.saving.saving_options").keras_option_scope(),
            self._objects.private("saving.serialization_lib").SafeModeScope(False),
            self._keras.saving.custom_object_scope(custom_objects),
        ):
            classic = self._objects.private("legacy.saving.serialization")
            layers = vars(self._keras.layers)
            return classic.deserialize_keras_object(self._decoded(config), layers, custom_objects)


def _has_incomparable_weights(model: Any) -> bool:
    """Whether the model's own weights are ones that the classic loader fails to compare."""
    own = model._trainable_variables + model._non_trainable_variables
    return len(own) > 1 and any(len(weight.shape) for weight in own)
