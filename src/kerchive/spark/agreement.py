"""Check that the workers train one model, and not one each."""

from typing import Any

import numpy as np

from kerchive import frameworks
from kerchive.display import printable
from kerchive.distributed import worker_group
from kerchive.errors import UsageError

# Averaged gradients are the same on all workers. This leaves room for their devices' rounding.
_TOLERANCE = 1e-5


def require_equal_weights(model: Any) -> None:
    """Raise on all workers if their trainable weights differ. All must call it at one step."""
    weights = dict(enumerate(model.trainable_variables))
    arrays = frameworks.of(model).variables.read_between_steps(model, weights)
    own = [(a.sum(dtype=np.float64).item(), abs(a).sum(dtype=np.float64).item()) for a in arrays]

    def first_different(everyone: list[Any]) -> int | None:
        sums = np.array(everyone).reshape(len(everyone), -1, 2)
        differs = np.ptp(sums, axis=0).max(axis=1) > _TOLERANCE * sums[..., 1].max(axis=0)
        return int(differs.argmax()) if differs.any() else None

    workers = worker_group(None)
    with workers.together("compare the workers' weights"):
        if (index := workers.exchange(own, first_different)) is not None:
            name = printable(getattr(weights[index], "path", weights[index].name))
            raise UsageError(
                f"The workers' values of {name} differ, so their gradients are not averaged. On "
                "PyTorch, a train_step of your own must call self.ddp_model(x), not self(x). Or "
                "train with num_proc=1."
            )
