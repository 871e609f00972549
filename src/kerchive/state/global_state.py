"""Training state that no object of the model holds: global generators, and kept gradients."""

from collections.abc import Collection

from kerchive.frameworks import randomness
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.state.branches import Branch
from kerchive.state.walk import StateNode, Walk


def add_generators_to_save(walk: Walk, drawn_from: Collection[str], *, has_own_code: bool) -> None:
    """Add to a finished walk the process's generators that its layers may draw from.

    Of "numpy" and "python", those are the ones in `drawn_from`. With `has_own_code`, as for
    a loss of the user's, it also adds the framework's.
    """
    layers = walk.fw.layers
    names = {*layers.global_generators([node.obj for node in walk.having(Role.LAYER)]), *drawn_from}
    names.update(layers.generators_in_use() if has_own_code else ())
    found = randomness.accessors(walk.fw, may_make=False)
    walk.visit({paths.RANDOM: Branch({name: found[name] for name in found if name in names})})


def add_all_generators(walk: Walk) -> None:
    """Add all of the process's generators to a finished walk, so that a restore sets them."""
    walk.visit({paths.RANDOM: Branch(randomness.accessors(walk.fw, may_make=True))})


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
