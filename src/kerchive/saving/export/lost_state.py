"""What another format cannot hold."""

import re
from typing import Any

from kerchive.display import printable
from kerchive.formats.base import Format
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.snapshot.records import STAND_INS
from kerchive.state import live_codec
from kerchive.state.walk import StateNode, Walk

_SHOWN = 6
# The endings of the paths of state other than weights that a format holds. Most hold none.
_ALSO_HELD = {
    "keras": ("@own_variables", "@assets", "vocabulary", "bin_boundaries", "@state_dict"),
    "weights": ("@own_variables", "@state_dict"),
    **dict.fromkeys(("saved_model", "onnx", "tflite"), ("vocabulary", "bin_boundaries", "@table")),
}


def weights_of(walk: Walk, model: Any) -> set[str]:
    """The paths of `model.weights`."""
    return {node.path for node in map(walk.find, model.weights) if node is not None}


def _is_lost(walk: Walk, node: StateNode, weights: set[str], format: Format) -> bool:
    fw, roles = walk.fw, {above.role for above in node.lineage()}
    if Role.METRIC in roles or node.path.startswith(paths.STATE):
        return False
    if Role.OPTIMIZER in roles:
        is_held = format.name in ("keras", "weights") or (
            format.name == "saved_model" and fw.name == "keras2"
        )
        is_optimizer = node.role is Role.OPTIMIZER
        return is_optimizer and not is_held and fw.optimizers.has_stepped(node.obj)
    if node.role is Role.VARIABLE:
        is_text = fw.variables.spec(node.obj).dtype == "string"
        return node.path not in weights or (is_text and not format.is_written_by_keras)
    if node.path.endswith(paths.ATTRIBUTES):
        assert node.parent is not None
        changing = fw.objects.facts(type(node.parent.obj)).user.running
        return any(n in changing or live_codec.arrays_in(fw, v) for n, v in node.obj.get().items())
    if node.path.endswith((paths.FINGERPRINTS, paths.GRAPH_CONSTANTS)):
        return False  # They describe the architecture.
    return node.is_accessor and not node.path.endswith(_ALSO_HELD.get(format.name, ()))


def lost(walk: Walk, model: Any, format: Format) -> list[str]:
    """The first few pieces of a model's state that `format` cannot hold, in words."""
    weights = weights_of(walk, model)
    names: dict[str, None] = {}
    for node in walk:
        if _is_lost(walk, node, weights, format):
            optimizers = [above for above in node.lineage() if above.role is Role.OPTIMIZER]
            names[printable(optimizers[-1].path if optimizers else node.path)] = None
        elif getattr(node.obj, "lora_enabled", False) and format.name in ("keras", "weights"):
            names[f"the LoRA adapters of {printable(node.path)}, which are merged"] = None
    if format.name == "keras":
        names |= dict.fromkeys(f"Keras 2's way to train with {n}" for n in _lookalikes(walk))
    found = list(names)
    if len(found) > _SHOWN:
        return [*found[:_SHOWN], f"{len(found) - _SHOWN} more"]
    return found


def _lookalikes(walk: Walk) -> list[str]:
    """The names of Keras's classes that the model has a lookalike of."""
    classes = {type(node.obj) for node in walk if node.role in (Role.LAYER, Role.OPTIMIZER)}
    named = (
        (cls, walk.fw.symbols.name_of(cls)) for cls in filter(walk.fw.objects.is_keras, classes)
    )
    return sorted(cls.__name__ for cls, name in named if name and name[0] == STAND_INS)


def stand_ins(walk: Walk, model: Any) -> list[str]:
    """The names of the stand-ins in a model, whose code is kerchive's and not Keras's."""
    layers = [node.obj for node in walk.having(Role.LAYER)]
    keys = ("activation", "recurrent_activation")
    used = [*map(type, layers), *(getattr(layer, key, None) for layer in layers for key in keys)]
    # A lookalike passes for Keras's own class, which is what the file gets.
    used = [x for x in used if hasattr(x, "__name__") and not walk.fw.objects.is_keras(x)]
    found = filter(None, map(walk.fw.symbols.name_of, used))
    names = {name for module, name in found if module == STAND_INS}
    if walk.fw.name == "keras3":
        names.update(re.findall(r"'kerchive>(\w+)'", str(model.get_compile_config())))
    return sorted(names)
