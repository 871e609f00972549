"""Subclasses of Keras's own classes that predict the same, and run or train as Keras 2 did.

Each has the name, the module and the config of its original. A kerchive file keeps the subclass,
and a file for stock Keras gets the original, so that converting an ordinary model needs no
stand-in.
"""

from typing import Any

from kerchive.frameworks.kinds import ORIGINAL


def lookalike(original: type, stored_as: str, *rules: type) -> type:
    """A subclass of `original` with the methods of `rules`. `stored_as` is its name in a file."""
    names: dict[str, Any] = {"__module__": original.__module__, "__qualname__": stored_as}
    if hasattr(original, "_unpickle_model"):
        # Keras pickles a `.keras` file with this class method, and pickle looks its class up.
        names["_unpickle_model"] = original._unpickle_model
    return type(original)(
        original.__name__,
        (*rules, original),
        {**names, "__doc__": rules[0].__doc__, ORIGINAL: original},
    )


class View:
    """A layer with some other attributes, for its original's `call`. The layer is not changed."""

    def __init__(self, layer: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
