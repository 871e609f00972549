"""What stock Keras writes into a classic HDF5 file, and what it makes of that."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from kerchive.frameworks import preprocessing
from kerchive.frameworks.base.configs import parameters_anywhere
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.hooks import Hook
from kerchive.frameworks.kinds import Role


class _WithoutConfig:
    """A model whose `get_config` costs nothing, for when only its compile settings are wanted."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def get_config(self) -> dict[str, Any]:
        return {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class Stock(ABC):
    """Keras's classic HDF5 format, through Keras's own private helpers."""

    # The modules that have those helpers.
    json_module: str
    saving_module: str

    def __init__(self, objects: Objects, serialise: Hook) -> None:
        """`serialise` is attached to the functions with which Keras serialises an object."""
        self._objects, self._keras, self._serialise = objects, objects.keras, serialise

    def weights(self, model: Any) -> tuple[list[tuple[Any, list[Any]]], list[Any]]:
        """Each layer's weights and the model's own, in the file's order."""
        lists = self._objects.tracked(model)
        own = lists["trainable"] + lists["non_trainable"]
        return [(x, x.trainable_weights + x.non_trainable_weights) for x in model.layers], own

    @abstractmethod
    def optimizer_weights(self, optimizer: Any) -> list[Any]:
        """An optimizer's variables, in the file's order."""

    @abstractmethod
    def weight_name(self, variable: Any) -> str:
        """What the file calls a variable."""

    def obstacle(self, layer: Any, depth: int) -> str | None:
        """Why a layer would predict otherwise after `load_weights`, if it would.

        `depth` is 0 for the model, 1 for its own layers, and 2 for anything deeper.
        """
        is_adapted = preprocessing.accessors(self._objects, layer)
        if is_adapted and not preprocessing.is_in_stock_config(layer):
            return "has adapted state that is not in its weights"
        return None

    def builds(self, config: str) -> bool:
        """False for a `model_config` that Keras writes, and then fails on."""
        return True

    @abstractmethod
    def _described(self, obj: Any) -> dict[str, Any]:
        """The config of a model or a layer, with all that is in it in the classic form."""

    @abstractmethod
    def _serialised(self, original: Any, obj: Any) -> Any:
        """What stands in for Keras's serialiser, which is `original`."""

    def config(self, obj: Any) -> str:
        """The `model_config` of a model, or the same for one layer."""
        name = self._keras.saving.get_registered_name(type(obj))
        return self._json({"class_name": name, "config": self._described(obj)})

    def training_config(self, model: Any) -> str | None:
        """The `training_config` of a model. None if it is not compiled."""
        saving = self._objects.private(self.saving_module)
        with self._serialise.handled_by(self._serialised):
            found = saving.model_metadata(_WithoutConfig(model)).get("training_config")
        return None if found is None else self._json(self._for_any_release(found))

    def _for_any_release(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Compile settings that mean the same, and that earlier releases of this Keras read too."""
        return settings

    def _json(self, value: Any) -> str:
        return json.dumps(value, default=self._objects.private(self.json_module).get_json_type)

    def _decoded(self, text: str) -> Any:
        # Not with Keras's decoder, which imports TensorFlow.
        return json.loads(text, object_hook=_unmarked)

    def _keeping_tuples(self, obj: Any, config: dict[str, Any]) -> dict[str, Any]:
        """A config in which the tuples that Keras's layers do not take are marked as tuples.

        Keras's own files turn all into lists. Its layers expect that, and other code may not.
        """
        facts, known = self._objects.facts(type(obj)), {"batch_input_shape", "build_input_shape"}
        if self._objects.role(obj) is Role.LAYER:
            known.update(config if facts.is_keras else parameters_anywhere(facts.base))
        config.update({key: _marked(config[key]) for key in config.keys() - known})
        return config

    def can_make_aside(self) -> bool:
        """False under a TensorFlow strategy, where a new variable may need all workers."""
        is_on_tensorflow = self._objects.backend.name == "tensorflow"
        return not (is_on_tensorflow and sys.modules["tensorflow"].distribute.has_strategy())

    @abstractmethod
    def aside(self) -> AbstractContextManager[None]:
        """A context in which new objects use up no names, and are on this process's CPU."""

    @abstractmethod
    def layer_from(self, config: str, custom_objects: dict[str, Any]) -> Any:
        """The layer that stock `load_model` makes from what `config` returned."""

    def try_compile_settings(self, training_config: str, custom_objects: dict[str, Any]) -> None:
        """Raise what stock `load_model` would, as it reads these compile settings."""
        saving = self._objects.private(self.saving_module)
        saving.compile_args_from_training_config(self._decoded(training_config), custom_objects)

    def by_name(self, objects: list[Any]) -> dict[str, Callable[..., Any]]:
        """`custom_objects` with the functions among these, and with the classes of the rest."""
        symbols = (obj if hasattr(obj, "__name__") else type(obj) for obj in objects)
        own = (symbol for symbol in symbols if not self._objects.is_keras(symbol))
        named = {self._keras.saving.get_registered_name(symbol): symbol for symbol in own}
        return {name: symbol for name, symbol in named.items() if name != "<lambda>"}


def _unmarked(found: dict[str, Any]) -> Any:
    return tuple(found["items"]) if found.get("class_name") == "__tuple__" else found


def _marked(value: Any) -> Any:
    """A value whose tuples Keras's JSON decoder brings back. A dict may be another's config."""
    if isinstance(value, tuple):
        return {"class_name": "__tuple__", "items": [*map(_marked, value)]}
    return [*map(_marked, value)] if isinstance(value, list) else value
