"""Training state that no object of the model holds: global generators, and kept gradients."""

import random
from collections.abc import Collection

import numpy as np

from kerchive.frameworks import generators
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.snapshot import paths
from kerchive.state.branches import Branch
from kerchive.state.walk import StateNode, Walk

_MODULES = {"numpy": np.random, "python": random}


def add_generators_to_save(walk: Walk, drawn_from: Collection[str], *, has_own_code: bool) -> None:
    """Add to a finished walk the process's generators that its layers may draw from.

    Of "numpy" and "python", those are the ones in `drawn_from`. With `has_own_code`, as for
    a loss of the user's, it also adds the framework's.
    """
    found = walk.fw.layers.global_generators([node.obj for node in walk.having(Role.LAYER)])
    if has_own_code:
        found |= walk.fw.layers.generators_in_use()
    walk.visit({paths.RANDOM: Branch(found | _of_modules(drawn_from))})


def add_all_generators(walk: Walk) -> None:
    """Add all of the process's generators to a finished walk, so that a restore sets them."""
    found = walk.fw.layers.global_generators(None) | _of_modules(_MODULES)
    walk.visit({paths.RANDOM: Branch(found)})


def _of_modules(names: Collection[str]) -> dict[str, StateAccessor]:
    return {
        name: accessor
        for name, module in _MODULES.items()
        if name in names
        for accessor in generators.accessors(module).values()
    }


def add_gradients(walk: Walk) -> None:
    """Add to a finished walk the gradients that its models keep between steps."""
    fw = walk.fw
    layers = [node.obj for node in walk.having(Role.LAYER)]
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
