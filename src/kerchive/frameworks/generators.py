"""Read and set the state of a random generator of Python, NumPy or PyTorch.

All code that saves such a generator gets its accessor here: the walk, the tracker, the adapters'
`global_generators`, and `fit/randomness.py`.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from kerchive.frameworks.kinds import StateAccessor

_CLASSES = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


def is_generator(obj: Any) -> bool:
    """Whether `obj` is a generator of Python's or NumPy's. PyTorch's have the role `HOLDER`."""
    return isinstance(obj, _CLASSES)


def accessors(obj: Any) -> dict[str, StateAccessor]:
    """The accessor of a generator, under its name in a path. Empty for any other object.

    The modules `random` and `numpy.random` stand for their global generators.
    """
    if isinstance(obj, np.random.Generator | np.random.BitGenerator):
        bits = obj.bit_generator if isinstance(obj, np.random.Generator) else obj
        accessor = StateAccessor(lambda: bits.state, lambda state: setattr(bits, "state", state))
        return {"@numpy_generator": accessor}
    if obj is random or (isinstance(obj, random.Random) and type(obj) is not random.SystemRandom):
        return {"@python_generator": StateAccessor(obj.getstate, obj.setstate)}
    if obj is np.random or isinstance(obj, np.random.RandomState):
        accessor = StateAccessor(lambda: obj.get_state(legacy=False), obj.set_state)
        return {"@numpy_generator": accessor}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(obj, torch.Generator):
        accessor = StateAccessor(
            lambda: obj.get_state().numpy(), lambda state: obj.set_state(torch.tensor(state))
        )
        return {"@torch_generator": accessor}
    return {}


def pack(generator: Any) -> bytes:
    """A generator's state as bytes: PyTorch's own, or else MessagePack."""
    (accessor,) = accessors(generator).values()
    state = accessor.get()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    return msgspec.msgpack.encode(state, enc_hook=lambda array: array.tolist())


def unpack(
    generator: Any, raw: bytes, *, decode: Callable[[bytes], Any] = msgspec.msgpack.decode
) -> None:
    """Give a generator the state that `pack` returned."""
    ((name, accessor),) = accessors(generator).items()
    if name == "@torch_generator":
        accessor.set(np.frombuffer(raw, np.uint8))
    elif name == "@python_generator":
        version, words, gauss = decode(raw)
        accessor.set((version, tuple(words), gauss))
    else:
        accessor.set(decode(raw))
