"""Training state that no object of the model holds: global generators, and kept gradients."""

from kerchive.capture.state.branches import Branch
from kerchive.capture.state.walk import StateNode, Walk
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths


def add_to(walk: Walk, *, saving: bool) -> None:
    """Extend a finished walk. A save takes only the generators that its layers may draw from."""
    fw = walk.fw
    layers = [node.obj for node in walk.having(Role.LAYER)]
    walk.visit({paths.RANDOM: Branch(fw.layers.global_generators(layers if saving else None))})
    models = filter(fw.objects.is_model, layers)
    kept = {
        walk.find(v): accessor
        for model in models
        for v, accessor in fw.layers.kept_gradients(model)
    }
    for owner, accessor in kept.items():
        if owner is not None:
            stored = paths.join(paths.GRADIENTS, owner.stored) if owner.stored else None
            path = paths.join(paths.GRADIENTS, owner.path)
            walk.add_leaf(StateNode(path, accessor, Role.OTHER, None, stored))
