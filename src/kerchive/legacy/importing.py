"""`load` and `restore` for files that another tool, or another Keras, wrote."""

import contextlib
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from kerchive import frameworks
from kerchive.architecture.building import model as loader
from kerchive.architecture.trust import Consent
from kerchive.display import printable
from kerchive.errors import KerchiveError, RebuildError, UsageError, missing_loss_error
from kerchive.formats.base import ModelFile
from kerchive.frameworks import Framework, preprocessing
from kerchive.legacy import binding, completing, unconfigured
from kerchive.legacy.config import converting
from kerchive.legacy.config.ir import TargetKeras
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.stored import SAVED_MODEL, KerasContent
from kerchive.legacy.settings import SettingsComparison
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, WriterInfo
from kerchive.snapshot.settings import warn_of_other_settings
from kerchive.state.roots import roots_of

_GENERATIONS = {"keras3": "keras3", "keras2": "keras2", "tf_keras": "keras2"}
# A JSON alone may build a model as large as weights of this size could fill: 2 billion values.
_BYTES_OF_JSON = 1 << 28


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
        is_trusted=functools.partial(_is_trusted, consent),
        runs_code=consent.run_code,
        given=consent.custom_objects,
    )


def _is_trusted(consent: Consent, module: str, name: str) -> bool:
    """Whether the caller trusts a name's module, or any that has the name if none is known."""
    if module:
        return consent.trusts(module)
    for trusted in consent.trusted:
        with contextlib.suppress(Exception):
            if hasattr(importlib.import_module(trusted), name):
                return True
    return False


def default_framework() -> Framework:
    """Keras 3 if that is installed, and otherwise Keras 2."""
    try:
        return frameworks.named("keras3")
    except RebuildError as error:
        try:
            return frameworks.named("keras2")
        except RebuildError:
            raise error from None


def is_architecture_alone(file: object) -> bool:
    """Whether a file is a model's JSON, whose weights are in another."""
    return isinstance(file, KerasFile) and file.has_architecture and not file.stored.has_weights


def load_foreign(
    file: ModelFile,
    into: str | None,
    consent: Consent,
    *,
    compile: bool,
    weights: KerasFile | None = None,
) -> Any:
    """Build the model in a file that kerchive did not write, with its weights or with `weights`."""
    fw = frameworks.named(into) if into else default_framework()
    if not (isinstance(file, KerasFile) and file.has_architecture):
        if isinstance(file, KerasFile) and not file.stored.has_weights:
            raise UsageError(
                f"{file.name} holds an optimizer's state alone, with no architecture. Make the "
                "model in code, and pass it to restore()."
            )
        if file.format == SAVED_MODEL:
            raise UsageError(
                f"{file.name} is a SavedModel for serving, with no Keras model in it. Use "
                "tf.saved_model.load, or keras.layers.TFSMLayer."
            )
        raise UsageError(
            f"{file.name} holds weights alone, with no architecture. If that is in a JSON file, "
            'give both: load("model.json", weights=...), or on the command line `kerchive convert '
            "model.json TARGET --weights ...`. Otherwise make the model in code, and pass it to "
            "restore()."
        )
    filling = weights or file
    model = load_keras(
        fw, file.stored, filling.stored, consent, compile=compile, file_bytes=filling.size
    )
    if weights is not None and weights.has_architecture:
        _other_settings(fw, weights.stored, {"": model}, {})
    return model


def _layer_name(entry: dict[str, Any]) -> Any:
    """A layer's name in a config. That of an early nested Sequential is a list, and has none."""
    return entry.get("name") or (isinstance(entry["config"], dict) and entry["config"].get("name"))


def _has_other_order(architecture: KerasContent, weights: KerasContent) -> bool:
    """Whether another file has weights for an architecture's layers, and in another order."""
    if weights is architecture or not weights.groups:
        return False
    config = architecture.config["config"]
    layers = config.get("layers", []) if isinstance(config, dict) else config
    stored = [name for name, group in (weights.groups or {}).items() if group]
    listed = [name for layer in layers if (name := _layer_name(layer)) in stored]
    return listed != stored and sorted(listed) == sorted(stored)


def load_keras(
    fw: Framework,
    stored: KerasContent,
    weights: KerasContent,
    consent: Consent,
    *,
    compile: bool,
    file_bytes: int = 0,
) -> Any:
    unconfigured.require_no_arguments(stored, consent.custom_objects)
    converted = converting.from_keras(stored, weights, _target(fw, consent), compiled=compile)

    def bind(model: Any, built: Mapping[int, Any]) -> Snapshot:
        completing.complete(fw, model, built, converted)
        known = {name: built[index] for name, index in converted.layers.items() if index in built}
        if _has_other_order(stored, weights):
            known = {}  # A generated name may stand for another layer there.
        return binding.bind(fw, weights, {"": model}, known=known)

    size = max(file_bytes, sum(array.nbytes for array in weights.arrays().values()))
    model = _build(fw, converted, consent, size if weights.has_weights else _BYTES_OF_JSON, bind)
    _warn_of_lost_vocabularies(fw, model, weights.name)
    return model


def _warn_of_lost_vocabularies(fw: Framework, model: Any, name: str) -> None:
    """Name the lookups that a file left empty. They raise an error until the user fills them."""
    layers = fw.layers.layers_under(model)
    lacking = [layer for layer in layers if preprocessing.lacks_vocabulary(fw.objects, layer)]
    inner = {id(part) for layer in lacking for part in fw.layers.layers_under(layer)[1:]}
    if names := [layer.name for layer in lacking if id(layer) not in inner]:
        warnings.warn(
            f"{name} does not hold the vocabulary of {printable(', '.join(names), 300)}, so the "
            "model cannot predict yet. Only .keras files and SavedModels keep what adapt() has "
            "learnt. Call the layer's set_vocabulary(), or its adapt() on the same data.",
            stacklevel=2,
        )


def _build(
    fw: Framework,
    converted: converting.ConvertedArchitecture,
    consent: Consent,
    stored_bytes: int,
    bind: Callable[[Any, Mapping[int, Any]], Snapshot],
) -> Any:
    snapshot, missing = converted.snapshot, converted.missing_losses
    if fw.name == "keras2":
        given = {name: _failing_loss(name) for name in missing} | dict(consent.custom_objects)
        consent = dataclasses.replace(consent, custom_objects=given)
    model = loader.load(
        fw, snapshot, consent, compile=converted.is_compiled, stored_bytes=stored_bytes, bind=bind
    )
    for name in missing:
        warnings.warn(
            f"The loss {printable(name)} in {snapshot.name} is not one of Keras's, so the model "
            "can only predict. Pass it in custom_objects= to train or evaluate.",
            stacklevel=2,
        )
    return model


def _failing_loss(name: str) -> Callable[[Any, Any], Any]:
    """What holds the place of a missing loss in Keras 2, which has no stand-ins."""

    def missing_loss(y_true: Any, y_pred: Any) -> Any:
        raise missing_loss_error(name)

    missing_loss.__name__ = name
    return missing_loss


def load_from_tf_keras(snapshot: Snapshot, consent: Consent, *, compile: bool) -> Any:
    """Build, in Keras 3, the model in a kerchive file from Keras 2."""
    fw = frameworks.named("keras3")
    converted = converting.from_tf_keras(snapshot, _target(fw, consent), compiled=compile)

    def bind(model: Any, built: Mapping[int, Any]) -> Snapshot:
        completing.complete(fw, model, built, converted)
        layers = {path: built[index] for path, index in converted.layers.items()}
        return binding.from_tf_keras.bind(fw, snapshot, model, layers)

    return _build(fw, converted, consent, snapshot.manifest.tensor_bytes(), bind)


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
    if is_architecture_alone(file):
        raise UsageError(
            f"{file.name} holds an architecture alone. Restore from the file of its weights, or "
            "give both to load(), the second as weights=."
        )
    if isinstance(file, KerasFile):
        found = binding.bind(fw, file.stored, roots, rename=rename)
        if not file.has_architecture:
            return found
        settings = _other_settings(fw, file.stored, roots, rename or {})
        return dataclasses.replace(found, other_settings=settings)
    binder = binding.Binder(fw, KerasContent(file.name), roots, is_loading=False)
    links = file.manifest.state.links or _positions(binder, file)
    infos, writer = file.manifest.tensors, WriterInfo("", fw.name, "", "", "")
    manifest = Manifest(
        FORMAT_VERSION, writer, "model", infos, State(dict.fromkeys(infos, True), links=links)
    )
    return Snapshot(manifest, file, file.name, unstored=binder.snapshot().unstored)


def _other_settings(
    fw: Framework, stored: KerasContent, roots: dict[str, Any], rename: Mapping[str, str]
) -> tuple[str, ...]:
    """The paths of the settings in which live objects differ from a file's config. It warns."""
    binder = binding.Binder(fw, stored, roots, is_loading=False)
    comparison = SettingsComparison(fw, binder.path_of, rename)
    live = roots.get(paths.OPTIMIZER) or getattr(roots.get(""), "optimizer", None)
    try:
        model, optimizer = converting.specs_alone(stored, _target(fw, Consent({}, (), False)))
        found = dict.fromkeys(comparison.of(model, roots[""]) if "" in roots else ())
        of_optimizer = list(comparison.of(optimizer, live) if optimizer and live else ())
    # A damaged config may have a value of any type in any place.
    except (KerchiveError, TypeError, ValueError, LookupError, AttributeError):
        warnings.warn(
            f"The config in {stored.name} cannot be read, so the model's settings were not "
            "compared with it.",
            stacklevel=2,
        )
        return ()
    warn_of_other_settings(stored.name, list(found))
    return (*found, *of_optimizer)


def _positions(binder: binding.Binder, file: ModelFile) -> dict[str, str]:
    """The links by which layers with generated names are found, for a file that has kept none.

    Such names say little, so they count only if the file has every weight under its very name.
    """
    weights = getattr(binder.roots.get(""), "weights", ())
    if not all(binder.path_of(weight) in file.manifest.tensors for weight in weights):
        return {}
    return {path: to for path, to in binder.state.links.items() if paths.is_unnamed(path)}
