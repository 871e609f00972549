"""What Keras's own callbacks keep, and where."""

import contextlib
from typing import Any, Literal

from kerchive.introspection.assignments import Assignments

HOOKS = [
    f"on_{part}_{moment}"
    for part in ("train", "epoch", "batch", "train_batch")
    for moment in ("begin", "end")
]
# All else on them is a setting, or is worked out again from the settings.
PROGRESS = frozenset(
    {
        *("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter"),
        *("epochs_since_last_save", "_batches_seen_since_last_saving", "_last_batch_seen"),
        *("_current_epoch", "history", "epoch", "_global_train_batch", "_global_test_batch"),
        "_ema_weights_in_model",
    }
)


def prepare(callback: Any) -> None:
    """Have a callback work out which way its metric improves, which may reset `best`.

    Some releases do that on first use, and would overwrite a restored `best` then.
    """
    if getattr(callback, "monitor_op", ...) is None:
        with contextlib.suppress(AttributeError, ValueError):
            callback._set_monitor_op()


def mode_of(callback: Any) -> Literal["auto", "min", "max"]:
    """Which way a callback's metric is better. "auto" if it does not say."""
    comparison = getattr(getattr(callback, "monitor_op", None), "__name__", None)
    said = {name for name in (comparison, getattr(callback, "mode", None)) if type(name) is str}
    return "min" if said & {"less", "min"} else "max" if said & {"greater", "max"} else "auto"


def accept_device_logs(callback: Any) -> None:
    """Tell Keras 2 that it need not copy each step's logs from the device for this callback."""
    callback._supports_tf_logs = True


def sets_rate(code: Assignments) -> bool:
    """Whether the methods of a user's callback give the optimizer a learning rate."""
    mentioned, rates = code.mentioned_from(HOOKS), {"learning_rate", "lr"}
    has_setter = bool(mentioned & rates and mentioned & {"assign", "set_value"})
    return "optimizer" in mentioned and (has_setter or bool(code.assigned_from(HOOKS) & rates))


def steers_training(keras: Any, callback: Any) -> bool:
    """Whether it is one of Keras's callbacks whose settings decide how training goes."""
    calls = keras.callbacks
    return isinstance(
        callback, calls.EarlyStopping | calls.ReduceLROnPlateau | calls.LearningRateScheduler
    )
