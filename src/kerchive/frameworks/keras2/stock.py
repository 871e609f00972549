"""The `Stock` adapter for Keras 2."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerchive.frameworks.base.stock import Stock
from kerchive.frameworks.kinds import Role

_CLASSIC_FLAG = "use_legacy_config"
_LAMBDA_FORMS = ('"<lambda>"', '"__lambda__"', 'activation": {"value"')


class Keras2Stock(Stock):
    """The classic HDF5 files of Keras 2."""

    json_module = "saving.legacy.saved_model.json_utils"
    saving_module = "saving.legacy.saving_utils"

    def optimizer_weights(self, optimizer: Any) -> list[Any]:
        # That is a method of the legacy optimizers.
        return list(optimizer.weights if hasattr(optimizer, "weights") else optimizer.variables)

    def weight_name(self, variable: Any) -> str:
        return str(variable.name)

    def obstacle(self, layer: Any, depth: int) -> str | None:
        if isinstance(layer, self._keras.layers.Discretization):
            # Its boundaries follow from its weight.
            return None
        return super().obstacle(layer, depth)

    def builds(self, config: str) -> bool:
        # Outside a Lambda layer, it writes a lambda in these ways, and reads none of them.
        return not any(form in config for form in _LAMBDA_FORMS)

    def _described(self, obj: Any) -> dict[str, Any]:
        # Keras hands the flag on to nested models, and leaves it there.
        unflagged = [x for x in obj._flatten_layers() if _CLASSIC_FLAG not in vars(x)]
        vars(obj).setdefault(_CLASSIC_FLAG, True)
        try:
            with self._serialise.handled_by(self._serialised):
                return self._keeping_tuples(obj, dict(obj.get_config()))
        finally:
            for layer in unflagged:
                vars(layer).pop(_CLASSIC_FLAG, None)

    def _serialised(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        (obj,) = (*args, *kwargs.values())
        found = original(obj)
        if self._objects.role(obj) is Role.LAYER:
            # Loading a nested model's compile settings would need the user's losses.
            found.pop("compile_config", None)
            self._keeping_tuples(obj, found["config"])
        return found

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        counts = self._objects.private("backend").get_default_graph_uid_map()
        before = dict(counts)
        try:
            # In this scope, as in `load_model`, every config goes to the classic deserialiser.
            options = self._objects.private("saving.legacy.saved_model.utils")
            with tf.device("/CPU:0"), options.keras_option_scope(save_traces=False):
                yield
        finally:
            counts.clear()
            counts.update(before)

    def layer_from(self, config: str, custom_objects: dict[str, Any]) -> Any:
        decoded = self._decoded(config)
        return self._keras.layers.deserialize(decoded, custom_objects, use_legacy_format=True)
