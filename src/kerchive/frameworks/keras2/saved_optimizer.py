"""The optimizer's state in a SavedModel, which tf_keras stores and then does not load."""

import os
from typing import Any

import tensorflow as tf

from kerchive.frameworks.framework import Framework


def restore(fw: Framework, model: Any, folder: str) -> bool:
    """Fill the optimizer of a model that was loaded from `folder`. False if that does not fit."""
    prefix = os.path.join(folder, "variables", "variables")
    names = [name for name, _ in tf.train.list_variables(prefix)]
    if model.optimizer is None or not any(name.startswith("optimizer/") for name in names):
        return True
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    listed = sum(name.startswith("optimizer/") and "/_variables/" in name for name in names)
    if listed or any("/.OPTIMIZER_SLOT/" in name for name in names):
        fw.optimizers.build(inner, list(model.trainable_variables))
    # The newer optimizers list their slots by position, after the count of steps.
    if listed and listed != len(inner.variables) - 1:
        return False
    try:
        model.load_weights(prefix).expect_partial()
    except ValueError:
        return False
    return True
