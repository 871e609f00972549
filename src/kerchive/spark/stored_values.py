"""A stage's parameter as a kerchive file, so that it loads under the same trust as a model."""

import io
import warnings
from typing import Any

from kerchive.architecture.trust import Consent
from kerchive.errors import FormatWarning
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.loading.load import load
from kerchive.saving.save import save
from kerchive.spark import callback_recipes, compiling
from kerchive.tools.open import open as open_archive


def encode(fw: Framework, name: str, value: Any, model: Any) -> bytes | None:
    """The file of a parameter's value. None if it holds code, which is left to a pickle."""
    held: dict[str, Any] = {"value": value}
    try:
        if name == "callbacks":
            held["value"] = [callback_recipes.recipe_of(fw, callback) for callback in value]
        elif fw.objects.role(value) is Role.OPTIMIZER and fw.optimizers.has_stepped(value):
            # Its slots can be stored only beside the variables that they belong to.
            held["value"] = compiling.optimizer_for(model, value)
            held["variables"] = list(model.trainable_variables)
        # A file holds a layer, and this one of Keras's own takes any arguments.
        keras = fw.objects.keras
        carrier = keras.layers.Lambda(keras.activations.linear, arguments=held, name=name)
        with warnings.catch_warnings(action="ignore", category=FormatWarning):
            save(carrier, file := io.BytesIO(), cluster=False)
    except Exception:
        # A pickle takes more, and says what is wrong with a value that it cannot take.
        return None
    with open_archive(file) as archive:
        needs = archive.needs_trust
    has_code = needs.run_code or needs.custom_objects or "__main__" in needs.trusted
    return None if has_code else file.getvalue()


def decode(fw: Framework, name: str, content: bytes, consent: Consent) -> Any:
    """The value in a file from `encode`."""
    file = io.BytesIO(content)
    carrier = load(file, trusted=consent.trusted, run_code=consent.run_code, cluster=False)
    value = _unwrapped(fw, carrier.arguments["value"])
    if name == "callbacks":
        return [callback_recipes.made_from(fw, recipe) for recipe in value]
    return value


def _unwrapped(fw: Framework, value: Any) -> Any:
    """A value without the wrappers that a layer puts around its lists and dicts."""
    value = fw.objects.plain(value)
    if type(value) is dict:
        return {key: _unwrapped(fw, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_unwrapped(fw, item) for item in value)
    return value
