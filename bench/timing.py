"""What the benchmarks share."""

import gc
import os
import statistics
import time

import numpy as np


def touch_memory(nbytes):
    """A virtual machine hands idle memory back to its host, and its next user waits for it."""
    np.ones(nbytes, np.uint8)


def timed(action, *arguments, flush=True, touch=0):
    # Or one contender would pay for the garbage and the dirty pages of the one before.
    gc.collect()
    if flush:
        os.sync()
    touch_memory(touch)
    started = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - started, result


def spread(times, digits=3):
    return (
        f"{statistics.median(times):.{digits}f} ({min(times):.{digits}f}-{max(times):.{digits}f})"
    )


def ratio(times, others):
    return statistics.median(times) / statistics.median(others)


def wait_for(model):
    """JAX hands back arrays that it is still filling."""
    for variable in [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]:
        value = getattr(variable, "value", None)
        if hasattr(value, "block_until_ready"):
            value.block_until_ready()
    return model
