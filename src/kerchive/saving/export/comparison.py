"""Prove that a converted model has the weights and the outputs of its source."""

import contextlib
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive import frameworks
from kerchive.errors import KerchiveError
from kerchive.formats.native import layout
from kerchive.frameworks import Framework, sample_run
from kerchive.frameworks.kinds import Role
from kerchive.saving.export import runtimes
from kerchive.snapshot import dtypes, rounding
from kerchive.state.walk import Walk

# Of the largest output. Another runtime, or merged LoRA adapters, round in another order.
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 3e-2
NOT_COMPARED = "Outputs were not compared"


class UnfaithfulError(KerchiveError):
    """The converted model is not the same as its source."""


class Expected:
    """What a model holds and gives, kept so that the model itself can go."""

    def __init__(self, model: Any, rounded_to: str | None = None) -> None:
        """With `rounded_to`, it first rounds the model's own weights, as a save has the file's."""
        self._fw = fw = frameworks.of(model)
        self._weights: list[tuple[np.dtype[Any], tuple[int, ...]] | NDArray[Any]] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as this does.
        weakref.finalize(self, self._file.close)
        if rounded_to is not None:
            _round(fw, model, rounded_to)
        for weight in model.weights:
            array = _value_of(fw, weight)
            self._weights.append(array if array.dtype.hasobject else (array.dtype, array.shape))
            if not array.dtype.hasobject:
                self._file.write(layout.to_bytes(array))
        self._run, self._obstacle = _sample_run(fw, model)

    def compare(self, copy: Any) -> str:
        """Say what is the same in the model as it was read back, or raise `UnfaithfulError`."""
        checked = ""
        if len(copy.weights) == len(self._weights):
            self._file.seek(0)
            is_coarse = any(isinstance(w, tuple) and w[0].itemsize == 2 for w in self._weights)
            for kept, weight in zip(self._weights, copy.weights, strict=True):
                if isinstance(kept, tuple):
                    kept = np.empty(kept[1], kept[0])
                    self._file.readinto(layout.to_bytes(kept))
                value = _value_of(frameworks.of(copy), weight)
                _require_close([kept], [value], "weights", is_coarse=is_coarse)
            checked = "Its weights are the same. "
        if self._run is None:
            return checked + self._obstacle
        inputs, expected = self._run
        return _verdict(expected, sample_run.outputs(self._fw, copy, inputs))


def _value_of(fw: Framework, weight: Any) -> NDArray[Any]:
    """A weight's value. On a GPU, JAX would keep the copy that `numpy()` makes."""
    is_variable = fw.objects.role(weight) is Role.VARIABLE
    return np.asarray(fw.variables.read(weight) if is_variable else frameworks.as_numpy(weight))


def _round(fw: Framework, model: Any, dtype: str) -> None:
    for node in Walk(fw, compiled=False).visit({"": model}).having(Role.VARIABLE):
        array, owner = fw.variables.read(node.obj), type(getattr(node.parent, "obj", None))
        if rounding.is_rounded(array.dtype.name, array.shape, owner.__name__, dtype):
            fw.variables.write(node.obj, array.astype(dtypes.NUMERIC[dtype]).astype(array.dtype))


def _sample_run(fw: Framework, model: Any) -> tuple[tuple[Any, list[Any]] | None, str]:
    """Inputs and the model's outputs for them, or else why there are none to compare."""
    if (found := sample_run.first_run(fw, model)) is None:
        return None, f"{NOT_COMPARED}: the model does not say what it takes."
    if _gap(found[1], sample_run.outputs(fw, model, found[0])) != 0:
        return None, f"{NOT_COMPARED}: they change from call to call."
    return found, ""


def _verdict(expected: list[Any], actual: list[Any]) -> str:
    gap = _require_close(expected, actual, "outputs")
    return f"Its outputs differ by at most {gap:.1g}." if gap else "Its outputs are the same."


def compare_served(model: Any, path: str) -> str:
    """Run the graph for serving at `path`. Say how it matches, or raise `UnfaithfulError`."""
    fw, run = frameworks.of(model), runtimes.RUNNERS.get(path.rpartition(".")[2])
    # Those runtimes compute on the CPU, where a SavedModel computes as the model does.
    with fw.objects.backend.full_precision() if run else contextlib.nullcontext():
        found, obstacle = _sample_run(fw, model)
    if found is None:
        return obstacle
    inputs, expected = found
    if run:
        return _verdict(
            expected, _in_order_of(expected, run(path, sample_run.by_name(fw, model, inputs)))
        )
    return _verdict(expected, sample_run.served(fw, path, inputs))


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
        elif layout.block_checksums(first) != layout.block_checksums(second):
            wide: list[NDArray[Any]] = [array.astype(np.complex128) for array in (first, second)]
            differs = (wide[0] != wide[1]) & ~(np.isnan(wide[0]) & np.isnan(wide[1]))
            scale = np.abs(wide[0][np.isfinite(wide[0])]).max(initial=1e-30)
            found = np.abs(wide[0] - wide[1])[differs].max(initial=0) / scale
            gap = max(gap, float(np.nan_to_num(found, nan=np.inf)))
    return gap


def _require_close(
    expected: list[Any], actual: list[Any], what: str, *, is_coarse: bool = False
) -> float:
    is_coarse = is_coarse or any(np.asarray(array).itemsize == 2 for array in expected)
    if (gap := _gap(expected, actual)) > (_TOLERANCE_OF_16_BITS if is_coarse else _TOLERANCE):
        raise UnfaithfulError(
            f"Loaded again, the result has other {what} than the source: they differ by "
            f"{gap:.2g} of their size. Nothing was published. Convert to a kerchive .h5 instead."
        )
    return gap
