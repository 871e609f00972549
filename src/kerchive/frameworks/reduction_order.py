"""The order in which PyTorch's DistributedDataParallel sums the workers' gradients.

After its first step, it packs the gradients in the order in which they came. A sum over three
workers or more rounds otherwise when they are packed otherwise, so a resume must not take its
first step with the first packing.
"""

import re
from typing import Any


def of(model: Any) -> list[int]:
    """The positions of the parameters, as they are packed. Empty before the first step."""
    if (wrapper := getattr(model, "ddp_model", None)) is None:
        return []
    # Its next step would begin with this. All workers come here together.
    wrapper.reducer._rebuild_buckets()
    wrapper.logger.set_runtime_stats_and_log()
    packed = wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(number) for number in re.findall(r"\d+", packed)]


def put(model: Any, order: list[int]) -> None:
    """Have a model that has taken no step pack its gradients in this order."""
    if (wrapper := getattr(model, "ddp_model", None)) is None or of(model):
        return
    parameters, _ = wrapper._build_parameters_for_reducer()
    if sorted(order) != list(range(len(parameters))):
        return
    gradients = [parameter.grad for parameter in parameters]
    wrapper.reducer.prepare_for_backward([])
    for position in order:
        parameters[position].grad = None
        parameters[position].sum().backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
