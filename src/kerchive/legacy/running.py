"""Have tf_keras load a SavedModel, which runs the graph in it."""

import importlib.util
import io
import os
import re
import warnings
from pathlib import Path
from typing import Any

from kerchive import frameworks, stores
from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import RebuildError, TrustError, UsageError
from kerchive.formats.base import RawFile
from kerchive.legacy import importing
from kerchive.legacy.readers.formats import KerasArchive, KerasWeights
from kerchive.legacy.readers.stored import KerasContent
from kerchive.legacy.saved_model import GRAPH_FILE, SavedModelFolder


def load_saved_model(
    found: SavedModelFolder, into: str | None, consent: Consent, *, compile: bool
) -> Any:
    """Have tf_keras load a SavedModel, which needs consent to run code, and move it `into`."""
    if not any(map(importlib.util.find_spec, ("tf_keras", "tensorflow"))):
        raise found.refusal()
    if not consent.run_code:
        raise TrustError(str(found.refusal()), run_code=True)
    keras = frameworks.named("keras2").objects.keras
    with found.local_copy() as copy:
        # Before TensorFlow 2.5, the layers' configs were in the graph's own file.
        files = (Path(copy, name) for name in ("keras_metadata.pb", GRAPH_FILE))
        metadata = next(file for file in files if file.exists()).read_bytes()
        if b'"class_name"' not in metadata:
            raise UsageError(
                f"{found.address.name} is a SavedModel for serving, with no Keras model in it. Use "
                "tf.saved_model.load, or keras.layers.TFSMLayer."
            )
        # For Keras 3, the caller's classes are of Keras 3. tf_keras does without them.
        given = {} if into == "keras3" else dict(consent.custom_objects)
        try:
            model = keras.models.load_model(copy, given, compile=compile)
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error, 600)}"
            advice = "\nIf that is about a loss or a metric, pass compile=False." if compile else ""
            raise RebuildError(
                f"tf_keras could not load {found.address.name}: {cause}{advice}"
            ) from error
        # Only now, as it imports TensorFlow.
        from kerchive.frameworks.keras2 import saved_optimizer

        if into != "keras3":
            return model
        if not saved_optimizer.restore(frameworks.of(model), model, copy):
            raise RebuildError(
                f"The optimizer's state in {found.address.name} belongs to other variables than "
                "the model trains. Pass compile=False to load the model without it."
            )
        stored = _as_keras_file(model, copy, found.address.name)
    # What a mask does depends on the release that wrote the SavedModel.
    if version := re.search(rb'"keras_version": "(2\.[\w.-]{1,20})"', metadata):
        stored.keras = version[1].decode()
    return importing.load_keras(
        frameworks.named("keras3"), stored, stored, consent, compile=compile
    )


def _as_keras_file(model: Any, folder: str, name: str) -> KerasContent:
    """A tf_keras model as a file of Keras's holds it. `folder` is a copy of its SavedModel."""
    fw = frameworks.of(model)
    advice = 'Load it with into="tf_keras".'
    if not fw.graphs.is_network(model):
        raise RebuildError(
            f"{name} holds a subclassed model, whose code it has only as a TensorFlow graph, so "
            f"it cannot move to Keras 3. {advice}"
        )
    # Only an archive holds vocabularies, and only HDF5 the state of an optimizer of the old kind.
    is_legacy = model.optimizer is not None and fw.optimizers.is_legacy(model.optimizer)
    path = os.path.join(folder, "model.h5" if is_legacy else "model.keras")
    try:
        with warnings.catch_warnings(action="ignore"):
            model.save(path)
    except Exception as error:
        cause = f"{type(error).__name__}: {printable(error, 600)}"
        raise RebuildError(f"{name} cannot move to Keras 3: {cause}\n{advice}") from error
    # In memory, as its weights are read after the folder has gone.
    raw = RawFile(name, stores.locate(io.BytesIO(Path(path).read_bytes())).open())
    file = (KerasWeights() if is_legacy else KerasArchive()).open(raw)
    assert file is not None
    return file.stored
