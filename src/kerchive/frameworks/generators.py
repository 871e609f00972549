"""Read and set the state of a random generator of Python, NumPy or PyTorch."""

import functools
import random
import sys
from typing import Any

import msgspec
import numpy as np

from kerchive.frameworks.kinds import StateAccessor

# Files hold these names.
_KINDS: dict[str, type] = {
    "numpy_generator": np.random.Generator,
    "numpy_random_state": np.random.RandomState,
    "python_generator": random.Random,
}
_CLASSES = (*_KINDS.values(), np.random.BitGenerator, np.random.SeedSequence)
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def is_generator(obj: Any) -> bool:
    """Whether `obj` is a generator of Python's or NumPy's. PyTorch's have the role `HOLDER`."""
    return isinstance(obj, _CLASSES)


def accessors(obj: Any) -> dict[str, StateAccessor]:
    """The accessor of a generator, under its name in a path. Empty for any other object.

    The modules `random` and `numpy.random` stand for their global generators.
    """
    if isinstance(obj, np.random.Generator | np.random.BitGenerator):
        bits = obj.bit_generator if isinstance(obj, np.random.Generator) else obj
        accessor = StateAccessor(lambda: _state_of(bits), functools.partial(_set_state, bits))
        return {"@numpy_generator": accessor}
    if isinstance(obj, np.random.SeedSequence):
        return {"@seed_sequence": StateAccessor(lambda: obj.state, functools.partial(_reseed, obj))}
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


def _state_of(bits: Any) -> dict[str, Any]:
    """A bit generator's state, and that of the seeds which `spawn` gives to its children."""
    can_spawn = isinstance(bits.seed_seq, np.random.SeedSequence)
    return dict(bits.state, **({"seeds": bits.seed_seq.state} if can_spawn else {}))


def _set_state(bits: Any, state: dict[str, Any]) -> None:
    bits.state = {name: part for name, part in state.items() if name != "seeds"}
    if "seeds" in state and isinstance(bits.seed_seq, np.random.SeedSequence):
        _reseed(bits.seed_seq, state["seeds"])


def _reseed(seeds: Any, state: dict[str, Any]) -> None:
    # Its attributes are read-only, and a generator cannot be given another.
    np.random.SeedSequence.__init__(seeds, **state)


def kind_of(generator: Any) -> str | None:
    """The name by which `make` knows a generator's class. None for any other class."""
    return next((name for name, cls in _KINDS.items() if type(generator) is cls), None)


def make(kind: str, state: Any) -> Any:
    """A new generator of a kind that `kind_of` gave, with its accessor's state."""
    cls = _KINDS[kind]
    generator = cls(0 if cls is random.Random else _BIT_GENERATORS[state["bit_generator"]](0))
    (accessor,) = accessors(generator).values()
    accessor.set(state)
    return generator


def pack(generator: Any) -> bytes:
    """A generator's state as bytes: PyTorch's own, or else MessagePack."""
    (accessor,) = accessors(generator).values()
    state = accessor.get()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    return msgspec.msgpack.encode(state, enc_hook=lambda array: array.tolist())


def unpack(generator: Any, raw: bytes) -> None:
    """Give a generator the state that `pack` returned."""
    ((name, accessor),) = accessors(generator).items()
    if name == "@torch_generator":
        accessor.set(np.frombuffer(raw, np.uint8))
    elif name == "@python_generator":
        version, words, gauss = msgspec.msgpack.decode(raw)
        accessor.set((version, tuple(words), gauss))
    else:
        accessor.set(msgspec.msgpack.decode(raw))
