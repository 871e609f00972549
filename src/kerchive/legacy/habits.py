"""Give a model from Keras 2 the lookalikes with which it runs and trains as it did.

Which of them it needs depends on what only the built model shows: the ranks of its tensors, and
the weights inside the author's own layers.
"""

import inspect
import warnings
from typing import Any

from kerchive.display import printable
from kerchive.frameworks import Framework, releases
from kerchive.legacy.config import compiling
from kerchive.legacy.config.parser import OptimizerAge
from kerchive.snapshot.records import STAND_INS


def keep(fw: Framework, model: Any, layers: list[Any], age: OptimizerAge | None, name: str) -> None:
    """Change the classes of a model, its `layers` and its optimizer where Keras 3 would differ."""
    for layer in layers:
        if type(layer) is fw.objects.keras.layers.BatchNormalization and _was_fused(layer):
            _become(fw, layer, "Keras2FusedBatchNormalization")
        elif _is_transposed_badly(fw, layer):
            _become(fw, layer, f"Keras2{type(layer).__name__}")
    if any(weight.regularizer for weight in model.non_trainable_weights):
        _count_frozen_penalties(fw, model, name)
    if model.compiled and _is_not_told_of_training(fw, model):
        warnings.warn(
            f"Keras 3 trains the {printable(type(model).__name__)} in {name} without dropout and "
            "with fixed batch statistics. Give its call() the parameter training=None.",
            stacklevel=2,
        )
    if age is not None:
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        if lookalike := _optimizer_lookalike(fw, model, optimizer, age):
            _become(fw, optimizer, lookalike)


def _become(fw: Framework, obj: Any, lookalike: str) -> None:
    # A lookalike adds methods alone, so the object needs nothing else.
    object.__setattr__(obj, "__class__", fw.symbols.harmless(STAND_INS, lookalike))


def _was_fused(layer: Any) -> bool:
    """Whether TensorFlow ran a batch normalisation in its kernel for images and volumes."""
    rank = layer.input_spec.ndim if layer.built else None
    is_plain = not (getattr(layer, "renorm", False) or layer.synchronized)
    return is_plain and rank in (4, 5) and layer.axis % rank in (1, rank - 1)


def _is_transposed_badly(fw: Framework, layer: Any) -> bool:
    """Whether it is a transposed convolution that this back end may refuse, or shift."""
    layers = fw.objects.keras.layers
    if type(layer) not in (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose):
        return False
    if fw.backend == "tensorflow":
        return bool(layer.data_format == "channels_first" or max(layer.dilation_rate) > 1)
    # Keras 3.12 does, and 3.16 does not.
    is_early = releases.numbers(fw.version) < (3, 16)
    return fw.backend == "torch" and is_early and layer.padding == "same"


def _is_not_told_of_training(fw: Framework, model: Any) -> bool:
    """Whether layers miss the flag that Keras 2 passed on even if `call` did not take it."""
    if "training" in inspect.signature(model.call).parameters:
        return False
    kinds = fw.objects.keras.layers.BatchNormalization, fw.objects.keras.layers.Dropout
    return any(isinstance(layer, kinds) for layer in fw.layers.layers_under(model))


def _count_frozen_penalties(fw: Framework, model: Any, name: str) -> None:
    if fw.graphs.is_network(model) and type(model) is fw.graphs.base_of(model):
        _become(fw, model, f"Keras2{type(model).__name__}")
    elif model.compiled:
        warnings.warn(
            f"The {printable(type(model).__name__)} in {name} has frozen weights with "
            "regularizers. Keras 3 leaves those out, so its loss is lower by a constant.",
            stacklevel=2,
        )


def _optimizer_lookalike(
    fw: Framework, model: Any, optimizer: Any, age: OptimizerAge
) -> str | None:
    cls = type(optimizer).__name__
    has_embedding = any(weight.name == "embeddings" for weight in model.weights)
    if has_embedding and compiling.is_lazy(cls, vars(optimizer), age):
        return f"Keras2Lazy{cls}"
    if cls == "Nadam" and age != "since 2.11":
        return "Keras2Nadam"
    # Only TensorFlow gives the gradient of an embedding row by row.
    is_sparse, dense = has_embedding and fw.backend == "tensorflow", f"Keras2Dense{cls}"
    return dense if is_sparse and fw.symbols.harmless(STAND_INS, dense) else None
