"""What a `Discretization` learnt in `adapt`, which Keras's files hold as a summary of the data."""

from typing import Any

import numpy as np

from kerchive.errors import FormatError
from kerchive.frameworks import Framework, preprocessing
from kerchive.legacy.binding.binder import Binder
from kerchive.snapshot import paths
from kerchive.snapshot.tensors import AnyArray


def lacks_summary(fw: Framework, obj: Any) -> bool:
    """Whether it is a Discretization of Keras 3 that had a weight in Keras 2, and has none now."""
    return (
        fw.name == "keras3" and preprocessing.has_adapted_bins(fw.objects, obj) and not obj.weights
    )


def bind_boundaries(binder: Binder, layer: Any, summary: AnyArray) -> None:
    """Bind the quantiles of a summary, whose rows are sorted values and their weights."""
    if len(summary.shape) != 2 or summary.shape[0] != 2:
        raise FormatError(
            f"In {binder.stored.name}, a Discretization has a summary that Keras does not write. "
            "Build the model yourself and use restore()."
        )
    (values, weights), step = np.asarray(summary), 1 / layer.num_bins
    if len(values) * step >= 1:
        totals = weights.cumsum()
        values = np.interp(step + np.arange(0, 1, step), totals / totals[-1], values)
    # The last is the largest value, which ends no bin.
    boundaries = values[:-1].astype("float32")
    binder.put_value(paths.join(binder.path_of(layer), "bin_boundaries"), boundaries)
