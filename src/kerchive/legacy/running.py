"""Have tf_keras load a SavedModel, which runs the graph in it."""

import contextlib
import importlib.util
from typing import Any

from kerchive import frameworks
from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import RebuildError
from kerchive.formats.base import ModelFile
from kerchive.legacy import saved_model
from kerchive.legacy.readers.file import KerasFile


def applies(file: ModelFile, into: str | None, consent: Consent) -> bool:
    """Whether a load has asked for that, and tf_keras is there to do it."""
    if not (isinstance(file, KerasFile) and file.stored.saved_model and file.has_architecture):
        return False
    if not consent.run_code or into == "keras3" or importlib.util.find_spec("tensorflow") is None:
        return False
    with contextlib.suppress(RebuildError):
        return frameworks.named("keras2") is not None
    return False


def load(file: ModelFile, consent: Consent, *, compile: bool) -> Any:
    """The tf_keras model in a SavedModel. It needs none of the author's classes."""
    assert isinstance(file, KerasFile) and file.stored.saved_model is not None
    keras = frameworks.named("keras2").objects.keras
    with saved_model.local_copy(file.stored.saved_model) as copy:
        try:
            return keras.models.load_model(copy, dict(consent.custom_objects), compile=compile)
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error, 600)}"
            advice = "\nIf that is about a loss or a metric, pass compile=False." if compile else ""
            raise RebuildError(f"tf_keras could not load {file.name}: {cause}{advice}") from error
