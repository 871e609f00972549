"""Put the caller's functions in place of those of Keras's that a config names by a text."""

from collections.abc import Mapping
from typing import Any

_AREAS = {"loss": "losses", "metrics": "metrics", "weighted_metrics": "metrics"}


def in_arguments(arguments: Any, given: Mapping[str, Any]) -> Any:
    """A config, or the arguments of `compile`, with the functions that are `given` by full name."""
    if not given or not isinstance(arguments, dict):
        return arguments
    for key, value in arguments.items():
        if area := "activations" if str(key).endswith("activation") else _AREAS.get(key):
            arguments[key] = _replaced(value, area, given)
    return arguments


def _replaced(value: Any, area: str, given: Mapping[str, Any]) -> Any:
    if isinstance(value, str):
        return given.get(f"keras.{area}.{value}", value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, area, given) for item in value)
    if type(value) is dict and "class_name" not in value:
        return {key: _replaced(item, area, given) for key, item in value.items()}
    return value
