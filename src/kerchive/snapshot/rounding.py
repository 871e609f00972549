"""Give floats another type, unless one would overflow."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import UnsavableError, UsageError
from kerchive.snapshot import Snapshot, Tensors, buffers, dtypes, paths
from kerchive.snapshot.manifest import Manifest, TensorInfo
from kerchive.snapshot.regions import Region

# Small enough that what is computed from a piece stays in the processor's cache.
_PIECE_ELEMENTS = 1 << 16


DTYPES = ("bfloat16", "float16", "float32")


class Change(NamedTuple):
    """The most by which rounding changes a number, and the tensor that it is in."""

    size: float = 0.0
    path: str = ""

    def note(self, dtype: str) -> str:
        if not self.path:
            return f"Rounded nothing, as no weight is wider than {dtype}."
        where = f", in {printable(self.path)}" if self.size else ""
        return f"Rounded to {dtype}. The largest change is {self.size:.3g}{where}."


def dtype_name(dtype: Any) -> str:
    """The name of what was given as `dtype=`, which may be a back end's own type."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    if (name := name.removeprefix("torch.")) not in DTYPES:
        raise UsageError(f"dtype= takes one of {', '.join(DTYPES)}, but got {printable(name)!r}.")
    return name


def is_rounded(stored: str, shape: tuple[int, ...], owner: str, dtype: str) -> bool:
    """Whether `dtype=` rounds a weight. `owner` is the name of its layer's class.

    A single number, such as a rate, is left as it is. So are a `Normalization`'s statistics, which
    have the scale of the user's raw data, and which outputs are divided by.
    """
    is_wider = "float" in stored and dtypes.ITEM_BYTES[stored] > dtypes.ITEM_BYTES[dtype]
    return is_wider and bool(shape) and owner != "Normalization"


def targets(manifest: Manifest, candidates: Iterable[str], dtype: str) -> dict[str, str]:
    """The type that each tensor gets, if it gets another. Metrics keep theirs.

    An optimizer's slots get bfloat16 for float16, in which their small squares would be zero.
    """
    state, found = manifest.state, {}
    for path in candidates:
        info, lineage = manifest.tensors[path], list(paths.lineage(path))
        owner = getattr(state.layers.get(path.rpartition("/")[0]), "cls", "")
        is_metric = any(step in state.metrics for step in lineage)
        is_weight = not (is_metric or path.startswith(paths.OWN_STATE))
        if is_weight and is_rounded(info.dtype, info.shape, owner, dtype):
            is_slot = not state.optimizers.keys().isdisjoint(lineage)
            found[path] = "bfloat16" if is_slot and dtype == "float16" else dtype
    return found


def record(manifest: Manifest, rounded: Iterable[str]) -> None:
    """Note in a manifest the types that these tensors have, before they are given others."""
    cast_from = manifest.state.cast_from
    manifest.state.cast_from = {p: manifest.tensors[p].dtype for p in rounded} | cast_from


def info_as(info: TensorInfo, dtype: str) -> TensorInfo:
    return TensorInfo(dtype, info.shape, math.prod(info.shape) * dtypes.ITEM_BYTES[dtype])


def overflow_error(path: str, dtype: str) -> UnsavableError:
    wider = "bfloat16, which has the range of float32" if dtype == "float16" else "no dtype"
    return UnsavableError(
        f"{printable(path)} has a number that is too large for {dtype}. Nothing was written. "
        f"Save it with {wider}."
    )


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = array.reshape(-1)
    return (flat[n : n + _PIECE_ELEMENTS] for n in range(0, flat.size, _PIECE_ELEMENTS))


@np.errstate(all="ignore")
def rounded(array: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """The array in `dtype`. None if a finite number would not stay finite."""
    kind = dtypes.NUMERIC[dtype]
    result = buffers.aligned(array.size * kind.itemsize).view(kind).reshape(array.shape)
    for source, target in zip(_pieces(array), _pieces(result), strict=True):
        target[:] = source.astype(kind)
        if not (finite := np.isfinite(target)).all() and np.isfinite(source[~finite]).any():
            return None
    return result


@np.errstate(all="ignore")
def largest_change(
    arrays: Iterable[tuple[str, NDArray[Any]]], dtype_of: Mapping[str, str]
) -> Change:
    """The largest change of a finite number in these tensors. It refuses one that overflows."""
    largest = Change()
    for path, array in arrays:
        for source in _pieces(array):
            change = np.abs(
                source.astype(dtypes.NUMERIC[dtype_of[path]]).astype(source.dtype) - source
            )
            if not math.isfinite(size := float(change.max())):
                size = float(change[np.isfinite(source)].max(initial=0))
            if not math.isfinite(size):
                raise overflow_error(path, dtype_of[path])
            largest = max(largest, Change(size, path))
    return largest


class _Rounded(Tensors):
    """Tensors of which some are rounded as they are read."""

    def __init__(self, source: Tensors, dtype_of: Mapping[str, str]) -> None:
        self._source, self._dtype_of = source, dtype_of

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        arrays = zip(wanted, self._source.read_regions(wanted), strict=True)
        return [as_stored(path, array, self._dtype_of.get(path)) for (path, _), array in arrays]


def as_stored(path: str, array: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    """A tensor as it is to be stored: in `dtype`, if that is given."""
    if dtype is None:
        return array
    if (found := rounded(array, dtype)) is None:
        raise overflow_error(path, dtype)
    return found


def rounded_snapshot(
    whole: Snapshot, weights: Iterable[str], dtype: str
) -> tuple[Snapshot, Change]:
    """A file's snapshot with these tensors rounded, and the largest change."""
    manifest = copy.copy(whole.manifest)
    manifest.state = copy.copy(manifest.state)
    dtype_of = targets(manifest, weights, dtype)
    change = largest_change(((path, whole.tensor(path)) for path in dtype_of), dtype_of)
    record(manifest, dtype_of)
    manifest.tensors = manifest.tensors | {
        p: info_as(manifest.tensors[p], d) for p, d in dtype_of.items()
    }
    return dataclasses.replace(
        whole, manifest=manifest, tensors=_Rounded(whole.tensors, dtype_of)
    ), change
