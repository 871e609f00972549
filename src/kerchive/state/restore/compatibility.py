"""Whether a stored tensor fits a variable, and the conversion to its dtype."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.snapshot import dtypes, rounding
from kerchive.snapshot.manifest import TensorInfo


def conflict(fw: Framework, variable: Any, stored: TensorInfo, *, cast: bool) -> str | None:
    """Why the stored tensor's shape or dtype does not fit the variable. None if they fit."""
    spec = fw.variables.spec(variable)
    if spec.shape is not None and not (
        len(spec.shape) == len(stored.shape)
        and all(
            ours in (None, theirs) for ours, theirs in zip(spec.shape, stored.shape, strict=True)
        )
    ):
        return f"stored {stored.shape}, model has {spec.shape}"
    if spec.dtype == stored.dtype:
        return None
    # Counters and seeds have another integer type on each back end. `converted` checks the values.
    wide = ("int32", "int64", "uint32", "uint64")
    if spec.dtype in wide and stored.dtype in wide:
        return None
    are_floats = "float" in spec.dtype and "float" in stored.dtype
    if are_floats and (
        cast or np.can_cast(dtypes.NUMERIC[stored.dtype], dtypes.NUMERIC[spec.dtype])
    ):
        return None
    needs_x64 = fw.backend == "jax" and stored.dtype in ("float64", "complex128")
    hint = " (JAX needs KERAS_X64_MODE=explicit_x64 or JAX_ENABLE_X64=1)" if needs_x64 else ""
    if are_floats:
        hint += "; restore(cast=True) rounds it"
    return f"stored {stored.dtype}, model has {spec.dtype}{hint}"


def converted(fw: Framework, variable: Any, array: NDArray[Any]) -> NDArray[Any] | None:
    """The array in the variable's dtype. None if an integer would change, or a float overflow."""
    dtype = fw.variables.spec(variable).dtype
    if dtype == dtypes.STRING or array.dtype == dtypes.NUMERIC[dtype]:
        return array
    if "float" in dtype:
        return rounding.rounded(array, dtype)
    result = array.astype(dtypes.NUMERIC[dtype])
    return result if fw.variables.is_seed(variable) or (result == array).all() else None
