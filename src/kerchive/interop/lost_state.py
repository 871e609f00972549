"""What another format cannot hold."""

from typing import Any

from kerchive.capture.state import live_codec
from kerchive.capture.state.walk import StateNode, Walk
from kerchive.display import printable
from kerchive.formats.base import Format
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths

_SHOWN = 6
# The endings of the paths of state other than weights that a format holds. Most hold none.
_ALSO_HELD = {
    "keras": ("@own_variables", "@assets", "vocabulary", "bin_boundaries", "@state_dict"),
    "weights": ("@own_variables", "@state_dict"),
    "saved_model": ("vocabulary", "bin_boundaries", "@table"),
}


def weights_of(walk: Walk, model: Any) -> set[str]:
    """The paths of `model.weights`."""
    return {place.path for place in map(walk.find, model.weights) if place is not None}


def _is_lost(walk: Walk, place: StateNode, weights: set[str], format: Format) -> bool:
    fw, roles = walk.fw, {above.role for above in place.lineage()}
    if Role.METRIC in roles or place.path.startswith(paths.STATE):
        return False
    if Role.OPTIMIZER in roles:
        is_held = format.name in ("keras", "weights") or (
            format.name == "saved_model" and fw.name == "keras2"
        )
        is_optimizer = place.role is Role.OPTIMIZER
        return is_optimizer and not is_held and fw.optimizers.has_stepped(place.obj)
    if place.role is Role.VARIABLE:
        is_text = fw.variables.spec(place.obj).dtype == "string"
        return place.path not in weights or (is_text and not format.is_written_by_keras)
    if place.path.endswith(paths.ATTRIBUTES):
        assert place.parent is not None
        changing = fw.objects.facts(type(place.parent.obj)).user.running
        return any(n in changing or live_codec.arrays_in(fw, v) for n, v in place.obj.get().items())
    return place.is_accessor and not place.path.endswith(_ALSO_HELD.get(format.name, ()))


def lost(walk: Walk, model: Any, format: Format) -> list[str]:
    """The first few pieces of a model's state that `format` cannot hold, in words."""
    weights = weights_of(walk, model)
    names: dict[str, None] = {}
    for place in walk:
        if _is_lost(walk, place, weights, format):
            optimizers = [above for above in place.lineage() if above.role is Role.OPTIMIZER]
            names[printable(optimizers[-1].path if optimizers else place.path)] = None
        elif getattr(place.obj, "lora_enabled", False) and format.name in ("keras", "weights"):
            names[f"the LoRA adapters of {printable(place.path)}, which are merged"] = None
    found = list(names)
    if len(found) > _SHOWN:
        return [*found[:_SHOWN], f"{len(found) - _SHOWN} more"]
    return found
