"""Prove that a converted model has the weights and the outputs of its source."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive import frameworks
from kerchive.errors import KerchiveError
from kerchive.frameworks import sample_run
from kerchive.interop import runtimes

# Of the largest output. Another runtime, or merged LoRA adapters, round in another order.
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 3e-2
NOT_COMPARED = "Outputs were not compared"


class UnfaithfulError(KerchiveError):
    """The converted model is not the same as its source."""


def compare(model: Any, copy: Any | None, path: str) -> str:
    """Say what was found to be the same, or raise `UnfaithfulError`.

    `copy` is the model as it was read back from `path`. Without one, `path` is a graph for serving.
    """
    fw = frameworks.of(model)
    checked = ""
    if copy is not None and len(copy.weights) == len(model.weights):
        ours, theirs = ([*map(frameworks.as_numpy, m.weights)] for m in (model, copy))
        _require_close(ours, theirs, "weights")
        checked = "Its weights are the same. "
    if (found := sample_run.first_run(fw, model)) is None:
        return f"{checked}{NOT_COMPARED}: the model does not say what it takes."
    inputs, expected = found
    if _gap(expected, sample_run.outputs(fw, model, inputs)) != 0:
        return f"{checked}{NOT_COMPARED}: they change from call to call."
    if copy is None and (run := runtimes.RUNNERS.get(path.rpartition(".")[2])):
        actual = _in_order_of(expected, run(path, sample_run.by_name(fw, model, inputs)))
    elif copy is None:
        actual = sample_run.served(fw, path, inputs)
    else:
        actual = sample_run.outputs(fw, copy, inputs)
    gap = _require_close(expected, actual, "outputs")
    return f"Its outputs differ by at most {gap:.1g}." if gap else "Its outputs are the same."


def _in_order_of(expected: list[Any], actual: list[Any]) -> list[Any]:
    """A runtime's outputs, each where the model has the nearest, as converters reorder them."""
    left, ordered = list(actual), []
    for wanted in expected[: len(actual)]:
        gaps = [_gap([wanted], [found]) for found in left]
        ordered.append(left.pop(gaps.index(min(gaps))))
    return ordered + left


@np.errstate(all="ignore")
def _gap(expected: list[Any], actual: list[Any]) -> float:
    """The largest difference, as a share of the largest value. Infinite if they are unlike."""
    gap = 0.0 if len(expected) == len(actual) else np.inf
    for first, second in zip(map(np.asarray, expected), map(np.asarray, actual), strict=False):
        if first.shape != second.shape or first.dtype.kind in "OSU":
            gap = gap if np.array_equal(first, second) else np.inf
        elif first.tobytes() != second.tobytes():
            wide: list[NDArray[Any]] = [array.astype(np.complex128) for array in (first, second)]
            differs = (wide[0] != wide[1]) & ~(np.isnan(wide[0]) & np.isnan(wide[1]))
            scale = np.abs(wide[0][np.isfinite(wide[0])]).max(initial=1e-30)
            found = np.abs(wide[0] - wide[1])[differs].max(initial=0) / scale
            gap = max(gap, float(np.nan_to_num(found, nan=np.inf)))
    return gap


def _require_close(expected: list[Any], actual: list[Any], what: str) -> float:
    is_coarse = any(np.asarray(array).itemsize == 2 for array in expected)
    if (gap := _gap(expected, actual)) > (_TOLERANCE_OF_16_BITS if is_coarse else _TOLERANCE):
        raise UnfaithfulError(
            f"Loaded again, the result has other {what} than the source: they differ by "
            f"{gap:.2g} of their size. Nothing was published. Convert to a kerchive .h5 instead."
        )
    return gap
