"""The process-wide random generators."""

import random
import sys
from typing import Any

import msgspec
import numpy as np

from kerchive.frameworks.framework import Framework


def packed(state: Any) -> bytes:
    return msgspec.msgpack.encode(state, enc_hook=lambda array: array.tolist())


def python_state(raw: bytes) -> tuple[Any, ...]:
    version, words, gauss = msgspec.msgpack.decode(raw)
    return version, tuple(words), gauss


def of_data() -> dict[str, bytes]:
    """The generators that data sources draw from."""
    states = {"python": packed(random.getstate()), "numpy": packed(np.random.get_state(False))}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def put_for_data(states: dict[str, Any]) -> None:
    if "python" in states:
        random.setstate(python_state(states["python"]))
    if "numpy" in states:
        np.random.set_state(msgspec.msgpack.decode(states["numpy"]))
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.tensor(np.frombuffer(states["torch"], np.uint8)))


def _tensorflows_generator() -> Any:
    """None until it is first used; asking for it would make one."""
    module = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    return getattr(module, "global_generator", None)


def _seed_makers(fw: Framework) -> dict[str, random.Random]:
    """What TensorFlow and Keras 2 draw new seeds from, once a global seed is set."""
    found = {}
    eager = sys.modules.get("tensorflow.python.eager.context")
    found["tensorflow seeds"] = getattr(eager and eager.context_safe(), "_rng", None)
    if fw.name == "keras2":
        holder = getattr(fw.objects.private("backend"), "_SEED_GENERATOR", None)
        found["keras seeds"] = getattr(holder, "generator", None)
    return {name: maker for name, maker in found.items() if isinstance(maker, random.Random)}


def of_all(fw: Framework) -> dict[str, Any]:
    states: dict[str, Any] = dict(of_data())
    states |= {name: packed(maker.getstate()) for name, maker in _seed_makers(fw).items()}
    if (generator := _tensorflows_generator()) is not None:
        states["tensorflow"] = fw.variables.snapshot(generator.state)
    states["keras"] = {n: cell.get() for n, cell in fw.layers.generators_in_use().items()}
    return states


def put_all(fw: Framework, states: dict[str, Any]) -> None:
    if "tensorflow" in states and (tf := sys.modules.get("tensorflow")) is not None:
        tf.random.get_global_generator().reset(states["tensorflow"])
    for name, cell in fw.layers.global_generators(None).items():
        if name in states["keras"]:
            cell.set(states["keras"][name])
    for name, maker in _seed_makers(fw).items():
        if name in states:
            maker.setstate(python_state(states[name]))
    # Last, as making a generator above draws its seed from these.
    put_for_data(states)
