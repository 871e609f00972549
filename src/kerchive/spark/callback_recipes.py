"""Keras's own callbacks as plain data, since they have no config."""

import pickle
from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.base.configs import named_parameters

# The name of a class, its constructor's arguments, and the attributes to set afterwards.
Recipe = tuple[str, dict[str, Any], dict[str, Any]]


def class_named(fw: Framework, name: str) -> Any:
    """The callback class that Keras exports under a name, or None."""
    callbacks = fw.objects.keras.callbacks
    found = getattr(callbacks, name, None)
    return found if isinstance(found, type) and issubclass(found, callbacks.Callback) else None


def recipe_of(fw: Framework, callback: Any) -> Recipe:
    """How to make a callback again. A `TypeError` if it is not one of Keras's own."""
    cls, attributes = type(callback), vars(callback)
    if class_named(fw, cls.__name__) is not cls:
        raise TypeError(f"{cls.__name__} is not one of Keras's callbacks")
    parameters = named_parameters(cls)
    arguments = {name: attributes[name] for name in parameters if name in attributes}
    # Some callbacks of Keras 2 keep only what follows from their mode.
    has_lost_mode = "mode" in parameters and "mode" not in arguments
    tries = [arguments | {"mode": mode} for mode in ("min", "max")] if has_lost_mode else []
    recipes = []
    for given in tries or [arguments]:
        made = vars(cls(**given))
        rest = {
            name: value for name, value in attributes.items() if not _same(value, made.get(name))
        }
        recipes.append((cls.__name__, given, rest))
    return min(recipes, key=lambda recipe: len(recipe[2]))


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if hasattr(first, "__code__"):
        return first.__code__ is getattr(second, "__code__", None)
    return pickle.dumps(first) == pickle.dumps(second)


def made_from(fw: Framework, recipe: Recipe) -> Any:
    """The callback of a recipe."""
    name, arguments, attributes = recipe
    callback = class_named(fw, name)(**arguments)
    vars(callback).update(attributes)
    return callback
