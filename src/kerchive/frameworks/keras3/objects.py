"""The `Objects` adapter for Keras 3."""

from typing import Any

from kerchive.frameworks import backends
from kerchive.frameworks.base.objects import Objects, swapped
from kerchive.frameworks.keras3 import required
from kerchive.frameworks.kinds import Role
from kerchive.frameworks.requirements import Requirements

# Our name for each of an object's lists, and the name of its store in Keras's tracker.
_STORES = {
    "trainable": "trainable_variables",
    "non_trainable": "non_trainable_variables",
    "variables": "variables",
    "layers": "layers",
    "metrics": "metrics",
    "seeds": "seed_generators",
}


class Keras3Objects(Objects):
    """Tells the roles of Keras 3's objects, and keeps its lists of their parts right."""

    def __init__(self, keras: Any) -> None:
        super().__init__(keras, backends.named(keras.backend.backend()))
        self.functional = self.private("models.functional").Functional
        self.variable = self.private("backend.common.variables").Variable
        self.roles = [
            (self.variable, Role.VARIABLE),
            (keras.layers.Layer, Role.LAYER),
            (keras.metrics.Metric, Role.METRIC),
            (keras.optimizers.Optimizer, Role.OPTIMIZER),
            (keras.callbacks.Callback, Role.CALLBACK),
            (keras.random.SeedGenerator, Role.HOLDER),
            (keras.KerasTensor, Role.WIRE),
        ]
        self.cores = (
            *(self.functional, keras.Sequential, keras.Model, keras.layers.Layer, keras.Operation),
            *(keras.metrics.Metric, keras.optimizers.Optimizer, keras.losses.Loss),
            *(keras.optimizers.schedules.LearningRateSchedule, keras.initializers.Initializer),
            *(keras.regularizers.Regularizer, keras.constraints.Constraint),
            *(keras.callbacks.Callback, *self.backend.cores),
        )
        tracking = vars(self.private("utils.tracking"))
        self.watched_containers = tuple(v for k, v in tracking.items() if k.startswith("Tracked"))
        self.watched_containers += self.backend.watched_containers
        self.requirements = Requirements(
            keras, required.table(self, self.functional, self.variable)
        )
        self.requirements.require(keras.layers.Layer.build, ["_is_default"])

    def undeclared_names(self, cls: type) -> frozenset[str]:
        if self.backend.name != "torch":
            return frozenset()
        import torch

        return frozenset(vars(torch.nn.Module()) if issubclass(cls, torch.nn.Module) else ())

    def every_attribute(self, obj: Any) -> dict[str, Any]:
        found = super().every_attribute(obj)
        if self.backend.name == "torch" and isinstance(obj, self.keras.layers.Layer):
            for registry in ("_modules", "_parameters", "_buffers"):
                found.update(found.get(registry, ()))
        return found

    def set_attribute(self, obj: Any, name: str, value: Any) -> None:
        tracker = getattr(obj, "__dict__", {}).get("_tracker")
        if tracker is None:
            object.__setattr__(obj, name, value)
            return
        before = self.tracked(obj)
        replaced = self.every_attribute(obj).get(name)
        locked, tracker.locked = tracker.locked, False
        try:
            base: Any = self.facts(type(obj)).base
            base.__setattr__(obj, name, value)
        finally:
            tracker.locked = locked
        if any(item is replaced for items in before.values() for item in items):
            self.set_tracked(obj, swapped(before, replaced, value))

    def _lists(self, obj: Any) -> dict[str, list[Any]]:
        """The very lists in which Keras tracks an object's variables and children."""
        fields = getattr(obj, "__dict__", {})
        stores = {} if (tracker := fields.get("_tracker")) is None else tracker.config
        # Sequential replaces its list, so the attribute is what counts.
        return {ours: fields[f"_{store}"] for ours, store in _STORES.items() if store in stores}

    def tracked(self, obj: Any) -> dict[str, list[Any]]:
        return {name: list(items) for name, items in self._lists(obj).items()}

    def set_tracked(self, obj: Any, tracked: dict[str, list[Any]]) -> None:
        for name, items in self._lists(obj).items():
            if name in tracked and list(map(id, items)) != list(map(id, tracked[name])):
                items[:] = tracked[name]
                if getattr(items, "_non_append_mutation", False):
                    # TensorFlow refuses to export a list that was changed in any other way.
                    items._non_append_mutation = False  # type: ignore[attr-defined]
                    items._update_snapshot()  # type: ignore[attr-defined]
                obj._tracker.stored_ids[_STORES[name]] = {id(item) for item in items}
        if self.role(obj) is Role.LAYER and obj.built:
            # Gives PyTorch its list of parameters, by which it zeroes their gradients.
            obj._post_build()

    def bookkeeping(self, obj: Any) -> list[Any]:
        tracker = getattr(obj, "__dict__", {}).get("_tracker")
        return [] if tracker is None else [tracker]
