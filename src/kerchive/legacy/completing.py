"""Finish a model that was built from an old config, where that leaves something out."""

from collections.abc import Mapping
from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.legacy import habits
from kerchive.legacy.binding import orders
from kerchive.legacy.config.converting import ConvertedArchitecture
from kerchive.state.walk import Walk


def complete(
    fw: Framework, model: Any, built: Mapping[int, Any], converted: ConvertedArchitecture
) -> None:
    """Note the layers' order, build what is not built, and freeze the parts of frozen layers."""
    for index, listed in converted.orders.items():
        orders.remember(built[index], [built[layer] for layer in listed])
    for index, cls in converted.classes.items():
        if fw.objects.role(built.get(index)) is Role.LAYER:
            orders.remember_class(built[index], cls)
    if not model.built and isinstance(converted.build, dict):
        model.build_from_config(converted.build)
    if not model.built and converted.input_shapes:
        for index, shape in converted.input_shapes.items():
            _build(built[index], shape)
        # It has no graph, and calls its layers in turn.
        model.built = True
    layers = [node.obj for node in Walk(fw).visit({"": model}).having(Role.LAYER)]
    for layer in layers:
        activation = getattr(layer, "activation", None)
        if fw.objects.role(activation) is Role.LAYER and (
            given := (layer.get_build_config() or {}).get("input_shape")
        ):
            _build(activation, layer.compute_output_shape(tuple(given)))
        if fw.name == "keras3" and not (layer.trainable or fw.objects.is_model(layer)):
            # Keras 3 trains a layer's parts by their own flags, which its constructor does not set.
            # On TensorFlow, setting the value that the flag has does nothing.
            layer.trainable = True
            layer.trainable = False
    if converted.is_converted:
        habits.keep(fw, model, layers, converted.optimizer_age, converted.snapshot.name)


def _build(layer: Any, shape: tuple[int | None, ...]) -> None:
    if not layer.built:
        layer.build(shape)
        layer.built = True
