"""Training state that no object of the model holds: global generators, and kept gradients."""

import random
from collections.abc import Collection

import numpy as np

from kerchive.capture.state.branches import Branch
from kerchive.capture.state.walk import StateNode, Walk
from kerchive.frameworks import generators
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths


def add_to(
    walk: Walk, *, saving: bool, drawn_from: Collection[str] = (), has_own_code: bool = False
) -> None:
    """Extend a finished walk. A save takes only the generators that its layers may draw from.

    Of "numpy" and "python", those are the ones in `drawn_from`. With `has_own_code`, as for
    a loss of the user's, it also takes the framework's.
    """
    fw = walk.fw
    layers = [node.obj for node in walk.having(Role.LAYER)]
    found = fw.layers.global_generators(layers if saving else None)
    if has_own_code:
        found |= fw.layers.generators_in_use()
    for name, module in (("numpy", np.random), ("python", random)):
        if not saving or name in drawn_from:
            (found[name],) = generators.accessors(module).values()
    walk.visit({paths.RANDOM: Branch(found)})
    models = filter(fw.objects.is_model, layers if walk.edges.compiled else ())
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
