"""Whether a stored tensor fits a variable, and the conversions that lose nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.snapshot import dtypes
from kerchive.snapshot.manifest import TensorInfo


def conflict(fw: Framework, variable: Any, stored: TensorInfo) -> str | None:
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
    if are_floats and np.can_cast(dtypes.NUMERIC[stored.dtype], dtypes.NUMERIC[spec.dtype]):
        return None
    needs_x64 = fw.backend == "jax" and stored.dtype in ("float64", "complex128")
    hint = " (JAX needs JAX_ENABLE_X64=1 to hold it)" if needs_x64 else ""
    return f"stored {stored.dtype}, model has {spec.dtype}{hint}"


def converted(fw: Framework, variable: Any, array: NDArray[Any]) -> NDArray[Any] | None:
    """The array in the variable's dtype, or None if that would change a value."""
    dtype = fw.variables.spec(variable).dtype
    if dtype == dtypes.STRING or array.dtype == dtypes.NUMERIC[dtype]:
        return array
    result = array.astype(dtypes.NUMERIC[dtype])
    is_exact = "float" in dtype or fw.variables.is_seed(variable) or (result == array).all()
    return result if is_exact else None
