"""What stock Keras needs in order to open a file, judged by its configs and without Keras."""

import functools
import importlib.resources
from collections.abc import Iterator, Mapping
from typing import Any

from kerchive.display import printable
from kerchive.formats.base import StockConfigs

# What Keras's configs name beside its public classes and functions.
_OTHER_NAMES = frozenset(
    {
        *("AddLoss", "AddMetric", "ClassMethod", "InstanceMethod", "InstanceProperty", "Policy"),
        *("SlicingOpLambda", "TFOpLambda", "TensorFlowOpLayer", "TensorShape", "TypeSpec"),
        *("BCE", "acc", "accuracy", "bce", "ce", "crossentropy", "function"),
    }
)
_KERAS_PACKAGES = ("keras", "tf_keras", "keras_hub", "keras_cv", "keras_nlp")
_FUNCTION_KEYS = ("activation", "recurrent_activation", "fn")
_COMPILE_KEYS = ("loss", "metrics", "weighted_metrics")
# In a classic file's compile settings, Keras 3 reads these only from 3.16 on.
_ALIASES = {"mse", "mae", "mape", "msle", "kld", "bce"}
_MOST_NAMES = 6


@functools.cache
def keras_names() -> frozenset[str]:
    """The names of the public classes and functions that Keras's configs may hold."""
    listed = importlib.resources.files("kerchive.legacy.config") / "keras_names.txt"
    return frozenset(listed.read_text().split())


def dicts_in(config: Any) -> Iterator[Mapping[Any, Any]]:
    """Each dict in a config, at any depth."""
    pending = [config]
    while pending:
        if isinstance(part := pending.pop(), Mapping):
            yield part
            pending += part.values()
        elif isinstance(part, list | tuple):
            pending += part


def keras3_builds_classic(config: Any) -> bool:
    """Whether Keras 3 builds the model again from a `model_config` that it has written."""
    if not any("layers" in found for found in dicts_in(config)):
        return False
    for entry in dicts_in(config):
        match entry:
            case {"class_name": "__ellipsis__" | "__bytes__"}:
                return False
            case {"module": _} | {"class_name": "InputLayer"}:
                continue
            # An operation, such as that of `x / 255`, which it looks for among the layers.
            case {"class_name": str(name), "config": dict(own), "inbound_nodes": _} if (
                name in keras_names() and "trainable" not in own
            ):
                return False
            # It drops several axes, and the layer gets its default.
            case {"class_name": _, "config": {"axis": [_, _, *_]}}:
                return False
    return True


def _named(config: Any) -> Iterator[Any]:
    """The classes and functions that a config names, apart from those of Keras's own packages."""
    for entry in dicts_in(config):
        if str(entry.get("module")).partition(".")[0] in _KERAS_PACKAGES:
            continue
        if "config" in entry:
            is_function = entry.get("class_name") == "function"
            yield entry["config"] if is_function else entry.get("class_name")
        if entry.get("function_type") == "function":
            yield entry.get("function")
        yield from (entry.get(key) for key in _FUNCTION_KEYS)


def _compiled_with(training: Any) -> Iterator[str]:
    """The losses and metrics that compile settings give by name alone."""
    pending = [training.get(key) for key in _COMPILE_KEYS] if isinstance(training, dict) else []
    while pending:
        if isinstance(current := pending.pop(), str):
            yield current
        elif isinstance(current, list):
            pending += current
        elif isinstance(current, dict) and "class_name" not in current:
            pending += current.values()


def _unknown(names: Iterator[Any]) -> list[str]:
    texts = {name.removeprefix("Custom>") for name in names if isinstance(name, str)}
    unknown = texts - keras_names() - _OTHER_NAMES
    return sorted(name for name in unknown if not name.startswith("__"))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(printable, names[:_MOST_NAMES])) + more


def arguments(configs: StockConfigs, version: tuple[int, ...]) -> list[str]:
    """What the `load_model` of a file's own Keras must be given, in words."""
    found, by_name = [], list(_compiled_with(configs.training))
    of_model = _unknown(_named(configs.model))
    if of_model:
        found.append(f"custom_objects for {_listed(of_model)}")
    if any(entry.get("class_name") == "__lambda__" for entry in dicts_in(configs.model)):
        found.append("safe_mode=False, on the Python that wrote its lambdas")
    of_compile = _unknown(iter([*_named(configs.training), *by_name]))
    if configs.is_classic and (3,) <= version < (3, 16) and _ALIASES & {*map(str.lower, by_name)}:
        found.append("compile=False")
    elif of_compile := [name for name in of_compile if name not in of_model]:
        found.append(f"compile=False or custom_objects for {_listed(of_compile)}")
    return found
