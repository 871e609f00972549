"""The order in which PyTorch's DistributedDataParallel sums the workers' gradients.

After its first step, it packs the gradients in the order in which they came. A sum over three
workers or more rounds otherwise when they are packed otherwise, so a resume must not take its
first step with the first packing.
"""

import contextlib
import re
from typing import Any


def of(model: Any) -> list[int]:
    """The positions of the parameters, as they are packed. Empty before the first step."""
    # Without a wrapper, or with other private names, the next step's digest is the only check.
    with contextlib.suppress(AttributeError):
        wrapper = model.ddp_model
        # Its next step would begin with this. All workers come here together.
        wrapper.reducer._rebuild_buckets()
        wrapper.logger.set_runtime_stats_and_log()
        packed = wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
        return [int(number) for number in re.findall(r"\d+", packed)]
    return []


def put(model: Any, order: list[int]) -> None:
    """Have a model that has taken no step pack its gradients in this order."""
    if not order or of(model):
        return
    with contextlib.suppress(AttributeError):
        parameters, _ = model.ddp_model._build_params_for_reducer()
        if sorted(order) == list(range(len(parameters))):
            _rehearse(model.ddp_model.reducer, [parameters[position] for position in order])


def _rehearse(reducer: Any, parameters: list[Any]) -> None:
    """Have gradients come in this order, and then put the earlier ones back."""
    gradients = [parameter.grad for parameter in parameters]
    reducer.prepare_for_backward([])
    for parameter in parameters:
        parameter.grad = None
        parameter.sum().backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
