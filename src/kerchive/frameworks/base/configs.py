"""`get_config` and `from_config`, with live objects in place of nested configs.

Keras's own serialiser flattens each nested object into a dict, which loses sharing and fails on
classes without a config. Its deserialiser imports and builds whatever a dict names. Here both are
intercepted, so that every nested object becomes a record of its own and passes the trust check.
"""

import contextlib
import functools
import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from kerchive.frameworks import preprocessing
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.hooks import Hook
from kerchive.frameworks.kinds import Embedded, Role

_MARK = "kerchive_object"
_AS_THEY_ARE = Role.ARRAY, Role.TENSOR
_PLAIN = Role.ATOM, Role.CONTAINER, Role.WIRE


class _Unreadable(dict[str, Any]):
    """A nested config that fails a `get_config` that looks inside, so that attributes are used."""

    def __missing__(self, key: str) -> NoReturn:
        raise NotImplementedError("get_config reads the config of a nested object")

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise NotImplementedError("get_config changes the config of a nested object")


class Configs(ABC):
    """Gets objects' configs and makes objects from them. It hooks Keras's serialisers for good."""

    # Modules that define serialize_keras_object and deserialize_keras_object.
    serialisers: tuple[str, ...]
    # Modules with a deserialize_keras_object that serves classic HDF5 files alone.
    legacy_deserialisers: tuple[str, ...] = ()

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._keras = objects.keras
        self.serialise, self._deserialise = Hook(), Hook()
        for name in self.serialisers:
            module = objects.private(name)
            self.serialise.attach_to_function(module.serialize_keras_object)
            self._deserialise.attach_to_function(module.deserialize_keras_object)

    def embed(self, value: Any) -> dict[str, Any]:
        """A dict that passes for a serialised object, and deserialises to `value` itself."""
        name, config = type(value).__name__, _Unreadable()
        if isinstance(value, types.FunctionType):
            # Keras reduces its own activations to this text, and keeps the dict for others.
            name, config = "function", value.__name__ if self._objects.is_keras(value) else "?"  # type: ignore[assignment]
        return {
            "module": "kerchive",
            "class_name": name,
            "config": config,
            "registered_name": name,
            _MARK: Embedded(value),
        }

    def embedded_in(self, config: dict[str, Any]) -> Embedded | None:
        """The live object in a dict that `embed` made. None for any other dict."""
        found = config.get(_MARK)
        return found if isinstance(found, Embedded) else None

    def _embed_objects(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for Keras's serialiser: embed an object, and do not flatten it."""
        (value,) = (*args, *kwargs.values())
        role = self._objects.role(value)
        if value is None or role in _AS_THEY_ARE:
            return value
        is_plain = role in _PLAIN or type(value).__name__ in ("TensorShape", "DType")
        return original(value) if is_plain else self.embed(value)

    def _release_objects(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for Keras's deserialiser: return an embedded object as it is."""
        config = args[0] if args else kwargs.get("config")
        if isinstance(config, dict):
            if embedded := self.embedded_in(config):
                return embedded.value
        elif not isinstance(config, (str, list, tuple)):
            return config
        return original(*args, **kwargs)

    def get(self, obj: Any, base: type | None = None) -> dict[str, Any]:
        """The config of `obj`, or of its part that belongs to the Keras class `base`."""
        cls: Any = base or type(obj)
        # Not `handled_by`, which takes longer than most objects' `get_config`.
        previous = self.serialise.handler
        try:
            self.serialise.handler = self._embed_objects
            if cls in self._objects.cores:
                return self.core_config(obj)
            if cls is self._keras.layers.Lambda:
                return self._lambda_config(obj)
            try:
                config = cls.get_config(obj)
            except (NotImplementedError, AttributeError):
                if not self._objects.is_keras(cls):
                    raise
                config = self._arguments_from_attributes(obj, cls)
        finally:
            self.serialise.handler = previous
        if not isinstance(config, dict):
            raise TypeError(f"get_config returned a {type(config).__name__}")
        return preprocessing.without_state(self._objects, obj, dict(config))

    @abstractmethod
    def core_config(self, obj: Any) -> dict[str, Any]:
        """The constructor arguments of a bare base such as Layer, without Keras's guesses."""

    def _lambda_config(self, layer: Any) -> dict[str, Any]:
        """A Lambda's arguments as live objects, where its own config would hold bytecode."""
        arguments = {"function": layer.function, "output_shape": layer._output_shape}
        arguments |= {"mask": layer.mask, "arguments": layer.arguments}
        return self.core_config(layer) | arguments

    def _arguments_from_attributes(self, obj: Any, cls: type) -> dict[str, Any]:
        """A config read from attributes. Keras's operations have none if given, say, an array."""
        return {name: getattr(obj, name) for name in named_parameters(cls)}

    def create(self, cls: Any, config: dict[str, Any]) -> Any:
        """A new object from its config."""
        if cls is self._keras.layers.Lambda or not hasattr(cls, "from_config"):
            return cls(**config)
        return cls.from_config(config)

    def initialise(self, obj: Any, base: Any, config: dict[str, Any]) -> None:
        """Run the `__init__` of the Keras class `base` on `obj`, as `from_config` would."""
        if base in self._objects.cores or base is self._keras.layers.Lambda:
            if isinstance(config.get("dtype"), dict):
                config["dtype"] = self._keras.saving.deserialize_keras_object(config["dtype"])
            base.__init__(obj, **config)
            return

        def initialise_instead(_: type, *args: Any, **kwargs: Any) -> Any:
            base.__init__(obj, *args, **kwargs)
            return obj

        self.create(type(base)(base.__name__, (base,), {"__new__": initialise_instead}), config)

    @contextlib.contextmanager
    def loading(self, custom_objects: dict[str, Any], *, run_code: bool) -> Iterator[None]:
        """A context for building from configs with the given consent, and no ambient one."""
        with (
            self._deserialise.handled_by(self._release_objects),
            self._objects.private("saving.serialization_lib").SafeModeScope(not run_code),
            self._keras.saving.custom_object_scope(custom_objects),
        ):
            yield

    @functools.cached_property
    def _any_deserialise(self) -> Hook:
        """A hook on every deserialiser, also those that only Keras's own loaders call."""
        hook = Hook()
        for name in (*self.serialisers, *self.legacy_deserialisers):
            hook.attach_to_function(self._objects.private(name).deserialize_keras_object)
        return hook

    def inspecting(self, check: Callable[[Any], None]) -> AbstractContextManager[None]:
        """A context in which `check` sees each config before Keras builds from it."""

        def checked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            check(args[0] if args else kwargs.get("config", kwargs.get("identifier")))
            return original(*args, **kwargs)

        return self._any_deserialise.handled_by(checked)

    def reading_assets(self) -> Any:
        """A context in which a layer may read its asset files, as in Keras's own load."""
        return self._objects.private("saving.serialization_lib").SafeModeScope(False)

    @abstractmethod
    def default_policy(self, name: str | None) -> AbstractContextManager[None]:
        """A context in which layers that are made without a dtype get the policy `name`."""


def named_parameters(cls: type) -> list[str]:
    """The names of a constructor's parameters, without `*args` and `**kwargs`."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@functools.cache
def parameters_anywhere(cls: type) -> frozenset[str]:
    """The named parameters of the constructors of a class and its ancestors."""
    ancestors = (ancestor for ancestor in cls.__mro__[:-1] if "__init__" in vars(ancestor))
    return frozenset(name for ancestor in ancestors for name in named_parameters(ancestor))


def without_unknown_unset(cls: type, config: dict[str, Any]) -> dict[str, Any]:
    """A later Keras's config, without the arguments that `cls` lacks and that were not in use."""
    known = parameters_anywhere(cls)
    unset = {key for key, value in config.items() if value is None or value is False} - known
    # So are the settings of what is switched off, as `renorm_momentum` is with `renorm`.
    prefixes = tuple(f"{key}_" for key in unset)
    return {
        key: value
        for key, value in config.items()
        if key in known or not (key in unset or key.startswith(prefixes))
    }
