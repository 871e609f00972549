"""The process's random generators. A save and a checkpoint both take them from `accessors`."""

import random
import sys
from typing import Any

import numpy as np

from kerchive.frameworks import generators
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.kinds import StateAccessor


def accessors(fw: Framework, *, may_make: bool) -> dict[str, StateAccessor]:
    """The process's generators, by their names in a file, in the order in which to set them.

    Keras and TensorFlow make theirs on first use. Without `may_make`, those that are not made yet
    are left out, as making one draws its seed from the others.
    """
    found = fw.layers.global_generators(None) if may_make else fw.layers.generators_in_use()
    module = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    if module is not None and (may_make or module.global_generator is not None):
        found["tensorflow"] = StateAccessor(
            lambda: fw.variables.snapshot(module.get_global_generator().state),
            lambda state: module.get_global_generator().reset(state),
        )
    for name, generator in (_seed_makers(fw) | _data_generators()).items():
        # "torch" is that of the back end, which has the accelerators' generators too.
        (found["torch cpu" if name == "torch" else name],) = generators.accessors(
            generator
        ).values()
    return found


def of_all(fw: Framework) -> dict[str, Any]:
    """The states of all the process's generators that exist."""
    return {name: accessor.get() for name, accessor in accessors(fw, may_make=False).items()}


def put_all(fw: Framework, states: dict[str, Any]) -> None:
    """Restore the states that `of_all` returned."""
    for name, accessor in accessors(fw, may_make=True).items():
        if name in states:
            accessor.set(states[name])


def _seed_makers(fw: Framework) -> dict[str, Any]:
    """What TensorFlow and Keras 2 draw new seeds from, once a global seed is set."""
    found = {}
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager is not None and eager.context_safe() and eager.global_seed() is not None:
        found["tensorflow seeds"] = eager.context_safe()._rng
    if fw.name == "keras2":
        holder = fw.objects.private("backend")._SEED_GENERATOR
        found["keras seeds"] = getattr(holder, "generator", None)
    return {name: maker for name, maker in found.items() if isinstance(maker, random.Random)}


def _data_generators() -> dict[str, Any]:
    """The global generators that data sources draw from."""
    found: dict[str, Any] = {"python": random, "numpy": np.random}
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
    return found


def of_data() -> dict[str, bytes]:
    """The states of those generators as bytes, which are quick to compare and small to log."""
    return {name: generators.pack(generator) for name, generator in _data_generators().items()}


def put_for_data(states: dict[str, bytes]) -> None:
    """Restore those of the states from `of_data` that `states` has."""
    for name, generator in _data_generators().items():
        if name in states:
            generators.unpack(generator, states[name])
