"""Pack a long list, such as a replay buffer, into a few arrays: one for each field of its items.

A *column* stands for a list of values, as `[kind, *parts]`. The parts are arrays and further
columns. Each kind has an array with an element for each value, so a small file cannot stand for
a long list.
"""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import dtypes, spellings, structs

# A container is packed if it has this many items, and about this many arrays or values in them.
_FEWEST_ITEMS, _FEWEST_ARRAYS, _FEWEST_VALUES = 16, 1024, 50_000
# A larger array keeps a tensor of its own, as packing would copy it.
_LARGEST_ARRAY_BYTES = 256 << 10
# Items with more fields, or of more lengths, are joined end to end and not split by field.
_MOST_FIELDS = 64
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}

Column = list[Any]
# Gives a dense tensor's kind of `Array` and its value. None for anything else.
TensorReader = Callable[[Any], tuple[str, NDArray[Any]] | None]


def is_worth_packing(container: Any) -> bool:
    """Whether a list, a tuple, a deque or a dict holds many values, judged by a sample."""
    if len(container) < _FEWEST_ITEMS or isinstance(container, set | frozenset):
        return False
    items = list(container.values() if isinstance(container, dict) else container)
    arrays, values = _counts(items, depth=0)
    return arrays >= _FEWEST_ARRAYS or values >= _FEWEST_VALUES


def _counts(items: Sequence[Any], depth: int) -> tuple[float, float]:
    """About how many small arrays, and how many values, are in the items at any depth."""
    sample = items[:: len(items) // max(2, _FEWEST_ITEMS >> depth) + 1]
    arrays, values = 0.0, float(len(sample))
    for item in sample:
        if isinstance(item, dict):
            inner = list(item.values())
        elif isinstance(item, list | tuple | collections.deque):
            inner = list(item)
        elif structs.kind_of(type(item)) in structs.MUTABLE:
            inner = list(structs.fields_of(item).values())
        else:
            is_array = hasattr(item, "dtype") and not isinstance(item, np.generic)
            arrays += is_array and _size(item) <= _LARGEST_ARRAY_BYTES
            continue
        if inner and depth < 4:
            more_arrays, more_values = _counts(inner, depth + 1)
            arrays, values = arrays + more_arrays, values + more_values
    scale = len(items) / len(sample)
    return arrays * scale, values * scale


def _size(array: Any) -> int:
    """An array's bytes, or about those of a tensor."""
    if isinstance(array, np.ndarray):
        return array.nbytes
    return 4 * math.prod(filter(None, getattr(array, "shape", ())))


def _narrow(numbers: Any) -> NDArray[Any]:
    """Integers in the smallest type that holds them."""
    array = np.asarray(numbers, np.int64)
    low, high = array.min(initial=0), array.max(initial=0)
    fitting = (t for t in (np.uint8, np.int8, np.int16, np.int32) if _holds(t, low, high))
    return array.astype(next(fitting, np.int64))


def _holds(dtype: Any, low: int, high: int) -> bool:
    return bool(np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)


def _lengths(items: Sequence[Any]) -> NDArray[Any]:
    return _narrow(list(map(len, items)))


class Packer:
    """Turns lists into columns. Call `finish` after the last one."""

    def __init__(self, read_tensor: TensorReader) -> None:
        self._read_tensor = read_tensor
        # What no column can hold, for the caller to encode one by one.
        self.others: list[Any] = []
        # Each array once, however many items share it, as a step's next state and the next's state.
        self._arrays: dict[int, NDArray[Any]] = {}
        self._numbers: dict[int, int] = {}
        self._tensors: dict[int, tuple[str, NDArray[Any]] | None] = {}
        # The mutable items of the columns that are being split, to find one that holds itself.
        self._open: list[set[int]] = []

    def column(self, items: Sequence[Any]) -> Column:
        return self._grouped(items, list(map(type, items)), self._of_one_type)

    def _grouped(
        self, items: Sequence[Any], keys: list[Any], pack: Callable[[Sequence[Any], Any], Column]
    ) -> Column:
        """A column of the items, in which `pack` takes those with the same key together."""
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        if len(numbers) == 1:
            return pack(items, keys[0])
        groups: dict[Any, list[Any]] = {key: [] for key in numbers}
        for key, item in zip(keys, items, strict=True):
            groups[key].append(item)
        columns = [pack(group, key) for key, group in groups.items()]
        return ["mixed", _narrow(list(map(numbers.__getitem__, keys))), *columns]

    def _of_one_type(self, items: Sequence[Any], cls: Any) -> Column:
        if cls is type(None):
            return ["none", np.zeros(len(items), np.uint8)]
        if cls in _NUMBERS:
            try:
                numbers: NDArray[Any] = np.array(items, _NUMBERS[cls])
            except OverflowError:
                return self._of_others(items)
            return ["numbers", _narrow(numbers) if cls is int else numbers]
        if cls is str or cls is bytes:
            return self._of_texts(items, cls)
        if cls is np.ndarray:
            return self._of_arrays(items)
        if issubclass(cls, np.generic) and np.dtype(cls).name in dtypes.NUMERIC:
            return ["scalars", np.array(items, cls)]
        if cls is tuple or structs.kind_of(cls) in structs.IMMUTABLE:
            return self._of_containers(items, cls)
        if cls in (list, dict) or structs.kind_of(cls):
            identities = set(map(id, items))
            if not all(map(identities.isdisjoint, self._open)):
                return self._of_others(items)
            self._open.append(identities)
            column = self._of_containers(items, cls)
            self._open.pop()
            return column
        return self._of_tensors(items)

    def _of_others(self, items: Sequence[Any]) -> Column:
        self.others += items
        return ["others", np.zeros(len(items), np.uint8)]

    def _of_texts(self, items: Sequence[Any], cls: type) -> Column:
        numbers = {text: number for number, text in enumerate(dict.fromkeys(items))}
        texts = list(map(spellings.to_utf8, numbers)) if cls is str else list(numbers)
        joined = np.frombuffer(b"".join(texts), np.uint8)
        indices = _narrow(list(map(numbers.__getitem__, items)))
        return [cls.__name__, indices, _lengths(texts), joined]

    def _of_arrays(self, items: Sequence[Any]) -> Column:
        numeric = {
            dtype: dtype.isnative and dtype.name in dtypes.NUMERIC
            for dtype in set(map(operator.attrgetter("dtype"), items))
        }
        fitting = [numeric[a.dtype] and a.nbytes <= _LARGEST_ARRAY_BYTES for a in items]
        return self._grouped(items, fitting, self._of_alike_arrays)

    def _of_alike_arrays(self, items: Sequence[Any], fit: bool) -> Column:
        if not fit:
            return self._of_others(items)
        identities = list(map(id, items))
        self._arrays.update(zip(identities, items, strict=True))
        fresh = itertools.islice(self._arrays, len(self._numbers), None)
        self._numbers.update(zip(fresh, itertools.count(len(self._numbers))))
        return ["arrays", _narrow(list(map(self._numbers.__getitem__, identities)))]

    def _of_tensors(self, items: Sequence[Any]) -> Column:
        for item in items:
            if id(item) not in self._tensors:
                self._tensors[id(item)] = self._read_tensor(item)
        read = [self._tensors[id(item)] for item in items]

        def pack(group: Sequence[Any], kind: str | None) -> Column:
            if kind is None:
                return self._of_others([item for item, _ in group])
            return ["tensors", kind, self._of_arrays([found[1] for _, found in group])]

        kinds = [found and found[0] for found in read]
        return self._grouped(list(zip(items, read, strict=True)), kinds, pack)

    def _of_containers(self, items: Sequence[Any], cls: Any) -> Column:
        """A column of lists, tuples, dicts or structs."""
        if cls is list or cls is tuple:
            # Copies, each made in one step, as another thread may be adding to a list.
            rows = items if cls is tuple else list(map(tuple, items))
            lengths = _lengths(rows)
            if 0 < lengths.min() == lengths.max() <= _MOST_FIELDS:
                return ["rows", cls.__name__, *self._by_field(rows, len(rows[0]))]
            joined = list(itertools.chain.from_iterable(rows))
            return ["joined", cls.__name__, lengths, self.column(joined)]
        if cls is dict:
            copies = list(map(dict, items))
            keys, values = list(map(tuple, copies)), list(map(tuple, map(dict.values, copies)))
            return ["dicts", self.column(keys), self.column(values)]
        if issubclass(cls, tuple) and not cls.__dictoffset__ and cls._fields:
            return self._of_structs(cls, cls._fields, items)
        fields = list(map(structs.fields_of, items))
        return self._grouped(
            list(map(tuple, map(dict.values, fields))),
            list(map(tuple, fields)),
            lambda rows, names: self._of_structs(cls, names, rows),
        )

    def _of_structs(self, cls: type, names: Sequence[str], rows: Sequence[Any]) -> Column:
        # Without fields, there is no other column to give the count.
        values = self._by_field(rows, len(names)) if names else [self.column([None] * len(rows))]
        return ["structs", tuple(structs.type_of(cls, names)), *values]

    def _by_field(self, rows: Sequence[Any], count: int) -> list[Column]:
        return [self.column(list(map(operator.itemgetter(n), rows))) for n in range(count)]

    def finish(self) -> Column:
        """The column of the arrays that the other columns refer to by number."""
        arrays = list(self._arrays.values())
        return self._grouped(arrays, list(map(operator.attrgetter("dtype"), arrays)), self._joined)

    def _joined(self, arrays: Sequence[Any], dtype: Any) -> Column:
        shapes = list(map(operator.attrgetter("shape"), arrays))
        # Flattening each array is slow, and needless where all have one shape.
        is_stack = shapes.count(shapes[0]) == len(shapes)
        content = np.array(arrays, dtype) if is_stack else np.concatenate(arrays, axis=None)
        return ["elements", self.column(shapes), content.reshape(-1)]


class Unpacker:
    """Turns columns back into lists. A column that is not well formed raises Python's errors."""

    def __init__(
        self,
        arrays: Column,
        others: list[Any],
        make_tensor: Callable[[NDArray[Any], str], Any],
        struct_maker: Callable[[structs.StructType], structs.Maker],
    ) -> None:
        self._make_tensor, self._struct_maker = make_tensor, struct_maker
        # They come up in the order in which they were packed.
        self._others = collections.deque(others)
        self._arrays: list[Any] = []
        self._arrays = self.items(arrays)

    def items(self, column: Column) -> list[Any]:
        kind, *parts = column
        if kind == "arrays":
            return list(map(self._arrays.__getitem__, _listed(parts[0])))
        if kind == "others":
            return [self._others.popleft() for _ in range(parts[0].size)]
        if kind == "none":
            return [None] * parts[0].size
        if kind == "numbers":
            return _listed(parts[0])
        if kind == "scalars":
            return list(parts[0].reshape(-1))
        if kind in ("str", "bytes"):
            texts = list(_pieces(parts[2].tobytes(), _listed(parts[1])))
            texts = list(map(spellings.from_utf8, texts)) if kind == "str" else texts
            return list(map(texts.__getitem__, _listed(parts[0])))
        if kind == "elements":
            shapes = self.items(parts[0])
            pieces = _pieces(parts[1], list(map(math.prod, shapes)))
            # Copies, or the last array that is left would keep the memory of all.
            return [a.reshape(shape).copy() for a, shape in zip(pieces, shapes, strict=True)]
        if kind == "tensors":
            return [self._make_tensor(array, parts[0]) for array in self.items(parts[1])]
        if kind == "mixed":
            groups = [iter(self.items(group)) for group in parts[1:]]
            items = list(map(next, map(groups.__getitem__, numbers := _listed(parts[0]))))
            if len(items) != len(numbers):
                raise ValueError("a column is too short")
            return items
        return self._containers(kind, parts)

    def _containers(self, kind: str, parts: list[Any]) -> list[Any]:
        if kind == "joined":
            pieces = _pieces(self.items(parts[2]), _listed(parts[1]))
            return list(map(_SEQUENCES[parts[0]], pieces))
        if kind == "dicts":
            pairs = zip(self.items(parts[0]), self.items(parts[1]), strict=True)
            return [dict(zip(keys, values, strict=True)) for keys, values in pairs]
        rows = zip(*map(self.items, parts[1:]), strict=True)
        if kind == "rows":
            return list(map(_SEQUENCES[parts[0]], rows))
        if kind != "structs":
            raise ValueError("a column is of an unknown kind")
        stored = structs.StructType(*parts[0])
        make = self._struct_maker(stored)
        return list(map(make, rows)) if stored.fields else [make(()) for _ in rows]


def _listed(array: NDArray[Any]) -> list[Any]:
    listed: list[Any] = array.reshape(-1).tolist()
    return listed


def _pieces(whole: Any, lengths: list[int]) -> Iterator[Any]:
    """A sequence, cut into pieces of these lengths."""
    if min(lengths, default=0) < 0 or sum(lengths) != len(whole):
        raise ValueError("the lengths in a column do not add up")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return (whole[start:stop] for start, stop in bounds)
