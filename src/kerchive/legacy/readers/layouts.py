"""Which stored arrays make which variable of a layer, and how.

A classic file lists a layer's weights with the trainable ones first, so their order depends on what
was frozen. Keras 1, Theano and cuDNN also lay some of them out in ways of their own.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.legacy.readers.stored import KerasContent, NamedArray
from kerchive.snapshot.tensors import AnyArray

Arrays = Sequence[NDArray[Any]]

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count", "vector_u")
_ROLES = (
    *("kernel", "recurrent_kernel", "pointwise_kernel", "bias", "embeddings", "gamma", "beta"),
    *_STATISTICS,
)
# Where each of today's gates stands among Keras 1's.
_GATES = {"LSTM": (0, 2, 1, 3), "GRU": (0, 1, 2)}


@dataclass(frozen=True)
class TargetVariable:
    """A live variable that is to be filled."""

    path: str
    # Keras's name for it, with those of its layers.
    name: str
    shape: tuple[int | None, ...]
    is_trainable: bool
    # The class of its layer, and whether that has its channels first.
    owner: str
    is_channels_first: bool

    @property
    def role(self) -> str:
        return role_of(self.name)

    @property
    def could_train(self) -> bool:
        return self.role not in _STATISTICS


@dataclass(frozen=True)
class WeightSource:
    """How a variable, or its slot in an optimizer, is made from some of the stored arrays."""

    target: TargetVariable
    indices: tuple[int, ...]
    # None takes the first as it is.
    convert: Callable[[Arrays], NDArray[Any]] | None = None

    def made_of(self, arrays: Sequence[AnyArray]) -> AnyArray:
        """The value, from the arrays at `indices`. They are read only if they must be converted."""
        return arrays[0] if self.convert is None else self.convert([*map(np.asarray, arrays)])


def role_of(name: str) -> str:
    """What a weight is to its layer, such as "kernel", by its name."""
    role = re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2], count=1)
    return "kernel" if role == "depthwise_kernel" else role


def _agree(target: TargetVariable, weight: NamedArray) -> bool:
    role = role_of(weight.name)
    return role == target.role or role not in _ROLES or target.role not in _ROLES


def _gate_by_gate(
    change: Callable[[NDArray[Any]], NDArray[Any]], count: int, arrays: Arrays
) -> Any:
    return np.hstack([change(gate) for gate in np.hsplit(arrays[0], count)])


def _recurrent(
    targets: Sequence[TargetVariable], weights: Sequence[NamedArray], at: int
) -> list[WeightSource]:
    """A cell's three variables, if they are stored by Keras 1's gates or as cuDNN has them."""
    kind = next((k for k in _GATES if k in targets[0].owner), None)
    roles = [target.role for target in targets]
    if kind is None or roles != ["kernel", "recurrent_kernel", "bias"]:
        return []
    gates, width = _GATES[kind], targets[0].shape[-1] or 0
    shapes = [weight.array.shape for weight in weights[at : at + 3 * len(gates)]]
    if len(shapes) == 3 * len(gates) and shapes[0][-1:] == (width // len(gates),):
        joined = functools.partial(np.concatenate, axis=-1)
        return [
            WeightSource(s, tuple(at + n + 3 * g for g in gates), joined)
            for n, s in enumerate(targets)
        ]
    if shapes[2:3] != [(2 * width,)]:
        return []
    each = functools.partial(functools.partial, _gate_by_gate)
    # An LSTM's two biases only ever occur as their sum.
    bias = (
        (lambda a: a[0].reshape(2, -1)) if kind == "GRU" else (lambda a: a[0].reshape(2, -1).sum(0))
    )
    return [
        WeightSource(
            targets[0], (at,), each(lambda k: k.T.reshape(k.shape, order="F"), len(gates))
        ),
        WeightSource(targets[1], (at + 1,), each(np.transpose, len(gates))),
        WeightSource(targets[2], (at + 2,), bias),
    ]


def _convolution(source: WeightSource, stored: KerasContent, arrays: Arrays) -> NDArray[Any]:
    """A kernel of Keras 1's or Theano's, in today's layout."""
    target, kernel = source.target, np.asarray(source.made_of(arrays))
    if stored.version < (2,):
        if target.owner == "Conv1D" and kernel.ndim == 4:
            is_by_filter = kernel.shape[:2] != (target.shape[0], 1)
            kernel = (kernel.transpose(2, 3, 1, 0) if is_by_filter else kernel)[:, 0]
        elif target.is_channels_first:
            kernel = np.moveaxis(kernel, (0, 1), (-1, -2))
        if target.owner == "Conv2DTranspose" and kernel.ndim == 4:
            kernel = kernel.swapaxes(-1, -2)
    # Theano convolves, where the others correlate.
    return np.flip(kernel, tuple(range(kernel.ndim - 2))) if stored.is_theano else kernel


def _in_turn(
    targets: Sequence[TargetVariable], weights: Sequence[NamedArray]
) -> list[WeightSource]:
    """Pair variables with arrays in their order."""
    sources: list[WeightSource] = []
    at = 0
    while len(sources) < len(targets) and at < len(weights):
        rest = targets[len(sources) :]
        found = _recurrent(rest[:3], weights, at) or [WeightSource(rest[0], (at,))]
        sources += found
        at += sum(len(source.indices) for source in found)
    return sources


def _natural(name: str) -> list[tuple[str, int]]:
    """The names of a variable's layers, innermost first, each as its stem and its number."""
    parts = [part for part in name.split("/")[:-1] if "_cell" not in part]
    found = (re.fullmatch(r"(.*?)(?:_(\d{1,9}))?", part, re.DOTALL) for part in reversed(parts))
    return [(part[1].replace("_", ""), int(part[2] or 0)) for part in found if part]


def _by_name(
    targets: Sequence[TargetVariable], weights: Sequence[NamedArray]
) -> list[WeightSource]:
    """Pair variables with arrays by name. Made-up names count up as the layers were made."""
    kinds: list[dict[Any, list[tuple[Any, int]]]] = []
    for names in ([target.name for target in targets], [weight.name for weight in weights]):
        kinds.append(collections.defaultdict(list))
        for index, name in enumerate(names):
            layers = _natural(name)
            kinds[-1][(layers and layers[0][0]) or "", role_of(name)].append((layers, index))
    live, stored = kinds
    counts = [{kind: len({repr(n) for n, _ in found}) for kind, found in k.items()} for k in kinds]
    if counts[0] != counts[1] or not sum(counts[0].values()) == len(targets) == len(weights):
        return []
    pairs = (pair for k in live for pair in zip(sorted(live[k]), sorted(stored[k]), strict=True))
    return [WeightSource(targets[ours], (theirs,)) for (_, ours), (_, theirs) in pairs]


def _candidates(
    targets: Sequence[TargetVariable], weights: Sequence[NamedArray], *, is_frozen_alike: bool
) -> Iterator[list[WeightSource]]:
    """The pairings to try, the likeliest first."""
    as_frozen = _in_turn(sorted(targets, key=lambda target: not target.is_trainable), weights)
    by_name = _by_name(targets, weights)
    is_named_alike = all(
        _natural(source.target.name)[:1] == _natural(weights[source.indices[0]].name)[:1]
        for source in by_name
    )
    yield from (
        (as_frozen, by_name) if is_frozen_alike and not is_named_alike else (by_name, as_frozen)
    )
    yield _in_turn(sorted(targets, key=lambda target: not target.could_train), weights)
    yield _in_turn(targets, weights)


def made(source: WeightSource, arrays: Sequence[AnyArray]) -> AnyArray:
    """A variable's value, from the stored arrays."""
    return source.made_of([arrays[index] for index in source.indices])


def sources(
    targets: Sequence[TargetVariable],
    weights: Sequence[NamedArray],
    stored: KerasContent,
    *,
    is_frozen_alike: bool,
) -> list[WeightSource]:
    """The best way to fill a layer. Where none fits whole, the caller reports what does not."""
    arrays = [weight.array for weight in weights]
    is_rewritten = stored.version < (2,) or stored.is_theano

    def adapted(source: WeightSource) -> WeightSource:
        target = source.target
        if not (
            is_rewritten and target.owner.startswith("Conv") and target.role.endswith("kernel")
        ):
            return source
        return WeightSource(target, source.indices, functools.partial(_convolution, source, stored))

    def fits(source: WeightSource) -> bool:
        try:
            return made(source, arrays).shape == source.target.shape
        except ValueError:
            return False

    best: tuple[tuple[int, int], list[WeightSource]] = (-1, 0), []
    for found in _candidates(targets, weights, is_frozen_alike=is_frozen_alike):
        found = [adapted(s) for s in found if _agree(s.target, weights[s.indices[0]])]
        if (score := (sum(map(fits, found)), len(found))) > best[0]:
            best = score, found
        if score[0] == len(targets):
            break
    return [s if fits(s) else WeightSource(s.target, s.indices[:1]) for s in best[1]]
