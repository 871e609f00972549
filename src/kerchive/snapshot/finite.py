"""Whether training has diverged, as far as a snapshot's variables show."""

import numpy as np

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
        dtype = snapshot.manifest.tensors[path].dtype
        if "float" not in dtype and "complex" not in dtype:
            continue
        if path.startswith(paths.OWN_STATE) or not left_out.isdisjoint(paths.lineage(path)):
            continue
        flat = snapshot.tensor(path).reshape(-1)
        for start in range(0, flat.size, _PIECE_ELEMENTS):
            piece = flat[start : start + _PIECE_ELEMENTS]
            if not np.isfinite(piece).all() and (is_trainable or np.isnan(piece).any()):
                return path
    return ""
