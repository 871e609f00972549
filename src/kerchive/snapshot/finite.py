"""Whether training has diverged, as far as a snapshot's variables show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, paths

# Small enough that a piece's booleans stay in the processor's cache.
_PIECE_ELEMENTS = 1 << 18


def first_non_finite(snapshot: Snapshot, *, with_optimizers: bool = True) -> str:
    """The path of a variable with NaN, or of a trainable one with an infinity. Empty if none.

    Other infinities are no sign of harm: masks and running extremes have them on purpose. Metrics
    and the variables of callbacks do not count.
    """
    state = snapshot.manifest.state
    left_out = set(state.metrics)
    if not with_optimizers:
        left_out.update(state.optimizers)
    for path, is_trainable in state.variables.items():
        if path.startswith(paths.OWN_STATE) or not left_out.isdisjoint(paths.lineage(path)):
            continue
        if snapshot.non_finite is not None:
            if path in snapshot.non_finite:
                return path
        elif is_float(snapshot.manifest.tensors[path].dtype) and has_diverged(
            snapshot.tensor(path), is_trainable=is_trainable
        ):
            return path
    return ""


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def has_diverged(array: NDArray[Any], *, is_trainable: bool) -> bool:
    """Whether a variable's floats have NaN, or an infinity if they are trained."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        piece = flat[start : start + _PIECE_ELEMENTS]
        if not np.isfinite(piece).all() and (is_trainable or np.isnan(piece).any()):
            return True
    return False
