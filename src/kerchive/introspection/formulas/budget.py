"""Keep a formula's work on Python's own values small. `9**9**9` has the form of a formula too.

Tensors are not counted: a file can ask any layer of Keras's for a large one.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kerchive.errors import LimitError

# What one call of a formula may make, in items of lists. An array's items count less.
_MOST_ITEMS = 1 << 19
_ARRAY_ITEMS_IN_ONE = 16
# Any step takes about as long as this many items do.
_LEAST_COST = 16
_MOST_BITS = 1024
_MOST_UNPACKED = 1_000


def _too_large() -> LimitError:
    return LimitError(
        "A stored function works out a number, a list or an array that is larger than any model "
        "needs. Do not use the file."
    )


def parts_of(value: Any) -> Iterator[Any]:
    """A value and all that it holds. Lists may share their items, so there can be any number."""
    pending = [value]
    while pending:
        yield (current := pending.pop())
        if isinstance(current, dict):
            pending += current.items()
        elif isinstance(current, list | tuple):
            pending += current
        elif isinstance(current, slice):
            pending += (current.start, current.stop, current.step)
        elif isinstance(current, np.ndarray) and current.dtype == object:
            pending += current.flat


def weight(value: Any, most: int = _MOST_ITEMS) -> int:
    """How many items a value has, at any depth. It stops counting beyond `most`."""
    total = 0
    for part in parts_of(value):
        total += 1
        if isinstance(part, np.ndarray):
            total += part.size // _ARRAY_ITEMS_IN_ONE
        elif isinstance(part, str | bytes):
            total += len(part)
        elif isinstance(part, int) and part.bit_length() > _MOST_BITS:
            total += most
        if total > most:
            break
    return total


def items_of(value: Any) -> list[Any]:
    """The items of a short sequence."""
    if len(value) > _MOST_UNPACKED:
        raise _too_large()
    return list(value)


def check_numbers(value: Any) -> None:
    """Refuse what NumPy would hold as texts or as Python's objects, whose size has no bound."""
    for part in parts_of(value):
        is_long = isinstance(part, int) and part.bit_length() > 63
        is_text = isinstance(part, np.ndarray | np.generic) and part.dtype.kind not in "biufcOV"
        if is_long or is_text or isinstance(part, str | bytes | dict | None):
            raise TypeError("A stored function can give NumPy nothing but numbers.")


class Budget:
    """What is left to one call of a formula."""

    def __init__(self, data: Iterable[Any]) -> None:
        # Data that the file holds in full may be worked on a few times, however large it is.
        arrays = [value.size for value in data if isinstance(value, np.ndarray)]
        self._left = _MOST_ITEMS + 4 * sum(arrays)

    def spend(self, value: Any) -> Any:
        """Count a value that has been made, and return it."""
        self._check(cost := weight(value, self._left))
        self._left -= max(cost, _LEAST_COST)
        return value

    def _check(self, cost: int) -> None:
        if cost > self._left:
            raise _too_large()

    def before_operator(self, function: Callable[..., Any], left: Any, right: Any) -> None:
        """Refuse an operation whose result is too large, as making that would take too long."""
        self.spend([left, right])
        if isinstance(left, str | bytes) and function is operator.mod:
            raise _too_large()
        if isinstance(left, int) and isinstance(right, int):
            if function is operator.pow and abs(left) > 1 and right > _MOST_BITS:
                raise _too_large()
        elif any(isinstance(side, np.ndarray | np.generic) for side in (left, right)):
            self._before_broadcasting(function, left, right)
        elif function not in (operator.add, operator.mul):
            self.before_comparing([left, right])
        for sequence, count in ((left, right), (right, left)):
            if function is operator.mul and isinstance(sequence, list | tuple | str | bytes):
                self._check(len(sequence) * _as_count(count))

    def _before_broadcasting(self, function: Callable[..., Any], left: Any, right: Any) -> None:
        check_numbers([left, right])
        if function is operator.pow and any(map(_has_objects, parts_of([left, right]))):
            raise _too_large()
        shapes = _shape(left), _shape(right)
        if function is operator.matmul:
            shape = (*shapes[0], *shapes[1]) if all(shapes) else ()
        else:
            shape = np.broadcast_shapes(*shapes)
        self._check(math.prod(shape) // _ARRAY_ITEMS_IN_ONE)

    def before_comparing(self, values: Any) -> None:
        """Refuse to compare lists whose arrays could broadcast to too large a one."""
        sizes = sorted(part.size for part in parts_of(values) if isinstance(part, np.ndarray))
        self._check(math.prod(sizes[-2:]) // _ARRAY_ITEMS_IN_ONE)

    def before_indexing(self, value: Any, index: Any) -> None:
        """Refuse indices that pick more from an array than may be made."""
        if isinstance(value, np.ndarray):
            self.spend(index)
            parts = index if isinstance(index, tuple) else (index,)
            picks = [math.prod(_shape(part)) for part in parts if _shape(part)]
            rest = value.size // max(min(value.shape, default=1), 1)
            self._check(math.prod(picks) * rest // _ARRAY_ITEMS_IN_ONE if picks else 0)


def _shape(value: Any) -> tuple[int, ...]:
    return np.shape(value) if isinstance(value, np.ndarray | list | tuple) else ()


def _has_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _as_count(value: Any) -> int:
    """How often a value would repeat a sequence. A tensor of one element may pass for a number."""
    try:
        return operator.index(value)
    except (TypeError, ValueError, RuntimeError):
        return 0
