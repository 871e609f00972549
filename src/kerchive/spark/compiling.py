"""The compiled copy of a model that an estimator trains."""

import warnings
from collections.abc import Mapping
from typing import Any

from kerchive import frameworks
from kerchive.errors import CheckpointWarning, UsageError
from kerchive.spark.serialized_model import SerializedModel

_KEPT = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")


def compiled_copy(original: Any, given: Mapping[str, Any], custom_objects: Any) -> Any:
    """A copy of a model, compiled as it was but for the arguments in `given` that are set."""
    if original is None:
        raise UsageError("Give the estimator a Keras model, with model=.")
    fw = frameworks.of(original)
    model = SerializedModel.of(original).open(on_driver=True)
    given = {name: value for name, value in given.items() if value not in (None, [])}
    earlier = fw.layers.compile_arguments(model) or {}
    if not earlier and "optimizer" not in given:
        raise UsageError("Give the estimator optimizer= and loss=, or compile the model first.")
    if is_own_optimizer(original, optimizer := given.get("optimizer")):
        given["optimizer"] = model.optimizer
    elif hasattr(optimizer, "get_config"):
        given["optimizer"] = optimizer_for(model, optimizer)
    if given:
        with fw.objects.keras.utils.custom_object_scope(custom_objects or {}):
            model.compile(**{n: earlier[n] for n in _KEPT if earlier.get(n) is not None} | given)
    return model


def is_own_optimizer(model: Any, optimizer: Any) -> bool:
    """Whether a model was compiled with this very optimizer."""
    own = getattr(model, "optimizer", None)
    return own is not None and any(
        optimizer is o for o in (own, getattr(own, "inner_optimizer", own))
    )


def optimizer_for(model: Any, optimizer: Any) -> Any:
    """A copy of another model's optimizer. Its state goes to this one's variables, in order."""
    fw, copy = frameworks.of(model), type(optimizer).from_config(optimizer.get_config())
    if not fw.optimizers.has_stepped(optimizer):
        return copy
    fw.optimizers.build(copy, model.trainable_variables)
    # Keras 2 has a method where Keras 3 has a property.
    old, new = (o.variables() if callable(o.variables) else o.variables for o in (optimizer, copy))
    if list(map(fw.variables.spec, old)) == list(map(fw.variables.spec, new)):
        for source, target in zip(old, new, strict=True):
            fw.variables.write(target, fw.variables.snapshot(source))
        return copy
    warnings.warn(
        "The optimizer has trained weights of other shapes than this model's, so its state does "
        "not apply. Training starts with a new one of the same settings.",
        CheckpointWarning,
        stacklevel=5,
    )
    return type(optimizer).from_config(optimizer.get_config())
