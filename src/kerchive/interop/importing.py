"""`load` and `restore` for files of another Keras."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from typing import Any

from kerchive import frameworks
from kerchive.capture.load import model as loader
from kerchive.capture.load.trust import Consent
from kerchive.capture.restore import apply
from kerchive.capture.state.roots import roots_of
from kerchive.display import printable
from kerchive.errors import RebuildError, TrustError, UsageError
from kerchive.formats.keras import file
from kerchive.formats.keras.config import converting
from kerchive.formats.keras.config.ir import Target
from kerchive.formats.keras.stored import KerasContent
from kerchive.frameworks import Framework
from kerchive.interop import binding
from kerchive.snapshot import Snapshot, tensors
from kerchive.snapshot.manifest import State, WriterInfo

_GENERATIONS = {"keras3": "keras3", "keras2": "keras2", "tf_keras": "keras2"}


def generation(into: str | None) -> str | None:
    if into is not None and into not in _GENERATIONS:
        raise UsageError(f'into= takes "keras3" or "tf_keras", but got {printable(into)!r}.')
    return into and _GENERATIONS[into]


def _target(fw: Framework, consent: Consent) -> Target:
    return Target(
        fw.name,
        fw.backend,
        has=lambda module, name: fw.symbols.harmless(module, name) is not None,
        is_given=lambda name: name in consent.custom_objects or bool(fw.symbols.registered(name)),
        operations=fw.symbols.operations_with_stand_ins(),
    )


def _default_framework() -> Framework:
    try:
        return frameworks.named("keras3")
    except RebuildError as error:
        try:
            return frameworks.named("keras2")
        except RebuildError:
            raise error from None


def load_old(stored: KerasContent, into: str | None, consent: Consent, *, compile: bool) -> Any:
    fw = frameworks.named(into) if into else _default_framework()
    converted = converting.from_keras(stored, _target(fw, consent), compiled=compile)

    def bind(model: Any, built: Mapping[int, Any]) -> Snapshot:
        if not model.built and isinstance(converted.build, dict):
            model.build_from_config(converted.build)
        known = {name: built[index] for name, index in converted.layers.items() if index in built}
        return binding.bind(fw, stored, {"": model}, known=known)

    size = sum(array.nbytes for array in stored.arrays().values())
    return loader.load(
        fw, converted.snapshot, consent, compile=compile, stored_bytes=size, bind=bind
    )


def load_from_tf_keras(snapshot: Snapshot, consent: Consent, *, compile: bool) -> Any:
    fw = frameworks.named("keras3")
    converted = converting.from_tf_keras(snapshot, _target(fw, consent), compiled=compile)

    def bind(model: Any, built: Mapping[int, Any]) -> Snapshot:
        layers = {path: built[index] for path, index in converted.layers.items()}
        return binding.moved.bind(fw, snapshot, model, layers)

    size = snapshot.manifest.tensor_bytes()
    return loader.load(
        fw, converted.snapshot, consent, compile=compile, stored_bytes=size, bind=bind
    )


def load_saved_model(found: file.SavedModelFound, consent: Consent, *, compile: bool) -> Any:
    if not any(map(importlib.util.find_spec, ("tf_keras", "tensorflow"))):
        raise found
    if not consent.run_code:
        raise TrustError(str(found), run_code=True) from None
    keras = frameworks.named("keras2").objects.keras
    if "keras_metadata.pb" not in found.folder.names():
        raise UsageError(
            f"{found.folder.name} is a SavedModel for serving, with no Keras model in it. Use "
            "tf.saved_model.load, or keras.layers.TFSMLayer."
        )
    with file.saved_model_copy(found.folder) as copy:
        try:
            return keras.models.load_model(copy, dict(consent.custom_objects), compile=compile)
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error, 600)}"
            raise RebuildError(f"tf_keras could not load {found.folder.name}: {cause}") from error


def for_restoring(
    stored: KerasContent, obj: Any, state: Mapping[str, Any] | None, terms: apply.RestoreOptions
) -> tuple[Snapshot, apply.RestoreOptions]:
    fw = frameworks.of(obj)
    roots = roots_of(fw, obj, state)
    if not getattr(roots.get(""), "built", True):
        raise UsageError(
            f"The model is not built, and {stored.name} does not say how. Call it on a batch first."
        )
    if stored.flat is None:
        snapshot = binding.bind(fw, stored, roots, rename=terms.rename)
        return snapshot, dataclasses.replace(terms, rename=None)
    # Its names are paths already.
    stored_state = State(dict.fromkeys(stored.flat, True), links=stored.links)
    snapshot = tensors.snapshot(
        stored.name, WriterInfo("", fw.name, "", "", ""), stored.flat, stored_state
    )
    unstored = binding.Binder(fw, stored, roots, is_loading=False).snapshot().unstored
    return dataclasses.replace(snapshot, unstored=unstored), terms
