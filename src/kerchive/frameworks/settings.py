"""The attributes of Keras's objects that a script sets or a callback changes, as training goes."""

import functools
from typing import Any

from kerchive.frameworks.callbacks import PROGRESS
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.kinds import Role

# What Keras hands to every callback when training starts.
GIVEN_TO_CALLBACKS = frozenset(
    {"model", "_model", "params", "validation_data", "_supports_tf_logs", "_chief_worker_only"}
)
# A legacy optimizer of Keras 2 keeps these behind properties.
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


def of(fw: Framework, obj: Any) -> dict[str, Any]:
    """The attributes that Keras's own classes gave `obj`, less those that they keep for themselves.

    Layers, variables and other parts with state are among them, whoever changes them.
    """
    role, facts = fw.objects.role(obj), fw.objects.facts(type(obj))
    own = fw.objects.user_attributes(obj)
    found = {
        name: value
        for name, value in fw.objects.attributes(obj).items()
        if name not in own and _is_setting(fw, role, name, value, facts.concrete.running)
    }
    if role is Role.LAYER:
        found |= {"trainable": obj.trainable, "dtype": obj.dtype_policy.name}
        found["activity_regularizer"] = obj.activity_regularizer
    elif role is Role.OPTIMIZER:
        found |= _of_optimizer(obj, facts.core_names)
    elif role is Role.CALLBACK:
        found |= {name: value for name, value in vars(obj).items() if name in PROGRESS}
    elif isinstance(obj, fw.objects.keras.losses.Loss):
        found["reduction"] = obj.reduction
    return found


def _is_setting(fw: Framework, owner: Role, name: str, value: Any, running: frozenset[str]) -> bool:
    """Whether an attribute of a Keras object is a setting or a part, and not working state."""
    role = fw.objects.role(value)
    if role is Role.ARRAY and not value.ndim:
        role = Role.ATOM  # As Keras 2 keeps a regularizer's factor.
    if role in (Role.WIRE, Role.TENSOR, Role.ARRAY) or "initializer" in name:
        return False
    if name.startswith("_") and isinstance(value, dict | set) and holds_ids(value):
        return False
    if role is Role.OTHER and fw.objects.is_keras(type(value)):
        return isinstance(value, _helper_classes(fw.objects.keras))
    if owner is Role.HOLDER:
        return role in (Role.VARIABLE, Role.HOLDER)
    is_part = role not in (Role.ATOM, Role.CONTAINER, Role.OTHER) and owner is not Role.CALLBACK
    return is_part or name not in running


def is_initializer(fw: Framework, value: Any) -> bool:
    """Whether it only gives first values, with a seed that may be new in each process."""
    return isinstance(value, fw.objects.keras.initializers.Initializer)


def is_followed_in_library(name: str, value: Any) -> bool:
    """Whether to look for generators and variables under a library object's private attribute.

    A DataLoader's running iterator is left out. So are dicts, but for a PyTorch module's children.
    """
    return name != "_iterator" and (name == "_modules" or not isinstance(value, dict))


def holds_ids(value: dict[Any, Any] | set[Any]) -> bool:
    """Whether its keys may be those that `id` gives, which differ from process to process."""
    return all(type(key) is int and key > 2**24 and key % 8 == 0 for key in value)


@functools.cache
def _helper_classes(keras: Any) -> tuple[type, ...]:
    return (
        keras.losses.Loss,
        keras.regularizers.Regularizer,
        keras.constraints.Constraint,
        keras.optimizers.schedules.LearningRateSchedule,
    )


def _of_optimizer(optimizer: Any, core_names: frozenset[str]) -> dict[str, Any]:
    """An optimizer's hyperparameters, by their public names."""
    fields = vars(optimizer)
    found = {name: getattr(optimizer, name, None) for name in _CLIPPING}
    for name in core_names & fields.keys():
        is_plain = isinstance(fields[name], int | float | None)
        if is_plain and not name.startswith("_") and name != "built":
            found[name] = fields[name]
    if "_learning_rate" in fields:
        found["learning_rate"] = fields["_learning_rate"]
    return dict(sorted(found.items())) | dict(fields.get("_hyper", ()))


def is_hyperparameter(optimizer: Any, name: str) -> bool:
    return name == "learning_rate" or name in vars(optimizer).get("_hyper", ())


def assign(fw: Framework, obj: Any, name: str, value: Any) -> None:
    """Set an attribute, through Keras's own property where it has one."""
    if fw.objects.role(obj) in (Role.LAYER, Role.OPTIMIZER) and name not in vars(obj):
        setattr(obj, name, value)
    else:
        object.__setattr__(obj, name, value)


def given_to_compile(fw: Framework, model: Any) -> dict[str, Any]:
    """The arguments of `compile`, but for the optimizer."""
    arguments = fw.layers.compile_arguments(model) or {}
    return {name: arguments[name] for name in sorted(arguments.keys() - {"optimizer", "renamed"})}
