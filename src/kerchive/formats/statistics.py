"""Sum up and compare tensors piece by piece, so that memory does not grow with the file."""

import math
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
class Stats:
    """Over the finite elements, and None without any. Complex numbers count by their size."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    nan: int
    infinite: int


@dataclass(frozen=True)
class TensorChange:
    before: TensorInfo
    after: TensorInfo
    # How many elements differ, and the largest absolute difference. None where that has no meaning.
    elements: int | None = None
    largest: float | None = None


def _widened(piece: NDArray[Any]) -> NDArray[Any]:
    return piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64)


@np.errstate(all="ignore")
def stats(file: ModelFile, path: str) -> Stats:
    low, high, total, count, nan, infinite = math.inf, -math.inf, 0.0, 0, 0, 0
    is_text = file.manifest.tensors[path].dtype == dtypes.STRING
    for piece in () if is_text else map(_widened, file.pieces(path)):
        piece = np.abs(piece) if piece.dtype.kind == "c" else piece
        nan += int(np.isnan(piece).sum())
        infinite += int(np.isinf(piece).sum())
        if (finite := piece[np.isfinite(piece)] if nan or infinite else piece).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            total, count = total + float(finite.sum()), count + finite.size
    if not count:
        return Stats(None, None, None, nan, infinite)
    return Stats(low, high, total / count, nan, infinite)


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
    before, after = a.manifest.tensors[path], b.manifest.tensors[path]
    texts = [info.dtype == dtypes.STRING for info in (before, after)]
    if before.shape != after.shape or texts[0] != texts[1]:
        return TensorChange(before, after)
    elements, largest = 0, 0.0
    for first, second in zip(a.pieces(path), b.pieces(path), strict=True):
        differing = _differing(first, second)
        elements += (count := int(np.count_nonzero(differing)))
        if count and not texts[0]:
            gaps = np.abs(_widened(first[differing]) - _widened(second[differing]))
            largest = float(np.maximum(largest, gaps.max()))
    if not elements and before.dtype == after.dtype:
        return None
    return TensorChange(before, after, elements, None if texts[0] else largest)


def fingerprint(file: ModelFile, path: str) -> tuple[str, tuple[int, ...], int]:
    info, digest = file.manifest.tensors[path], xxhash.xxh3_128()
    for piece in file.pieces(path):
        digest.update(layout.to_bytes(piece))
    return info.dtype, info.shape, digest.intdigest()
