"""Describe the state of live objects for a manifest, without changing them."""

from dataclasses import dataclass
from typing import Any

from kerchive.display import printable
from kerchive.errors import KerchiveError, UnsavableError
from kerchive.frameworks import first_call
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import LayerInfo, State
from kerchive.state import slots
from kerchive.state.attached_data import AttachedData
from kerchive.state.branches import Branch
from kerchive.state.live_codec import LiveEncoder, LiveTensors
from kerchive.state.redaction import Redactor
from kerchive.state.walk import StateNode, Walk


@dataclass(frozen=True)
class LiveSnapshot(Snapshot):
    """A snapshot whose variables are read only when they are written or copied."""

    tensors: LiveTensors


def describe(walk: Walk, encoder: LiveEncoder, attached: AttachedData, redactor: Redactor) -> State:
    """Describe the walk's state for the manifest, and add its variables to the encoder's tensors.

    Attached data and credentials are left out.
    """
    fw, tensors, hidden = walk.fw, encoder.tensors, attached.hidden
    state = State()
    state.optimizers = {
        node.path: slots.describe(walk, node) for node in walk.having(Role.OPTIMIZER)
    }
    state.metrics = [node.path for node in walk.having(Role.METRIC)]
    state.links = {path: node.path for path, node in walk.links.items() if node not in hidden}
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
        elif node.is_accessor and node not in hidden:
            content = _content(node)
            if (owner := _owner_of_attributes(node)) is not None:
                if node.path.endswith(paths.ATTRIBUTES):
                    content = attached.without(owner.obj, content)
                content = redactor.redacted(content, owner.path, in_structs=True)
            if not node.path.endswith(paths.ATTRIBUTES) or content:
                state.values[node.path] = encoder.encode(content, node.path)
    state.redacted = list(redactor.withheld)
    return state


def _owner_of_attributes(node: StateNode) -> StateNode | None:
    """The object whose plain attributes or `get_state` an accessor reads. None for any other.

    What was given in `state=` has no such owner, and a vocabulary or an asset is neither.
    """
    is_own_data = node.path.endswith((paths.ATTRIBUTES, "@get_state", "@state_dict"))
    is_given = node.parent is None or isinstance(node.parent.obj, Branch)
    return node.parent if is_own_data and not is_given else None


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
