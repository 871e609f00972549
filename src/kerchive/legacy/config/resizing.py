"""Replace the layers that resize images, where Keras 3 would give other numbers or fail."""

from typing import Any

from kerchive.legacy.config import graphs, masks
from kerchive.legacy.config.ir import Name, specs_in
from kerchive.snapshot.records import STAND_INS

# The methods that give TensorFlow's numbers on every back end, for an image of floats.
_SAME_TODAY = {"Resizing": ("bilinear",), "UpSampling2D": ("nearest", "bilinear")}


def replace_layers(model: Any) -> None:
    """Rewrite the specs of one Keras 2 model, in place."""
    specs = specs_in(model)
    takes_integers = any(
        "int" in str(spec.config.get("dtype")) and len(spec.config.get("batch_shape") or ()) == 4
        for spec in filter(graphs.is_input, specs)
    )
    for spec in specs:
        if spec.cls.is_keras and (same := _SAME_TODAY.get(spec.cls.name)):
            method = spec.config.get("interpolation", same[0])
            # Keras 3 rounds to the integers that it is given, or is to return.
            rounds = "int" in str(spec.config.get("dtype")) or (
                takes_integers and method != "nearest"
            )
            if method not in same or rounds:
                spec.cls = Name(STAND_INS, masks.PREFIX + spec.cls.name)
