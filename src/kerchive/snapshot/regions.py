"""Rectangular parts of tensors: shards, chunks, and the batches in which they are read."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import dtypes
from kerchive.snapshot.manifest import TensorInfo

Item = TypeVar("Item")
Shape: TypeAlias = tuple[int, ...]
# A start and a stop for each axis.
Box: TypeAlias = tuple[tuple[int, int], ...]

# How much of a state is in memory at a time, unless one tensor is larger.
BATCH_BYTES = 48 << 20


class Region(NamedTuple):
    """A tensor, or the part of it in `box`."""

    path: str
    box: Box | None = None


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def index(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """What selects a box from its tensor, or from an array that holds `within`."""
    origins = [0] * len(box) if within is None else [start for start, _ in within]
    return tuple(slice(a - origin, b - origin) for (a, b), origin in zip(box, origins, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    """What two boxes share. None if that is nothing."""
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def grid(shape: Shape, chunk: Shape) -> Shape:
    """How many chunks a tensor has along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def chunks_in(box: Box, shape: Shape, chunk: Shape) -> Iterator[tuple[int, Box]]:
    """The chunks that reach into a box, each with its number in row order.

    Those at a tensor's end may reach past it.
    """
    counts = grid(shape, chunk)
    steps = (range(a // step, -(-b // step)) for (a, b), step in zip(box, chunk, strict=True))
    for position in itertools.product(*steps):
        number = 0
        for n, count in zip(position, counts, strict=True):
            number = number * count + n
        yield number, tuple((n * s, (n + 1) * s) for n, s in zip(position, chunk, strict=True))


def padded(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """The array with zeros behind it, as a chunk at a tensor's end is stored."""
    if array.shape == shape:
        return array
    larger = np.zeros(shape, array.dtype)
    larger[index(whole(array.shape))] = array
    return larger


def boxes_of_run(box: Box, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """The few boxes that make up a run of a box's elements in row order, each with its start."""
    shape = shape_of(box)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(a for a, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        corner = [start // n % size for n, size in zip(strides, shape, strict=True)]
        length = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        extent = (1,) * axis + (length,) + shape[axis + 1 :]
        sides = zip(box, corner, extent, strict=True)
        yield start, tuple((origin + at, origin + at + size) for (origin, _), at, size in sides)
        start += length * strides[axis]


def info_of(region: Region, infos: Mapping[str, TensorInfo]) -> TensorInfo:
    info = infos[region.path]
    if region.box is None:
        return info
    shape = shape_of(region.box)
    return TensorInfo(info.dtype, shape, math.prod(shape) * dtypes.ITEM_BYTES[info.dtype])


def batches(
    items: Iterable[Item], nbytes_of: Callable[[Item], int], most_bytes: int | None = None
) -> Iterator[list[Item]]:
    """The items in order, in lists of at most `most_bytes` or `BATCH_BYTES`, or of one item."""
    batch: list[Item] = []
    used = 0
    for item in items:
        nbytes = nbytes_of(item)
        if batch and used + nbytes > (most_bytes or BATCH_BYTES):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += nbytes
    if batch:
        yield batch
