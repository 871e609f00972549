"""Which of an old optimizer's arrays is which. Files list them by position alone."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.legacy.readers.stored import NamedArray
from kerchive.snapshot.tensors import AnyArray

_MOMENTS = {"momentums": "m", "velocities": "v"}
# For each class: today's name of each slot, and its name before Keras 2.11. "slot:setting" is there
# only with that setting.
_SLOTS = {
    **dict.fromkeys(("Adam", "AdamW"), _MOMENTS | {"velocity_hats:amsgrad": "vhat"}),
    **dict.fromkeys(("Nadam", "Lamb"), _MOMENTS),
    "SGD": {"momentums:momentum": "momentum"},
    "RMSprop": {
        "velocities": "rms",
        "momentums:momentum": "momentum",
        "average_gradients:centered": "mg",
    },
    "Adagrad": {"accumulators": "accumulator"},
    "Adadelta": {"accumulated_grads": "accum_grad", "accumulated_delta_vars": "accum_var"},
    "Adamax": {"m": "m", "u": "v"},
    "Ftrl": {"accumulators": "accumulator", "linears": "linear"},
    "Lion": {"momentums": ""},
    "Adafactor": {"r": "", "c": "", "v": ""},
}
_AVERAGES = "model_variables_moving_average"


@dataclass(frozen=True)
class OptimizerArrays:
    """An optimizer's stored arrays, sorted by what they are."""

    iterations: NDArray[Any] | None
    # Other single numbers, such as Nadam's running product.
    numbers: list[AnyArray]
    # Each slot's arrays, in the order of the variables.
    slots: dict[str, list[AnyArray]]


def is_known(cls: str) -> bool:
    return cls in _SLOTS


def slot_names(cls: str, config: Mapping[str, Any]) -> dict[str, str]:
    """Today's name and the old name of each slot that an optimizer with this config has."""
    found = {key.partition(":"): old for key, old in _SLOTS[cls].items()}
    return {name: old for (name, _, needs), old in found.items() if not needs or config.get(needs)}


def class_in(weights: Sequence[NamedArray]) -> str | None:
    """The optimizer's class, if the names of its weights give it."""
    parts = {re.sub(r"_\d+$", "", p) for weight in weights[:3] for p in weight.name.split("/")[:2]}
    return next((cls for cls in _SLOTS if cls in parts), None)


def is_of_new_kind(weights: Sequence[NamedArray]) -> bool:
    """Whether these are the weights of an optimizer of Keras 2.11 or later."""
    return bool(weights) and bool(re.search(r"(^|/)iteration(_\d+)?(:0)?$", weights[0].name))


def with_placeholders(
    arrays: list[AnyArray], shapes: Sequence[tuple[Any, ...]] | None
) -> list[AnyArray]:
    """Adafactor's arrays, with the two unused numbers of each vector, which Keras 2 leaves out."""
    counts = [3 if len(shape) > 1 else 1 for shape in shapes or ()]
    if len(arrays) != 1 + sum(counts):
        return arrays
    rest, found = iter(arrays[1:]), arrays[:1]
    for count in counts:
        found += [np.zeros((), np.int32)] * (3 - count)
        found += itertools.islice(rest, count)
    return found


def split(
    cls: str,
    config: Mapping[str, Any],
    arrays: list[AnyArray],
    count: int | None,
    *,
    is_new: bool,
) -> OptimizerArrays | None:
    """Sort the arrays. None if they are not those of `count` variables, where that is given."""
    names = list(slot_names(cls, config))
    if is_new and config.get("use_ema"):
        names.insert(0, _AVERAGES)
    leading = next((index for index, array in enumerate(arrays) if array.ndim), len(arrays))
    leading = min(leading, 2 if cls == "Nadam" else 1)
    if cls == "Nadam" and is_new and len(arrays) > 1 and config.get("use_ema"):
        return None
    first, rest = arrays[:leading], arrays[leading:]
    # Some releases made slots that they did not use: SGD's momenta, and tiny ones for AMSGrad.
    has_unused = (
        cls == "SGD" and not config.get("momentum") and len(rest) != (count or 0) * len(names)
    ) or (
        cls == "Adam"
        and not (is_new or config.get("amsgrad") or len(rest) % 3)
        and all(array.size == 1 for array in rest[len(rest) // 3 * 2 :])
        and len(rest) != 2 * (count or 0)
    )
    if has_unused:
        names.append("")
    size = len(rest) // len(names) if names else 0
    if size * len(names) != len(rest) or (rest and count not in (None, size)):
        return None
    slots = {name: rest[n * size : (n + 1) * size] for n, name in enumerate(names)}
    # The newer optimizers make some slots together, variable by variable.
    together = [name for name in names if name not in (_AVERAGES, "velocity_hats", "")]
    if is_new and cls != "RMSprop":
        block = [array for name in together for array in slots[name]]
        slots |= {name: block[n :: len(together)] for n, name in enumerate(together)}
    iterations = np.asarray(first[0]).astype(np.int64) if first else None
    return OptimizerArrays(
        iterations, first[1:], {name: found for name, found in slots.items() if name and found}
    )
