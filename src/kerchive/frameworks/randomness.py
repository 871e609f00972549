"""List the process-wide random generators, and save and restore them for a checkpoint."""

import random
import sys
from typing import Any

import numpy as np

from kerchive.frameworks import generators
from kerchive.frameworks.framework import Framework


def _data_generators() -> dict[str, Any]:
    """The global generators that data sources draw from, by their names in a checkpoint."""
    found: dict[str, Any] = {"python": random, "numpy": np.random}
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
    return found


def _pack(named: dict[str, Any]) -> dict[str, bytes]:
    return {name: generators.pack(generator) for name, generator in named.items()}


def _unpack(named: dict[str, Any], states: dict[str, Any]) -> None:
    for name, generator in named.items():
        if name in states:
            generators.unpack(generator, states[name])


def of_data() -> dict[str, bytes]:
    """The states of the global generators that data sources draw from."""
    return _pack(_data_generators())


def put_for_data(states: dict[str, Any]) -> None:
    """Restore those of the states from `of_data` that `states` has."""
    _unpack(_data_generators(), states)


def _tensorflows_generator() -> Any:
    """TensorFlow's global generator, or None until it is used. The public getter makes one."""
    module = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    return None if module is None else module.global_generator


def _seed_makers(fw: Framework) -> dict[str, random.Random]:
    """What TensorFlow and Keras 2 draw new seeds from, once a global seed is set."""
    found = {}
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager is not None and eager.context_safe() and eager.global_seed() is not None:
        found["tensorflow seeds"] = eager.context_safe()._rng
    if fw.name == "keras2":
        holder = fw.objects.private("backend")._SEED_GENERATOR
        found["keras seeds"] = getattr(holder, "generator", None)
    return {name: maker for name, maker in found.items() if isinstance(maker, random.Random)}


def of_all(fw: Framework) -> dict[str, Any]:
    """The states of all global generators that exist, by their names in a checkpoint."""
    states: dict[str, Any] = _pack(_data_generators() | _seed_makers(fw))
    if (generator := _tensorflows_generator()) is not None:
        states["tensorflow"] = fw.variables.snapshot(generator.state)
    states["keras"] = {n: accessor.get() for n, accessor in fw.layers.generators_in_use().items()}
    return states


def put_all(fw: Framework, states: dict[str, Any]) -> None:
    """Restore the states that `of_all` returned."""
    if "tensorflow" in states and (tf := sys.modules.get("tensorflow")) is not None:
        tf.random.get_global_generator().reset(states["tensorflow"])
    for name, accessor in fw.layers.global_generators(None).items():
        if name in states["keras"]:
            accessor.set(states["keras"][name])
    _unpack(_seed_makers(fw), states)
    # Last, as making a generator above draws its seed from these.
    put_for_data(states)
