"""Put a model's variables back when Keras's own `load_weights` fails half-way."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kerchive import frameworks
from kerchive.snapshot.spill import Spill
from kerchive.state import slots
from kerchive.state.walk import Walk, synchronising


@contextlib.contextmanager
def all_or_nothing(model: Any) -> Iterator[None]:
    """Put the model's variables back if the block fails, as Keras leaves them half set.

    The old values wait on disk, since neither the device nor the host may have room for them.
    """
    fw = frameworks.of(model)
    walk = Walk(fw, enter=synchronising(fw)).visit({"": model})
    with contextlib.closing(Spill()) as spill:
        variables = slots.variables_and_slots(walk)
        resets = [fw.variables.resetter(variable, spill.keep) for variable in variables]
        try:
            yield
        except BaseException:
            for reset in resets:
                reset()
            raise
