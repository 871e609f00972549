"""Take a Snapshot of live objects, without changing them."""

import platform
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kerchive.capture.save import exactness, keras_view, selection
from kerchive.capture.save.recorder import Recorder
from kerchive.capture.state import global_state, slots
from kerchive.capture.state.live_codec import LiveEncoder, LiveTensors
from kerchive.capture.state.roots import STATE_ADVICE, roots_of
from kerchive.capture.state.walk import (
    StateNode,
    Walk,
    placement_digests,
    synchronising,
)
from kerchive.display import printable
from kerchive.errors import FormatWarning, KerchiveError, UnsavableError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.fit import first_call
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.manifest import FORMAT_VERSION, LayerInfo, Manifest, State, WriterInfo
from kerchive.snapshot.records import Architecture

_ARCHITECTURE_ADVICE = (
    "Give the class that holds it a get_config(), or pass architecture=False to store the state "
    "alone, for restore()."
)
_GENERATORS_NOTE = (
    "Training may draw from the process's random generators. To go on bit for bit, pass "
    "generators=True to load() or restore()."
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
    include_optimizer: bool = True,
    only: Sequence[str] | None = None,
) -> LiveSnapshot:
    """A snapshot of a model or an optimizer, and of `state`. `version` is kerchive's."""
    if isinstance(state, Mapping):
        # So that the list of entries matches what is stored, whatever other threads add.
        state = dict(state)
    walk = Walk(fw, compiled=include_optimizer, enter=synchronising(fw))
    walk.visit(roots_of(fw, obj, state))
    is_model = fw.objects.role(obj) is Role.LAYER
    if not (include_optimizer or is_model):
        raise UsageError("include_optimizer=False leaves nothing of an optimizer. Leave it out.")
    tensors = LiveTensors(fw)
    recorded: Architecture | None = None
    recorder = Recorder(walk, tensors, code=code)
    if architecture and is_model and only is None:
        try:
            recorded = recorder.architecture(obj)
        except CannotRecord as error:
            raise UnsavableError(f"{error}. {_ARCHITECTURE_ADVICE}") from error

    randomness = exactness.StepRandomness(walk)
    global_state.add_generators_to_save(
        walk, randomness.generators_to_save(), has_own_code=randomness.has_own_code
    )
    global_state.add_gradients(walk)
    encoder = LiveEncoder(fw, tensors, lambda v: getattr(walk.find(v), "path", None))
    try:
        stored = _state(walk, tensors, encoder)
        stored.entries = list(state or ())
        stored.without_optimizer = not include_optimizer
        stored_metadata = encoder.encode(metadata, paths.METADATA)
    except CannotRecord as error:
        raise UnsavableError(f"{error}. {STATE_ADVICE}") from error

    writer = WriterInfo(version, fw.name, fw.version, fw.backend, platform.python_version())
    root: Any = "model" if is_model else "optimizer"
    manifest = Manifest(
        FORMAT_VERSION, writer, root, tensors.infos, stored, recorded, stored_metadata
    )
    manifest.sharding, manifest.splits = placement_digests(walk)
    if only is not None:
        selection.keep_only(walk, manifest, tensors, only)
    has_view = fw.objects.is_model(obj) and not stored.left_out
    view, notes = keras_view.view(walk, manifest) if has_view else (None, [])
    for redefined in recorder.code.redefined.values():
        warnings.warn(redefined, FormatWarning, stacklevel=1)
    reasons = [*randomness.reasons(), *exactness.optimizer_reasons(walk)]
    if not include_optimizer:
        reasons = ["include_optimizer=False leaves out all that `compile` was given"]
    if stored.left_out:
        reasons = ["only= leaves a part of the state out"]
    inexact = [f"Training will not go on bit for bit: {reason}." for reason in reasons]
    inexact += recorder.code.redefined.values()
    if not inexact and randomness.needs_generators():
        notes.append(_GENERATORS_NOTE)
    notes += (*inexact, *recorder.code.large_arrays.values())
    return LiveSnapshot(manifest, tensors, stock_view=view, notes=notes, is_exact=not inexact)


def _state(walk: Walk, tensors: LiveTensors, encoder: LiveEncoder) -> State:
    """Describe the walk's state for the manifest, and add its variables to `tensors`."""
    fw = walk.fw
    state = State()
    state.optimizers = {
        node.path: slots.describe(walk, node) for node in walk.having(Role.OPTIMIZER)
    }
    state.metrics = [node.path for node in walk.having(Role.METRIC)]
    state.links = {path: node.path for path, node in walk.links.items()}
    for node in walk.having(Role.VARIABLE):
        tensors.add_variable(node.path, node.obj)
        state.variables[node.path] = fw.variables.is_trainable(node.obj)
        if (order := fw.variables.axis_order(node.obj)) is not None:
            state.axis_orders[node.path] = order
    for node in walk.having(Role.OPTIMIZER):
        for path, array in slots.carry_over(node, state.optimizers[node.path]).items():
            tensors.add_array(path, array)
            state.variables[path] = False
    for node in walk:
        if node.role is Role.LAYER:
            state.layers[node.path] = _layer_info(walk, node, encoder)
        elif node.is_accessor:
            content = _content(node)
            if not node.path.endswith(paths.ATTRIBUTES) or content:
                state.values[node.path] = encoder.encode(content, node.path)
    return state


def _content(node: StateNode) -> Any:
    """What an accessor's getter returns, which may be a user's method that fails."""
    try:
        return node.obj.get()
    except KerchiveError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {printable(error, 400)}"
        raise UnsavableError(f"Could not get {printable(node.path)}: {cause}") from error


def _layer_info(walk: Walk, node: StateNode, encoder: LiveEncoder) -> LayerInfo:
    """A layer's entry in the manifest."""
    fw, layer = walk.fw, node.obj
    settings = fw.layers.settings(layer)
    info = LayerInfo(
        cls=type(layer).__name__,
        name=settings.name,
        trainable=settings.trainable,
        built=settings.built,
        build=encoder.encode(settings.build, paths.join(node.path, "@build")),
        scope=settings.scope,
        policy=settings.policy,
        quantization=encoder.encode(settings.quantization, paths.join(node.path, "@quantization")),
        lora=settings.lora,
    )
    if not node.path:
        info.signature = fw.graphs.signature(layer)
    if fw.objects.is_model(layer) and walk.edges.compiled:
        if fw.layers.compile_arguments(layer) is not None:
            info.has_run = first_call.has_run(fw, layer)
        for inner, flag in fw.layers.trainable_at_compile(layer):
            if (found := walk.find(inner)) is not None:
                info.trainable_at_compile[found.path] = flag
    return info
