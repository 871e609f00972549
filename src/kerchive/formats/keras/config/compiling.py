"""An old file's optimizer, losses and metrics, as arguments for `compile`."""

import warnings
from typing import Any

from kerchive.display import printable
from kerchive.formats.keras.config.ir import Name, Network, ObjectSpec, outputs_in
from kerchive.formats.keras.config.parser import Parser

_FUNCTIONS = {
    **dict.fromkeys(("kld", "KLD", "kullback_leibler_divergence"), "kl_divergence"),
    **dict.fromkeys(("cosine", "cosine_proximity"), "cosine_similarity"),
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "logcosh": "log_cosh",
    "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error",
    "huber_loss": "huber",
}
# Keras chooses the function behind these by the shapes of the outputs.
_CHOSEN = ("acc", "accuracy", "ce", "crossentropy")
# The arguments of `compile` that score a model, and the modules where Keras keeps them.
LOSSES_AND_METRICS = {"loss": "losses", "metrics": "metrics", "weighted_metrics": "metrics"}
_OF_KERAS2_ALONE = ("jit_compile", "is_legacy_optimizer", "schedule_decay")


def is_of_old_kind(config: dict[str, Any]) -> bool:
    """Whether an optimizer's config is from before their rewrite in Keras 2.11."""
    return "use_ema" not in config


def optimizer(parser: Parser, cls: str, config: dict[str, Any], raw: dict[str, Any]) -> ObjectSpec:
    """An optimizer of any age, with the settings that give the same updates today."""
    if parser.is_old and cls.rpartition(">")[2].startswith("LossScaleOptimizer"):
        inner = config.get("inner_optimizer", config.get("optimizer"))
        settings = {
            "inner_optimizer": inner,
            "initial_scale": config.get("initial_scale") or 2.0**15,
        }
        settings["dynamic_growth_steps"] = config.get("dynamic_growth_steps") or 2**30
        module = "keras.optimizers" if parser.converts else "keras.mixed_precision"
        return ObjectSpec(Name(module, "LossScaleOptimizer"), settings)
    name = parser.name(cls, "optimizers", raw.get("module"), raw.get("registered_name"))
    if not (parser.is_old and name.is_keras):
        return ObjectSpec(name, config)
    is_old = is_of_old_kind(config)
    config = {key: value for key, value in config.items() if key not in _OF_KERAS2_ALONE}
    if not config.get("adaptive_epsilon"):
        config.pop("adaptive_epsilon", None)
    if "lr" in config:
        config["learning_rate"] = config.pop("lr")
    if decay := config.pop("decay", 0):
        rates = {"initial_learning_rate": config["learning_rate"], "decay_rate": decay}
        schedule = Name("keras.optimizers.schedules", "InverseTimeDecay")
        config["learning_rate"] = ObjectSpec(schedule, rates | {"decay_steps": 1})
    if config.get("epsilon", 1) is None:
        del config["epsilon"]
    if is_old and name.name in ("RMSprop", "Adagrad") and not config.get("momentum"):
        # It was added to the square root then, and is added under it now.
        config["epsilon"] = config.get("epsilon", 1e-7) ** 2
    if is_old and "name" not in config:
        # Keras before it joined TensorFlow.
        if "clipnorm" in config:
            config["global_clipnorm"] = config.pop("clipnorm")
        if name.name == "Adagrad":
            config["initial_accumulator_value"] = 0.0
    return ObjectSpec(name, config)


def _raw_optimizer(parser: Parser, raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    config = {
        key: _raw_optimizer(parser, value) if key.endswith("optimizer") else value
        for key, value in raw["config"].items()
    }
    return optimizer(parser, raw["class_name"], parser.fields(config), raw)


def _function(parser: Parser, name: str, area: str) -> Name:
    is_given = parser.target.is_given(name)
    return parser.name(
        name if is_given else _FUNCTIONS.get(name, _FUNCTIONS.get(name.lower(), name)), area
    )


def _is_unknown(parser: Parser, found: Any) -> bool:
    name = found.cls if isinstance(found, ObjectSpec) else found
    if isinstance(found, ObjectSpec) and _is_unknown(parser, found.config.get("fn")):
        return True
    if not isinstance(name, Name) or name.module:
        return False
    return not any(map(parser.target.is_given, (name.name, name.registered or name.name)))


def loss_or_metric(parser: Parser, found: Any, area: str) -> Any:
    """Decoded losses or metrics, in any nesting, as the target Keras takes them."""
    if isinstance(found, dict):
        return {key: loss_or_metric(parser, item, area) for key, item in found.items()}
    if isinstance(found, list | tuple):
        items = (loss_or_metric(parser, item, area) for item in found)
        return [item for item in items if item is not None or area == "losses"]
    if isinstance(found, str) and not (area == "metrics" and found in _CHOSEN):
        function = _function(parser, found, area)
        # As text, it keeps the name that the logs had.
        is_short = found in ("mse", "mae", "mape", "msle") or function.name == found
        found = found if function.is_keras and is_short else function
    elif isinstance(found, ObjectSpec) and found.cls.is_keras:
        config = found.config
        if config.get("reduction") == "auto" and parser.converts:
            config["reduction"] = "sum_over_batch_size"
        if not found.cls.name.endswith("Wrapper"):
            config.pop("fn", None)
        elif isinstance(config.get("fn"), str):
            config["fn"] = _function(parser, config["fn"], area)
    if area == "metrics" and _is_unknown(parser, found):
        name = (
            found.config.get("name", found.cls.name)
            if isinstance(found, ObjectSpec)
            else found.name
        )
        warnings.warn(
            f"The metric {printable(name)} in {parser.stored.name} is not one of Keras's, and is "
            "left out. Pass it in custom_objects= to keep it.",
            stacklevel=2,
        )
        return None
    return found


def _output_names(parser: Parser) -> list[str] | None:
    """The names of the outputs. None unless they are one tensor, or a flat list."""
    config = parser.stored.config["config"] if parser.stored.config else {}
    ends: Any = parser.value(config["output_layers"]) if "output_layers" in config else [[""]]
    if isinstance(ends, dict) or not all(isinstance(end, list | tuple) for end in ends):
        return None if isinstance(ends, dict) else [ends[0]]
    return [end[0] for end in ends] if all(isinstance(end[0], str) for end in ends) else None


def for_keras3(arguments: dict[str, Any], model: Any, names: list[str] | None) -> None:
    """Rewrite `compile`'s arguments. Keras 2 gives a flat list of metrics to every output."""
    count = len(outputs_in(model.outputs)) if isinstance(model, Network) else 1
    for key in ("loss", "loss_weights", "metrics", "weighted_metrics"):
        given = arguments[key]
        if names is not None and isinstance(given, dict) and given.keys() <= set(names):
            absent = {"loss": None, "loss_weights": 1.0}.get(key, [])  # type: ignore[var-annotated]
            given = [given.get(name, absent) for name in names]
            given = [
                [m] if key.endswith("metrics") and not isinstance(m, list) else m for m in given
            ]
        if key.endswith("metrics") and isinstance(given, list) and given:
            if not all(isinstance(item, list) for item in given):
                given = [[_copy(metric) for metric in given] for _ in range(count)]
            given = given if any(given) else None
        arguments[key] = given[0] if count == 1 and isinstance(given, list) and given else given


def _copy(metric: Any) -> Any:
    return ObjectSpec(metric.cls, dict(metric.config)) if isinstance(metric, ObjectSpec) else metric


def arguments(parser: Parser, model: Any) -> dict[str, Any] | None:
    """The arguments of `compile`. None if the model was not compiled."""
    raw = parser.stored.training
    if not raw or not (chosen := raw.get("optimizer_config", raw.get("optimizer"))):
        return None
    found = {"optimizer": _raw_optimizer(parser, chosen), "loss_weights": raw.get("loss_weights")}
    for key, area in LOSSES_AND_METRICS.items():
        found[key] = loss_or_metric(parser, parser.value(raw.get(key), area), area) or None
    found |= {key: raw[key] for key in ("run_eagerly", "steps_per_execution") if raw.get(key)}
    if parser.converts:
        for_keras3(found, model, _output_names(parser))
    return found
