"""Building and compiling layers and models, and what they keep outside their attributes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec

from kerchive.frameworks import preprocessing
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.kinds import Role, StateAccessor


class LayerSettings(msgspec.Struct, frozen=True):
    """A layer's `LayerInfo`, with its values as plain data."""

    name: str
    trainable: bool
    built: bool
    build: Any
    scope: str | None
    policy: str | None
    quantization: Any = None
    lora: tuple[int, float] | None = None


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Layers(ABC):
    """Reads and sets how layers and models are configured, built and compiled."""

    # Attributes of the bare bases that users set, often through properties.
    base_settings: tuple[str, ...]

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._keras = objects.keras

    @abstractmethod
    def settings(self, layer: Any) -> LayerSettings:
        """The layer's name, flags, policy and input shapes as they are now."""

    @abstractmethod
    def configure(self, layer: Any, settings: LayerSettings) -> None:
        """Give a new layer the name, policy and flag that it had."""

    def adapt(self, layer: Any, settings: LayerSettings) -> None:
        """Do to a built layer what was done to the original, such as quantising it."""

    def set_trainable(self, layer: Any, trainable: bool) -> None:
        """Set the layer's own flag, and not its children's."""
        vars(layer)["_trainable"] = trainable

    def has_parts(self, layer: Any) -> bool:
        """Whether there may be layers under this one."""
        is_users = not self._objects.facts(type(layer)).is_keras
        return is_users or any(True for _ in layer._flatten_layers(include_self=False))

    def children(self, layer: Any) -> list[Any]:
        """The layers directly under a layer, in this Keras's order."""
        return list(layer._flatten_layers(include_self=False, recursive=False))

    def layers_under(self, layer: Any) -> list[Any]:
        """A layer, and the layers at any depth under it."""
        return list(layer._flatten_layers())

    def ids_under(self, obj: Any) -> set[int]:
        """The `id`s of a layer, of the layers under it and of their weights."""
        if self._objects.role(obj) is not Role.LAYER:
            return set()
        return set(map(id, (*self.layers_under(obj), *obj.weights)))

    def is_lambda(self, obj: Any) -> bool:
        return isinstance(obj, self._keras.layers.Lambda)

    def has_own_build(self, layer: Any) -> bool:
        return not getattr(type(layer).build, "_is_default", False)

    def knows_how_to_build(self, layer: Any, settings: LayerSettings) -> bool:
        """Whether `settings` has what the layer's `build` needs."""
        return True

    def can_be_built_again(self, layer: Any) -> bool:
        """Whether `settings` would let a load make the layer's variables."""
        return True

    def build(self, layer: Any, settings: LayerSettings) -> None:
        """Build a layer from its stored shapes, without running or tracing its `call`."""
        has_hook = self._objects.facts(type(layer)).defines("build_from_config")
        if has_hook or self.has_own_build(layer):
            with self._keeping_built_children(layer):
                self._run_build(layer, settings)
        self.mark_built(layer, settings)

    @abstractmethod
    def _run_build(self, layer: Any, settings: LayerSettings) -> None:
        """Run the layer's own `build` or `build_from_config` on the stored shapes."""

    @abstractmethod
    def mark_built(self, layer: Any, settings: LayerSettings) -> None:
        """Leave the layer as Keras does after a build, without running its `build`."""

    @contextlib.contextmanager
    def _keeping_built_children(self, layer: Any) -> Iterator[None]:
        """Within the block, make `build` do nothing on the children that came already built."""
        built = [child for child in layer._flatten_layers(include_self=False) if child.built]
        originals = [vars(child).get("build") for child in built]
        for child in built:
            vars(child)["build"] = _do_nothing
        try:
            yield
        finally:
            for child, original in zip(built, originals, strict=True):
                vars(child).pop("build", None)
                if original is not None:
                    vars(child)["build"] = original

    def internals(self, layer: Any, *, bare: bool) -> dict[str, Any]:
        """What the bases hold that no config has. `bare`: the user's `__init__` will not run."""
        if not bare:
            return {}
        return {name: vars(layer)[name] for name in self.base_settings if name in vars(layer)}

    def set_internals(self, layer: Any, internals: dict[str, Any]) -> None:
        """Put back what `internals` returned."""
        vars(layer).update({k: v for k, v in internals.items() if k in self.base_settings})

    def accessors(self, obj: Any) -> dict[str, StateAccessor]:
        """The state of Keras's part of an object that is not in variables."""
        role = self._objects.role(obj)
        if role is Role.LAYER:
            return preprocessing.accessors(self._objects, obj)
        if role is Role.HOLDER:
            return {
                n: c for b in self._objects.imported_backends() for n, c in b.accessors(obj).items()
            }
        return {}

    def attributes_with_state(self, obj: Any) -> dict[str, Any]:
        """The attributes through which an object's variables are reached."""
        if self._objects.role(obj) is Role.HOLDER and self.accessors(obj):
            return {}
        if preprocessing.is_opaque(self._objects, obj):
            return self._objects.user_attributes(obj)
        return self._objects.attributes(obj)

    def complete(self, obj: Any, stored_children: set[str]) -> None:
        """Create state that Keras makes on first use, if the stored object had it."""

    def mark_filled(self, layer: Any) -> None:
        """Leave a layer as Keras does once it has loaded the layer's variables."""

    def derives_constants(self, layer: Any) -> bool:
        """Whether `finalize_state` must run after the layer's variables change."""
        return preprocessing.derives_constants(self._objects, layer)

    @abstractmethod
    def compile_arguments(self, model: Any) -> dict[str, Any] | None:
        """The arguments that repeat the model's `compile`, or None if it is not compiled."""

    @abstractmethod
    def compile(self, model: Any, arguments: dict[str, Any], *, same_backend: bool) -> None:
        """Run Keras's own `compile` with what `compile_arguments` returned."""

    @abstractmethod
    def metrics_made_by_compile(self, model: Any) -> list[Any]:
        """The metrics that `compile` manages, with those that track the losses."""

    @abstractmethod
    def has_built_training(self, model: Any) -> bool:
        """Whether a compiled model's losses and metrics are built, as a first step leaves them."""

    def builds_itself(self, layer: Any, settings: LayerSettings) -> bool:
        """Whether the layer's class says that only its first call can build it."""
        says_so = self._objects.facts(type(layer)).defines("get_build_config")
        return says_so and settings.build is None and self.has_own_build(layer)

    def trainable_at_compile(self, model: Any) -> list[tuple[Any, bool]]:
        """Layers that the model trains, or does not, against their present flag."""
        return []

    def set_trainable_at_compile(self, model: Any, flags: list[tuple[Any, bool]]) -> None:
        """Put back what `trainable_at_compile` returned."""
        state = vars(model).get("_compiled_trainable_state")
        if state is not None:
            for layer in list(state):
                state[layer] = layer.trainable
            state.update(flags)

    def synchronise(self, model: Any) -> None:
        """Bring state back into the variables, where a running `fit` keeps it elsewhere."""

    def global_generators(self, layers: list[Any] | None) -> dict[str, StateAccessor]:
        """Process-wide random generators that the layers may draw from; all, given None."""
        return {}

    def generators_in_use(self) -> dict[str, StateAccessor]:
        """Those of `global_generators` that can be read without making them."""
        return {}

    def kept_gradients(self, model: Any) -> list[tuple[Any, StateAccessor]]:
        """Variables whose gradient may outlast a training step, and that gradient."""
        return []

    def unsaved_randomness(self, layer: Any) -> str | None:
        """Why a layer's random state cannot be saved, if it cannot."""
        return None

    def stored_order(self, obj: Any, own: list[Any]) -> list[Any]:
        """Those of an object's `own` variables that a `.keras` file numbers, in that order."""
        return own

    def forget_traces(self, *, constants_changed: bool) -> None:
        """Drop compiled functions that would go on using values from before a restore."""
        self._objects.backend.forget_traces(constants_changed=constants_changed)
