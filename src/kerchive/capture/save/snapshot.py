"""Take a Snapshot of live objects, without changing them."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kerchive.capture.save import keras_view
from kerchive.capture.save.recorder import Recorder
from kerchive.capture.state import global_state, slots
from kerchive.capture.state.live_codec import LiveEncoder, LiveTensors
from kerchive.capture.state.roots import STATE_ADVICE, roots_of
from kerchive.capture.state.walk import StateNode, Walk, sharding_digest, synchronising
from kerchive.display import printable
from kerchive.errors import KerchiveError, UnsavableError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.manifest import FORMAT_VERSION, LayerInfo, Manifest, State, WriterInfo
from kerchive.snapshot.records import Architecture
from kerchive.snapshot.values import Value

_ARCHITECTURE_ADVICE = (
    "Give the class that holds it a get_config(), or pass architecture=False to store the state "
    "alone, for restore()."
)


@dataclass(frozen=True)
class LiveSnapshot(Snapshot):
    """A snapshot whose variables are read only when they are written or copied."""

    tensors: LiveTensors


def take(
    fw: Framework,
    obj: Any,
    *,
    state: Mapping[str, Any] | None,
    metadata: Any,
    code: bool,
    architecture: bool,
    version: str,
) -> LiveSnapshot:
    if isinstance(state, Mapping):
        # So that the list of entries matches what is stored, whatever other threads add.
        state = dict(state)
    walk = Walk(fw, enter=synchronising(fw)).visit(roots_of(fw, obj, state))
    is_model = fw.objects.role(obj) is Role.LAYER
    tensors = LiveTensors(fw)
    recorded: Architecture | None = None
    if architecture and is_model:
        try:
            recorded = Recorder(walk, tensors, code=code).architecture(obj)
        except CannotRecord as error:
            raise UnsavableError(f"{error}. {_ARCHITECTURE_ADVICE}") from error

    global_state.add_to(walk, saving=True)
    encoder = LiveEncoder(fw, tensors, lambda v: getattr(walk.find(v), "path", None))
    try:
        stored = _state(walk, tensors, encoder)
        stored.entries = list(state or ())
        stored_metadata = encoder.encode(metadata, paths.METADATA)
    except CannotRecord as error:
        raise UnsavableError(f"{error}. {STATE_ADVICE}") from error

    writer = WriterInfo(version, fw.name, fw.version, fw.backend, platform.python_version())
    root: Any = "model" if is_model else "optimizer"
    manifest = Manifest(
        FORMAT_VERSION, writer, root, tensors.infos, stored, recorded, stored_metadata
    )
    manifest.sharding = sharding_digest(walk)
    view, notes = keras_view.view(walk, manifest) if fw.objects.is_model(obj) else (None, [])
    return LiveSnapshot(manifest, tensors, stock_view=view, notes=notes + _randomness_notes(walk))


def _state(walk: Walk, tensors: LiveTensors, encoder: LiveEncoder) -> State:
    fw = walk.fw
    state = State()
    state.optimizers = {p.path: slots.describe(walk, p) for p in walk.having(Role.OPTIMIZER)}
    state.metrics = [place.path for place in walk.having(Role.METRIC)]
    state.links = {path: place.path for path, place in walk.links.items()}
    for place in walk.having(Role.VARIABLE):
        tensors.add_variable(place.path, place.obj)
        state.variables[place.path] = fw.variables.is_trainable(place.obj)
    for place in walk.having(Role.OPTIMIZER):
        for path, array in slots.carry_over(place, state.optimizers[place.path]).items():
            tensors.add_array(path, array)
            state.variables[path] = False
    for place in walk:
        if place.role is Role.LAYER:
            state.layers[place.path] = _layer_info(walk, place, encoder)
        elif place.is_cell and (value := _cell_value(place, encoder)) is not _NOTHING:
            state.values[place.path] = value
    return state


_NOTHING: Any = object()


def _cell_value(place: StateNode, encoder: LiveEncoder) -> Value:
    try:
        content = place.obj.get()
    except KerchiveError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {printable(error, 400)}"
        raise UnsavableError(f"Could not get {printable(place.path)}: {cause}") from error
    if place.path.endswith(paths.ATTRIBUTES) and not content:
        return _NOTHING  # type: ignore[no-any-return]
    return encoder.encode(content, place.path)


def _layer_info(walk: Walk, place: StateNode, encoder: LiveEncoder) -> LayerInfo:
    fw, layer = walk.fw, place.obj
    settings = fw.layers.settings(layer)
    info = LayerInfo(
        cls=type(layer).__name__,
        name=settings.name,
        trainable=settings.trainable,
        built=settings.built,
        build=encoder.encode(settings.build, paths.join(place.path, "@build")),
        scope=settings.scope,
        policy=settings.policy,
        quantization=encoder.encode(settings.quantization, paths.join(place.path, "@quantization")),
        lora=settings.lora,
    )
    if fw.objects.is_model(layer):
        for inner, flag in fw.layers.trainable_at_compile(layer):
            if (found := walk.find(inner)) is not None:
                info.trainable_at_compile[found.path] = flag
    return info


def _randomness_notes(walk: Walk) -> list[str]:
    for place in walk.having(Role.LAYER):
        if reason := walk.fw.layers.unsaved_randomness(place.obj):
            return [f"Training will not go on bit for bit: {printable(place.path)} {reason}."]
    return []
