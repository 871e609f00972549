"""An old file's optimizer, losses and metrics, as arguments for `compile`."""

import collections
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from kerchive.display import printable
from kerchive.legacy.config.ir import Name, Network, ObjectSpec, flattened, mapped, specs_in
from kerchive.legacy.config.masks import Masked, replaced_class
from kerchive.legacy.config.parser import OptimizerAge, Parser
from kerchive.snapshot.records import STAND_INS

_FUNCTIONS = {
    **dict.fromkeys(("kld", "KLD", "kullback_leibler_divergence"), "kl_divergence"),
    **dict.fromkeys(("cosine", "cosine_proximity"), "cosine_similarity"),
    "bce": "binary_crossentropy",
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
# The metrics that leave masked steps out in Keras 3 as they are.
_MEANS = re.compile(
    r"\w*(Accuracy|Crossentropy|Hinge)|Mean(Absolute|Squared)\w*Error|MeanMetricWrapper"
    r"|CosineSimilarity|KLDivergence|LogCoshError|Poisson"
)
_CROSSENTROPIES = {
    f"{kind}Crossentropy": activation
    for activation, kinds in (
        ("sigmoid", "Binary BinaryFocal"),
        ("softmax", "Categorical CategoricalFocal SparseCategorical"),
    )
    for kind in kinds.split()
}
_OLD_NADAM_PACE = 0.004
_LAZY = ("SGD", "RMSprop", "Adadelta", "Adamax", "Ftrl", "Nadam")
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
    parser.optimizer_age = "since 2.11"
    if is_old:
        parser.optimizer_age = "before 2.11" if "name" in config else "standalone"
    if is_old and name.name == "Nadam":
        # Its `decay` was the pace of its momentum, and never that of its learning rate.
        config = dict(config)
        pace = config.pop("decay", config.get("schedule_decay", _OLD_NADAM_PACE))
        if not math.isclose(pace, _OLD_NADAM_PACE, rel_tol=1e-6):
            parser.why_untrainable = (
                f"its Nadam has a schedule_decay of {pace}, which Keras has dropped"
            )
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


def trainable(parser: Parser, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
    """The arguments of `compile`, with an optimizer that refuses if training would be wrong."""
    if arguments is None:
        return None
    specs = specs_in(arguments["optimizer"])
    used = [found for spec in specs for found in (spec.cls, *flattened(spec.config))]
    unknown = [found for found in used if isinstance(found, Name) and _unknown_name(parser, found)]
    for name in unknown:
        parser.forget(name.name)
    advice = "Call model.compile() with an optimizer to train"
    if unknown:
        why = f"its optimizer needs {printable(unknown[0].name)}, which is not one of Keras's"
        advice += ", or load it with that in custom_objects="
    elif (why := parser.why_untrainable) == "":
        return arguments
    parser.optimizer_age = None
    reason = f"The model predicts, but does not train: {why}. {advice}."
    warnings.warn(f"{parser.stored.name}: {reason}", stacklevel=2)
    # Keras 2 has no stand-ins. A model that is not compiled refuses too.
    refusing = ObjectSpec(Name(STAND_INS, "MissingOptimizer"), {"reason": reason})
    return arguments | {"optimizer": refusing} if parser.target.framework == "keras3" else None


def is_lazy(cls: str, config: Mapping[str, Any], age: OptimizerAge | None) -> bool:
    """Whether an optimizer updated only the rows of an embedding that a batch used."""
    # For the others, and for those with a momentum of 0, that makes no difference.
    return age == "before 2.11" and cls in _LAZY and config.get("momentum") != 0


def for_tf_keras(parser: Parser, arguments: dict[str, Any], model: Any) -> None:
    """Choose tf_keras's optimizer of the old kind, where that of the new kind takes other steps."""
    spec, age = arguments["optimizer"], parser.optimizer_age
    if isinstance(spec, ObjectSpec) and age not in (None, "since 2.11"):
        has_embedding = any(layer.cls.name == "Embedding" for layer in specs_in(model))
        if spec.cls.name == "Nadam" or (has_embedding and is_lazy(spec.cls.name, spec.config, age)):
            spec.cls = Name("keras.optimizers.legacy", spec.cls.name)


def _function(parser: Parser, name: str, area: str) -> Name:
    is_given = parser.target.is_given(name)
    return parser.name(
        name if is_given else _FUNCTIONS.get(name, _FUNCTIONS.get(name.lower(), name)), area
    )


def _unknown_name(parser: Parser, found: Any) -> Name | None:
    """The class or the function of a loss or a metric, if it is neither Keras's nor given."""
    if isinstance(found, ObjectSpec):
        return _unknown_name(parser, found.config.get("fn")) or _unknown_name(parser, found.cls)
    if not isinstance(found, Name) or found.is_keras or found.module == STAND_INS:
        return None
    is_given = any(map(parser.target.is_given, (found.name, found.registered or found.name)))
    return None if is_given or parser.target.is_trusted(found.module, found.name) else found


def _missing_loss(parser: Parser, found: Any, name: Name) -> Any:
    """What holds the place of a loss whose code is not here, so that the optimizer is kept."""
    parser.forget(name.name)
    parser.missing_losses.append(name.name)
    if parser.target.framework == "keras2":
        return Name("", name.name)
    is_class = isinstance(found, ObjectSpec) and found.cls == name
    arguments = dict(found.config) if is_class else None
    try:
        text = json.dumps(arguments, default=lambda array: array.tolist())
    except AttributeError:
        text = json.dumps({"unknown_arguments": True})  # Its class will refuse that.
    return ObjectSpec(Name(STAND_INS, "MissingLoss"), {"name": name.name, "arguments": text})


def _wrapped_function(parser: Parser, function: str, config: dict[str, Any]) -> ObjectSpec | None:
    """The metric for a function of Keras 2's that Keras 3 has under no name, or another sign."""
    if function in ("ce", "crossentropy"):
        fn = {"fn": Name(STAND_INS, "crossentropy")}
        return ObjectSpec(Name("keras.metrics", "MeanMetricWrapper"), config | fn)
    is_cosine = _FUNCTIONS.get(function, function) == "cosine_similarity"
    if is_cosine and parser.stored.is_standalone and parser.stored.version < (2, 3):
        # It was the loss of that name then, which is the similarity's negative.
        fn = {"fn": Name("keras.losses", "cosine_similarity")}
        return ObjectSpec(Name("keras.metrics", "MeanMetricWrapper"), config | fn)
    return ObjectSpec(Name("keras.metrics", "CosineSimilarity"), config) if is_cosine else None


def loss_or_metric(parser: Parser, found: Any, area: str) -> Any:
    """Decoded losses or metrics, in any nesting, as the target Keras takes them."""
    if isinstance(found, dict):
        return {key: loss_or_metric(parser, item, area) for key, item in found.items()}
    if isinstance(found, list | tuple):
        items = (loss_or_metric(parser, item, area) for item in found)
        # Among lists, None stands for an output without metrics.
        keeps_none = area == "losses" or any(isinstance(item, list | tuple) for item in found)
        return [item for item in items if item is not None or keeps_none]
    if area == "metrics" and parser.converts:
        config = dict(found.config) if isinstance(found, ObjectSpec) else {"fn": found}
        function = config.pop("fn", None)
        function = function.name if isinstance(function, Name) else function
        if isinstance(function, str) and not parser.target.is_given(function):
            found = _wrapped_function(parser, function, {"name": function} | config) or found
    if isinstance(found, str) and not (area == "metrics" and found.lower() in _CHOSEN):
        function = _function(parser, found, area)
        # As text, it keeps the name that the logs had.
        is_short = found.lower() in ("mse", "mae", "mape", "msle", "bce") or function.name == found
        is_text = function.is_keras and is_short and (found.islower() or function.name == found)
        found = found if is_text else function
    elif isinstance(found, ObjectSpec) and found.cls.is_keras:
        config = found.config
        if config.get("reduction") == "auto" and parser.converts:
            config["reduction"] = "sum_over_batch_size"
        if not found.cls.name.endswith("Wrapper"):
            config.pop("fn", None)
        elif isinstance(config.get("fn"), str):
            config["fn"] = _function(parser, config["fn"], area)
    if (unknown := _unknown_name(parser, found)) is None:
        return found
    if area == "losses":
        return _missing_loss(parser, found, unknown)
    parser.forget(unknown.name)
    name = found.config.get("name", unknown.name) if isinstance(found, ObjectSpec) else unknown.name
    warnings.warn(
        f"The metric {printable(name)} in {parser.stored.name} is not one of Keras's, and is "
        "left out. Pass it in custom_objects= to keep it.",
        stacklevel=2,
    )
    return None


def _outputs(model: Any) -> Any:
    """The layer behind each of a model's outputs, in their nesting."""
    if isinstance(model, Network):
        return mapped(lambda output: output.call.layer, model.outputs)
    is_sequential = isinstance(model, ObjectSpec) and model.cls == Name("keras", "Sequential")
    return (
        _outputs(model.config["layers"][-1]) if is_sequential and model.config["layers"] else model
    )


def _on_logits(parser: Parser, loss: Any, layer: Any) -> Any:
    """From 2.4 on, a cross-entropy took the logits of the last activation, even of a wrong one.

    Returns the loss. Where Keras 3 would compute another, it and the layer become lookalikes.
    """
    while (inner := flattened(_outputs(layer))[0]) is not layer:
        layer = inner
    name, config = (loss.cls, loss.config) if isinstance(loss, ObjectSpec) else (loss, {})
    name = name.name if isinstance(name, Name) and name.is_keras else str(name)
    letters = _FUNCTIONS.get(name.lower(), name).replace("_", "").lower()
    cls = next((known for known in _CROSSENTROPIES if known.lower() == letters), None)
    if cls is None or not isinstance(layer, ObjectSpec):
        return loss
    activation = layer.config.get("activation")
    keeping = f"Keras2Logits{replaced_class(layer.cls.name)}"
    is_suited = activation == _CROSSENTROPIES[cls] and not config.get("from_logits")
    is_ours = layer.cls.is_keras or layer.cls.name == keeping
    if is_suited or activation not in ("sigmoid", "softmax"):
        return loss
    if not (is_ours and parser.target.has(STAND_INS, keeping)):
        return loss
    layer.cls = Name(STAND_INS, keeping)
    return ObjectSpec(Name(STAND_INS, f"Keras2Logits{cls}"), config)


def _numbered(names: list[str]) -> list[str]:
    """Keras 2's names of the outputs: a layer's further ones get numbers."""
    found: list[str] = []
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        chosen = name
        while chosen in found:
            counts[name] += 1
            chosen = f"{name}_{counts[name]}"
        found.append(chosen)
    return found


def _for_each_output(given: Any, outputs: Any, *, is_metrics: bool) -> list[Any]:
    """What one of `compile`'s arguments, in any of Keras 2's spellings, gives to each output."""
    names = [layer.stored_name for layer in flattened(outputs)]
    if isinstance(given, dict):
        if isinstance(outputs, dict) and given.keys() <= outputs.keys():
            parts = [(given.get(key), outputs[key]) for key in sorted(outputs)]
            return [x for part in parts for x in _for_each_output(*part, is_metrics=is_metrics)]
        if len(names) == len(given) == 1:
            return list(given.values())
        numbered = _numbered(names)
        if not given.keys() <= set(numbered):
            raise ValueError(f"compile names the outputs {list(given)}, and they are {numbered}")
        return [given.get(name) for name in numbered]
    is_list = isinstance(given, list)
    if not is_list or (is_metrics and not any(isinstance(item, list | dict) for item in given)):
        return [mapped(_copy, given) for _ in names]
    if len(names) == 1 and is_metrics:
        return [given]
    if isinstance(outputs, list) and len(outputs) == len(given) != len(names):
        parts = list(zip(given, outputs, strict=True))
        return [x for part in parts for x in _for_each_output(*part, is_metrics=is_metrics)]
    each = given if is_metrics else flattened(given)
    return [*each, *[None] * len(names)][: len(names)]


def _nested_like(outputs: Any, items: Iterator[Any]) -> Any:
    if isinstance(outputs, dict):
        return {key: _nested_like(outputs[key], items) for key in sorted(outputs)}
    if isinstance(outputs, list | tuple):
        return [_nested_like(output, items) for output in outputs]
    return next(items)


def _metrics_of_output(given: Any, prefix: str, *, is_masked: bool) -> list[Any]:
    found = []
    for metric in filter(None, flattened(given)):
        name = metric.name if isinstance(metric, Name) else metric
        if isinstance(name, str) and re.fullmatch(r"AUC|([A-Z][a-z]+[A-Z]*)+", name):
            cls = metric if isinstance(metric, Name) else Name("keras.metrics", name)
            metric = ObjectSpec(cls, {})
        if isinstance(metric, ObjectSpec):
            if prefix and isinstance(metric.config.get("name"), str):
                # Keras 2 stored the name of the logs, and Keras 3 would add the output's again.
                metric.config["name"] = metric.config["name"].removeprefix(prefix)
            if is_masked and not (metric.cls.is_keras and _MEANS.fullmatch(metric.cls.name)):
                metric = ObjectSpec(Name(STAND_INS, "MaskedMetric"), {"metric": metric})
        found.append(metric)
    return found


def for_keras3(parser: Parser, arguments: dict[str, Any], model: Any, masked: Masked) -> None:
    """Rewrite `compile`'s arguments with one entry for each output. `masked` is of those."""
    outputs, stored = _outputs(model), parser.stored
    layers = flattened(outputs)
    names = _numbered([layer.stored_name for layer in layers])
    masks = [masked[min(n, len(masked) - 1)] for n in range(len(names))]
    counts_padding = stored.version < (2, 10) and not (
        stored.is_standalone and stored.version < (2, 3)
    )
    for key in ("loss", "loss_weights", "metrics", "weighted_metrics"):
        if arguments[key] is None:
            continue
        each = _for_each_output(arguments[key], outputs, is_metrics=key.endswith("metrics"))
        for n, given in enumerate(each):
            if key == "loss_weights":
                each[n] = 1.0 if given is None else float(given)
            elif key != "loss":
                prefix = f"{names[n]}_" if len(names) > 1 else ""
                each[n] = _metrics_of_output(given, prefix, is_masked=masks[n])
            elif given is not None:
                if stored.version >= (2, 4):
                    each[n] = _on_logits(parser, given, layers[n])
                if masks[n] and counts_padding:
                    each[n] = ObjectSpec(Name(STAND_INS, "MeanOverAllSteps"), {"loss": each[n]})
        if key != "loss_weights" and not any(each):
            arguments[key] = None
        elif len(each) == 1:
            arguments[key] = each[0]
        else:
            arguments[key] = _nested_like(outputs, iter(each))
    if arguments["loss"] is None:
        arguments["loss_weights"] = None


def _copy(metric: Any) -> Any:
    return ObjectSpec(metric.cls, dict(metric.config)) if isinstance(metric, ObjectSpec) else metric


def arguments(parser: Parser) -> dict[str, Any] | None:
    """The arguments of `compile`, nested as they were stored. None if it was not called."""
    raw = parser.stored.training
    if not raw or not (chosen := raw.get("optimizer_config", raw.get("optimizer"))):
        return None
    found = {"optimizer": _raw_optimizer(parser, chosen)}
    found["loss_weights"] = parser.value(raw.get("loss_weights"))
    for key, area in LOSSES_AND_METRICS.items():
        found[key] = loss_or_metric(parser, parser.value(raw.get(key), area), area) or None
    return found | {key: raw[key] for key in ("run_eagerly", "steps_per_execution") if raw.get(key)}
