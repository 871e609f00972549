"""A callback's progress: what changes as it runs, as opposed to what it was made with."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from kerchive.capture import cells, codec, origins
from kerchive.capture.branches import Branch, in_place
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import STATEFUL, Cell, Role
from kerchive.frameworks.training import callbacks as builtin
from kerchive.snapshot import paths
from kerchive.snapshot.data import CannotRecord, describe

# What Keras hands to every callback when training starts.
_GIVEN = frozenset(
    {"model", "_model", "params", "validation_data", "_supports_tf_logs", "_chief_worker_only"}
)

# Given an attribute's path and value: whether it has changed since training began.
HasChanged = Callable[[str, Any], bool]


def branch(fw: Framework, obj: Any, where: str, has_changed: HasChanged | None = None) -> Branch:
    """Without `has_changed`, the class's code says which attributes change."""
    facts = fw.objects.facts(type(obj))
    is_callback = fw.objects.role(obj) is Role.CALLBACK
    children: dict[str, Any] = {}
    progress: dict[str, Any] = {}
    for name, value in fw.objects.every_attribute(obj).items():
        is_users = name not in facts.concrete.anywhere
        part = paths.escape(name)
        path = paths.join(where, part)
        if name in _GIVEN or fw.objects.is_model(value):
            continue
        if codec.is_data(fw, value):
            if not is_users:
                is_progress = name in builtin.PROGRESS
            elif has_changed is not None:
                is_progress = has_changed(path, value)
            else:
                is_progress = _may_change(facts.user, name, value)
            progress |= {name: value} if is_progress else {}
        elif (own := _protocol(fw, value)) is not None:
            children[part] = own
        elif is_users and any(role in STATEFUL for _, role in codec.leaves(fw, value)):
            children[part] = value
        elif has_changed is None:
            if is_users and name in facts.user.running and not callable(value):
                raise CannotRecord(path, f"is {describe(value)}, which is not plain data")
        elif is_users or is_helper(fw, value):
            is_new = has_changed(path, value)
            if is_callback and not is_new and is_helper(fw, value):
                children[part] = branch(fw, value, path, has_changed)

    def put(stored: dict[str, Any]) -> None:
        builtin.prepare(obj)
        for name, value in stored.items():
            if not callable(getattr(obj, name, None)) and not name.startswith("__"):
                object.__setattr__(obj, name, in_place(getattr(obj, name, None), value))

    return Branch({f"@{paths.escape(type(obj).__name__)}": Cell(lambda: progress, put), **children})


def _may_change(code: Any, name: str, value: Any) -> bool:
    is_mutable = isinstance(value, list | dict | set | collections.deque | np.ndarray)
    return is_mutable or name in code.running or name not in code.constructed


def _protocol(fw: Framework, value: Any) -> Branch | None:
    if fw.objects.role(value) in STATEFUL or isinstance(value, type):
        return None
    # A data source that a callback holds is the loop's to bring back.
    found = {} if hasattr(value, "on_epoch_end") else cells.protocol(value)
    return Branch(found) if found else None


def is_helper(fw: Framework, value: Any) -> bool:
    """Whether it is a plain object of the user's, such as a schedule that counts its calls."""
    facts = fw.objects.facts(type(value))
    is_users = not facts.is_keras and not origins.is_library(type(value).__module__)
    return is_users and facts.base is None and not hasattr(value, "__getitem__")
