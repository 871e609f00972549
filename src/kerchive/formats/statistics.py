"""Sum up and compare tensors piece by piece, so that memory does not grow with the file."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.formats.base import ModelFile
from kerchive.formats.native import layout
from kerchive.snapshot import dtypes
from kerchive.snapshot.manifest import TensorInfo


@dataclass(frozen=True)
class TensorStats:
    """A tensor's range and mean, over its finite elements. Complex numbers count by size."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    nan: int
    infinite: int


@dataclass(frozen=True)
class TensorChange:
    """How a tensor differs between two files."""

    before: TensorInfo
    after: TensorInfo
    # How many elements differ, and the largest absolute difference. None where that has no meaning.
    elements: int | None = None
    largest: float | None = None
    # The Euclidean norms of the difference, and of the finite elements before.
    distance: float | None = None
    norm: float | None = None


def relative(changes: Iterable[TensorChange]) -> float | None:
    """The norm of some tensors' differences, over their norm before. None if they have none.

    It is NaN if a difference is not finite, and infinite if they were all zero.
    """
    measured = [(c.distance, c.norm or 0) for c in changes if c.distance is not None]
    if not measured:
        return None
    distance, norm = (math.hypot(*side) for side in zip(*measured, strict=True))
    if not math.isfinite(distance):
        return math.nan
    return distance / norm if norm else math.inf if distance else 0


def _widened(piece: NDArray[Any]) -> NDArray[Any]:
    return piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64)


@np.errstate(all="ignore")
def stats(file: ModelFile, path: str) -> TensorStats:
    low, high, total, count, nan, infinite = math.inf, -math.inf, 0.0, 0, 0, 0
    if file.manifest.tensors[path].dtype == dtypes.STRING:
        return TensorStats(None, None, None, nan, infinite)
    for piece in map(_widened, file.pieces(path)):
        piece = np.abs(piece) if piece.dtype.kind == "c" else piece
        nan += int(np.isnan(piece).sum())
        infinite += int(np.isinf(piece).sum())
        if (finite := piece[np.isfinite(piece)] if nan or infinite else piece).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            total, count = total + float(finite.sum()), count + finite.size
    if not count:
        return TensorStats(None, None, None, nan, infinite)
    return TensorStats(low, high, total / count, nan, infinite)


def _norm(piece: NDArray[Any]) -> float:
    sizes = np.abs(_widened(piece))
    return math.sqrt(np.square(sizes, out=sizes).sum())


def _differing(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    if first.dtype == object:
        return np.asarray(first != second)
    if first.dtype != second.dtype:
        return np.asarray(_widened(first) != _widened(second))
    # By their bits, so that NaN equals itself.
    width = min(first.itemsize, 8)
    bits = (piece.view(f"u{width}").reshape(len(piece), -1) for piece in (first, second))
    return np.asarray(np.not_equal(*bits).any(axis=1))


@np.errstate(all="ignore")
def change(a: ModelFile, b: ModelFile, path: str) -> TensorChange | None:
    """How the tensor at `path` differs between two files, or None if it does not."""
    before, after = a.manifest.tensors[path], b.manifest.tensors[path]
    is_text = before.dtype == dtypes.STRING
    if before.shape != after.shape or is_text != (after.dtype == dtypes.STRING):
        return TensorChange(before, after)
    elements, largest, distance, norm, skipped = 0, 0.0, 0.0, 0.0, 0
    for first, second in zip(a.pieces(path), b.pieces(path), strict=True):
        differing = _differing(first, second)
        elements += (count := int(np.count_nonzero(differing)))
        if count and not is_text:
            gaps = np.abs(_widened(first[differing]) - _widened(second[differing]))
            largest = float(np.maximum(largest, gaps.max()))
            distance = math.hypot(distance, _norm(gaps))
        if not elements:
            skipped += 1
        elif not is_text:
            norm = math.hypot(norm, _norm(first[np.isfinite(first)]))
    if not elements and before.dtype == after.dtype:
        return None
    if is_text:
        return TensorChange(before, after, elements)
    # Only now, so that tensors that are the same cost no norm.
    for first in itertools.islice(a.pieces(path), skipped):
        norm = math.hypot(norm, _norm(first[np.isfinite(first)]))
    return TensorChange(before, after, elements, largest, distance, norm)


def fingerprint(file: ModelFile, path: str) -> tuple[str, tuple[int, ...], int]:
    """A key that is equal for tensors with the same dtype, shape and bytes."""
    info, digest = file.manifest.tensors[path], xxhash.xxh3_128()
    for piece in file.pieces(path):
        digest.update(layout.to_bytes(piece))
    return info.dtype, info.shape, digest.intdigest()
