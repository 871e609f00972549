"""What a user's data source keeps for itself: counters, generators and the order of its samples.

The samples stay out of the checkpoint. A digest of them shows whether they came back the same.
"""

import random
import sys
from collections.abc import Callable
from typing import Any, Self

import msgspec
import numpy as np
import xxhash

from kerchive.frameworks.assignments import Assignments
from kerchive.frameworks.training import randomness

_HOOKS = ("on_epoch_begin", "on_epoch_end")
_RUNNING = (*_HOOKS, "__getitem__", "__iter__", "__next__", "set_epoch")
_SAMPLED = 64


def _generator(value: Any) -> tuple[Callable[[], bytes], Callable[[bytes], object]] | None:
    decode = msgspec.json.decode

    def encode(state: Any) -> bytes:
        # JSON, as some of these numbers have 128 bits.
        return msgspec.json.encode(state, enc_hook=lambda array: array.tolist())

    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: encode(bits.state), lambda raw: setattr(bits, "state", decode(raw))
    if isinstance(value, np.random.RandomState):
        return lambda: encode(value.get_state(legacy=False)), lambda r: value.set_state(decode(r))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        kind = tuple[int, tuple[int, ...], float | None]
        return lambda: encode(value.getstate()), lambda r: value.setstate(decode(r, type=kind))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return (
            lambda: value.get_state().numpy().tobytes(),
            lambda raw: value.set_state(torch.tensor(np.frombuffer(raw, np.uint8))),
        )
    return None


def _as_order(value: Any) -> Any:
    """The value as an array, if it holds each of the numbers up to its length once."""
    if not isinstance(value, list | np.ndarray) or getattr(value, "ndim", 1) != 1 or len(value) < 2:
        return None
    if not isinstance(value[0], int | np.integer):
        return None
    try:
        order = np.array(value)
    except ValueError:
        return None
    if order.dtype.kind not in "iu" or order.min() != 0 or order.max() != len(order) - 1:
        return None
    seen = np.zeros(len(order), bool)
    seen[order] = True
    return order if seen.all() else None


def _sample(value: Any, depth: int = 2) -> bytes:
    if isinstance(value, str | bytes | int | float | np.generic):
        return repr(value).encode()
    if type(value).__module__.startswith("pandas") and hasattr(value, "index"):
        value = np.asarray(value.index)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return bytes(value.flat[:: value.size // (16 * _SAMPLED) or 1].tobytes())
    if depth and isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1):
        return b",".join(_sample(v, depth - 1) for v in value[:: len(value) // _SAMPLED or 1])
    return b""


class OwnState:
    def __init__(self, *parts: Any) -> None:
        self._parts = [part for part in parts if hasattr(part, "__dict__")]
        self._at_first = [dict(vars(part)) for part in self._parts]
        self._restored: list[set[str]] = [set() for _ in self._parts]
        self.name = type(parts[0]).__name__

    @classmethod
    def of_source(cls, source: Any) -> Self | None:
        """For a PyDataset, a Sequence or a DataLoader."""
        if hasattr(source, "on_epoch_end"):
            return cls(source)
        if (torch := sys.modules.get("torch")) and isinstance(source, torch.utils.data.DataLoader):
            inner = getattr(source.batch_sampler, "sampler", None)
            return cls(source, source.sampler, source.batch_sampler, inner, source.dataset)
        return None

    @staticmethod
    def speaks_for_itself(part: Any) -> bool:
        return all(callable(getattr(part, name, None)) for name in ("get_state", "set_state"))

    def get(self) -> list[dict[str, Any]]:
        return [self._get(index, part) for index, part in enumerate(self._parts)]

    def _get(self, index: int, part: Any) -> dict[str, Any]:
        if self.speaks_for_itself(part):
            return {"own": part.get_state()}
        code = Assignments(type(part).__mro__[:-1])
        changing = code.assigned_from(_RUNNING) | self._restored[index]
        in_hooks = code.mentioned_from(_HOOKS)
        found: dict[str, Any] = {"numbers": {}, "generators": {}, "orders": {}, "digests": {}}
        for name, value in list(vars(part).items()):
            if isinstance(value, int | float | np.integer | np.floating):
                if name in changing or self._at_first[index].get(name) is not value:
                    found["numbers"][name] = value
            elif generator := _generator(value):
                found["generators"][name] = generator[0]()
            elif (order := _as_order(value) if name in in_hooks else None) is not None:
                found["orders"][name] = order
            elif name in in_hooks or type(value) is np.ndarray:
                found["digests"][name] = xxhash.xxh3_64_hexdigest(_sample(value))
        return found

    def put(self, stored: list[dict[str, Any]]) -> list[str]:
        """Returns what could not be brought back."""
        reasons = []
        for index, (part, state) in enumerate(zip(self._parts, stored, strict=False)):
            name = type(part).__name__
            if ("own" in state) != self.speaks_for_itself(part):
                reasons.append(f"{name} has gained or lost its get_state and set_state")
            elif "own" in state:
                part.set_state(state["own"])
            elif differing := self._put(index, part, state):
                reasons.append(
                    f"{name}.{differing[0]} is not what it was; seed what makes or shuffles it, "
                    f"or give {name} get_state and set_state"
                )
        return reasons

    def _put(self, index: int, part: Any, state: dict[str, Any]) -> list[str]:
        fields, differing = vars(part), []
        for name, number in state["numbers"].items():
            if not callable(getattr(part, name, None)) and not name.startswith("__"):
                fields[name] = number
                self._restored[index].add(name)
        for name, raw in state["generators"].items():
            if generator := _generator(fields.get(name)):
                generator[1](raw)
            else:
                differing.append(name)
        for name, order in state["orders"].items():
            if name not in fields or callable(fields[name]):
                differing.append(name)
            else:
                fields[name] = order.tolist() if isinstance(fields[name], list) else order.copy()
        now = self._get(index, part)["digests"]
        return differing + [n for n, digest in state["digests"].items() if now.get(n) != digest]

    def changes_on(self, action: Callable[[], object]) -> bool:
        """Try `action`, and take back what it did to this state and to the global generators."""
        before, ambient = self.get(), randomness.of_data()
        action()
        changed = ambient != randomness.of_data() or _spelled(before) != _spelled(self.get())
        self.put(before)
        randomness.put_for_data(ambient)
        return changed


def _spelled(state: Any) -> str:
    with np.printoptions(threshold=1000):
        return repr(state)
