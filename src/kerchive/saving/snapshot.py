"""Take a Snapshot of live objects, without changing them."""

import platform
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kerchive.architecture import keras_view
from kerchive.architecture.recording.recorder import Recorder
from kerchive.display import printable
from kerchive.errors import FormatWarning, UnsavableError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, WriterInfo
from kerchive.snapshot.records import Architecture
from kerchive.state import exactness, global_state, live_settings, script_state, selection
from kerchive.state.live_codec import LiveEncoder, LiveTensors
from kerchive.state.roots import STATE_ADVICE, roots_of
from kerchive.state.snapshot import LiveSnapshot, describe
from kerchive.state.walk import Walk, placement_digests, synchronising

_ARCHITECTURE_ADVICE = (
    "Give the class that holds it a get_config(), or pass architecture=False to store the state "
    "alone, for restore()."
)
_DOUBTFUL = (
    "{} is stored as None, as its key is a credential's name. If it is an entry of a table of "
    "words, keep the table as a list of pairs, which is stored whole."
)
_GENERATORS_NOTE = (
    "Training may draw from the process's random generators. To go on bit for bit, pass "
    "generators=True to load() or restore()."
)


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

    script_state.add(walk)
    randomness = exactness.StepRandomness(walk)
    global_state.add_generators_to_save(
        walk, randomness.generators_to_save(), has_own_code=randomness.has_own_code
    )
    global_state.add_gradients(walk)
    encoder = LiveEncoder(fw, tensors, lambda v: getattr(walk.find(v), "path", None))
    try:
        stored = describe(walk, encoder, recorder.attached, recorder.redactor)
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
    table = live_settings.to_store(walk, manifest, recorder.attached)
    manifest.settings = {
        p: text for p, text in table.items() if not recorder.redactor.gives_away(text)
    }
    if only is not None:
        selection.keep_only(walk, manifest, tensors, only)
    has_view = fw.objects.is_model(obj) and not stored.left_out
    view, notes = keras_view.view(walk, manifest, recorder.redactor) if has_view else (None, [])
    for redefined in recorder.code.redefined.values():
        warnings.warn(redefined, FormatWarning, stacklevel=1)
    if doubtful := ", ".join(map(printable, sorted(recorder.redactor.doubtful))):
        warnings.warn(_DOUBTFUL.format(doubtful), FormatWarning, stacklevel=1)
    reasons = [*randomness.reasons(), *exactness.optimizer_reasons(walk)]
    if not include_optimizer:
        reasons = ["include_optimizer=False leaves out all that `compile` was given"]
    if stored.left_out:
        reasons = ["only= leaves a part of the state out"]
    inexact = [f"Training will not go on bit for bit: {reason}." for reason in reasons]
    inexact += recorder.code.redefined.values()
    if not inexact and randomness.needs_generators():
        notes.append(_GENERATORS_NOTE)
    notes += (*recorder.attached.notes(), *recorder.redactor.notes())
    notes += (*inexact, *recorder.code.notes.values())
    return LiveSnapshot(manifest, tensors, stock_view=view, notes=notes, is_exact=not inexact)
