"""Spare Keras 3 the work that it would repeat for each layer of a load, to the same effect.

Unlike a hook, a shortcut is there only during a load, so that no compiler ever traces it. It gives
what Keras's own code would, so it does not matter which thread takes it, or if it ends early.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from kerchive.frameworks.keras3.objects import Keras3Objects

PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
# Where PyTorch keeps the attributes that are not in a module's `__dict__`.
_REGISTRIES = ("_modules", "_parameters", "_buffers")


class _Signatures:
    """Stands in for `inspect`, which Keras asks about the same four methods for every layer."""

    def __init__(self) -> None:
        self.getfullargspec = self._once_for_each(inspect.getfullargspec)
        self.signature = self._once_for_each(inspect.signature)

    def __getattr__(self, name: str) -> Any:
        return getattr(inspect, name)

    @staticmethod
    def _once_for_each(ask: Callable[..., Any]) -> Callable[..., Any]:
        answers: dict[tuple[Any, type], Any] = {}

        def answer(target: Any, **options: Any) -> Any:
            function = target.__func__ if type(target) is types.MethodType else target
            if options or type(function) is not types.FunctionType:
                return ask(target, **options)
            if (key := (function, type(target))) not in answers:
                answers[key] = ask(target)
            return answers[key]

        return answer


def _setattr_for_plain_values(objects: Keras3Objects, original: Any) -> Callable[..., None]:
    """A `Layer.__setattr__` that does not offer numbers and texts to each of Keras's trackers."""
    registries = _REGISTRIES if objects.backend.name == "torch" else ()

    @functools.cache
    def names_of(cls: type) -> frozenset[str] | None:
        """The class's own attributes, such as properties. None for a class of the user's."""
        return frozenset(dir(cls)) if objects.is_keras(cls) else None

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN_TYPES or (kind is tuple and PLAIN_TYPES.issuperset(map(type, value))):
            fields, of_class = layer.__dict__, names_of(type(layer))  # type: ignore[arg-type]
            if (
                of_class is not None
                and name not in of_class
                and "_tracker" in fields
                and type(fields.get(name)) in PLAIN_TYPES
                and not (registries and any(name in fields.get(r, ()) for r in registries))
            ):
                fields[name] = value
                return
        original(layer, name, value)

    return set_attribute


def _track_for_plain_values(original: Any) -> Callable[..., Any]:
    """A `Tracker.track` that passes over the numbers and texts in a layer's lists and dicts."""
    return lambda tracker, value: value if type(value) in PLAIN_TYPES else original(tracker, value)


class Shortcuts:
    """Puts the shortcuts in place for the time of a load."""

    def __init__(self, objects: Keras3Objects) -> None:
        self._objects = objects
        self._setattr = objects.keras.layers.Layer.__setattr__
        self._tracker = objects.private("utils.tracking").Tracker
        self._track = self._tracker.track

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Within the block, layers are made faster."""
        objects, signatures = self._objects, _Signatures()
        swaps: list[tuple[Any, str, Any, Any]] = [
            (objects.private(module), "inspect", inspect, signatures)
            for module in ("ops.operation", "layers.layer")
        ]
        swaps.append((self._tracker, "track", self._track, _track_for_plain_values(self._track)))
        # Flax's NNX has a say in every attribute.
        if not objects.private("backend.config").is_nnx_enabled():
            quicker = _setattr_for_plain_values(objects, self._setattr)
            swaps.append((objects.keras.layers.Layer, "__setattr__", self._setattr, quicker))
        try:
            for owner, name, theirs, ours in swaps:
                _swap(owner, name, theirs, ours)
            yield
        finally:
            for owner, name, theirs, ours in swaps:
                _swap(owner, name, ours, theirs)


def _swap(owner: Any, name: str, old: Any, new: Any) -> None:
    """Replace an attribute, unless another load or another library has replaced it."""
    if vars(owner).get(name) is old:
        setattr(owner, name, new)
