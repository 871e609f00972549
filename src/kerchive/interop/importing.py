"""`load` and `restore` for files that another tool, or another Keras, wrote."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from kerchive import frameworks
from kerchive.capture.load import model as loader
from kerchive.capture.load.trust import Consent
from kerchive.capture.state.roots import roots_of
from kerchive.display import printable
from kerchive.errors import RebuildError, TrustError, UsageError
from kerchive.formats.base import ModelFile
from kerchive.formats.keras.config import converting
from kerchive.formats.keras.config.ir import TargetKeras
from kerchive.formats.keras.file import KerasFile
from kerchive.formats.keras.stored import KerasContent
from kerchive.formats.saved_model import SavedModelFolder
from kerchive.frameworks import Framework
from kerchive.interop import binding
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, WriterInfo

_GENERATIONS = {"keras3": "keras3", "keras2": "keras2", "tf_keras": "keras2"}


def generation(into: str | None) -> str | None:
    """The name of the framework that `into=` stands for."""
    if into is not None and into not in _GENERATIONS:
        raise UsageError(f'into= takes "keras3" or "tf_keras", but got {printable(into)!r}.')
    return into and _GENERATIONS[into]


def _target(fw: Framework, consent: Consent) -> TargetKeras:
    return TargetKeras(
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


def load_foreign(file: ModelFile, into: str | None, consent: Consent, *, compile: bool) -> Any:
    """Build the model in a file that kerchive did not write."""
    fw = frameworks.named(into) if into else _default_framework()
    if not (isinstance(file, KerasFile) and file.has_architecture):
        holds = "weights"
        if isinstance(file, KerasFile) and not (file.stored.groups or file.stored.tree):
            holds = "an optimizer's state"
        raise UsageError(
            f"{file.name} holds {holds} alone, with no architecture. Make the model in code, and "
            "pass it to restore()."
        )
    stored = file.stored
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
    """Build, in Keras 3, the model in a kerchive file from Keras 2."""
    fw = frameworks.named("keras3")
    converted = converting.from_tf_keras(snapshot, _target(fw, consent), compiled=compile)

    def bind(model: Any, built: Mapping[int, Any]) -> Snapshot:
        layers = {path: built[index] for path, index in converted.layers.items()}
        return binding.from_tf_keras.bind(fw, snapshot, model, layers)

    size = snapshot.manifest.tensor_bytes()
    return loader.load(
        fw, converted.snapshot, consent, compile=compile, stored_bytes=size, bind=bind
    )


def load_saved_model(found: SavedModelFolder, consent: Consent, *, compile: bool) -> Any:
    """Have tf_keras load a SavedModel, which needs consent to run code."""
    if not any(map(importlib.util.find_spec, ("tf_keras", "tensorflow"))):
        raise found.refusal()
    if not consent.run_code:
        raise TrustError(str(found.refusal()), run_code=True)
    keras = frameworks.named("keras2").objects.keras
    if "keras_metadata.pb" not in found.address.names():
        raise UsageError(
            f"{found.address.name} is a SavedModel for serving, with no Keras model in it. Use "
            "tf.saved_model.load, or keras.layers.TFSMLayer."
        )
    with found.local_copy() as copy:
        try:
            return keras.models.load_model(copy, dict(consent.custom_objects), compile=compile)
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error, 600)}"
            raise RebuildError(f"tf_keras could not load {found.address.name}: {cause}") from error


def snapshot_for(
    obj: Any, file: ModelFile, state: Mapping[str, Any] | None, rename: Mapping[str, str] | None
) -> Snapshot:
    """The state in a file that kerchive did not write, under the paths that it has in `obj`.

    `rename` is applied to a `KerasFile` alone, as the names in other files are paths already.
    """
    fw = frameworks.of(obj)
    roots = roots_of(fw, obj, state)
    if not getattr(roots.get(""), "built", True):
        raise UsageError(
            f"The model is not built, and {file.name} does not say how. Call it on a batch first."
        )
    if isinstance(file, KerasFile):
        return binding.bind(fw, file.stored, roots, rename=rename)
    binder = binding.Binder(fw, KerasContent(file.name), roots, is_loading=False)
    links = file.manifest.state.links or _positions(binder, file)
    infos, writer = file.manifest.tensors, WriterInfo("", fw.name, "", "", "")
    manifest = Manifest(
        FORMAT_VERSION, writer, "model", infos, State(dict.fromkeys(infos, True), links=links)
    )
    return Snapshot(manifest, file, file.name, unstored=binder.snapshot().unstored)


def _positions(binder: binding.Binder, file: ModelFile) -> dict[str, str]:
    """The links by which layers with generated names are found, for a file that has kept none.

    Such names say little, so they count only if the file has every weight under its very name.
    """
    weights = getattr(binder.roots.get(""), "weights", ())
    if not all(binder.path_of(weight) in file.manifest.tensors for weight in weights):
        return {}
    return {path: to for path, to in binder.state.links.items() if paths.is_unnamed(path)}
