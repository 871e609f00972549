"""A callback's progress: what changes as it runs, as opposed to what it was made with."""

import collections
from typing import Any

import numpy as np

from kerchive.frameworks import Framework, callbacks
from kerchive.frameworks.kinds import STATEFUL, StateAccessor
from kerchive.frameworks.settings import GIVEN_TO_CALLBACKS
from kerchive.introspection.assignments import Assignments
from kerchive.snapshot import paths, structs
from kerchive.snapshot.codec import CannotRecord, describe
from kerchive.state import accessors, live_codec
from kerchive.state.branches import Branch, in_place


def branch(fw: Framework, obj: Any, where: str) -> Branch:
    """The state of a callback in `state=`. Its class's code says which attributes change."""
    fw.objects.requirements.check(obj)
    facts = fw.objects.facts(type(obj))
    children: dict[str, Any] = {}
    progress: dict[str, Any] = {}
    for name, value in fw.objects.every_attribute(obj).items():
        is_users = name not in facts.concrete.anywhere
        part = paths.escape(name)
        path = paths.join(where, part)
        if name in GIVEN_TO_CALLBACKS or fw.objects.is_model(value):
            continue
        if live_codec.is_data(fw, value, structs.IMMUTABLE):
            if not is_users:
                is_progress = name in callbacks.PROGRESS
            else:
                is_progress = _may_change(facts.user, name, value)
            if is_progress:
                progress[name] = value
        elif (own := _protocol(fw, value)) is not None:
            children[part] = own
        elif is_users and any(role in STATEFUL for _, role in live_codec.leaves(fw, value)):
            children[part] = value
        elif is_users and name in facts.user.running and not callable(value):
            raise CannotRecord(path, f"is {describe(value)}, which is not plain data")

    def put(stored: dict[str, Any]) -> None:
        callbacks.prepare(obj)
        for name, value in stored.items():
            if not callable(getattr(obj, name, None)) and not name.startswith("__"):
                object.__setattr__(obj, name, in_place(getattr(obj, name, None), value))

    return Branch(
        {f"@{paths.escape(type(obj).__name__)}": StateAccessor(lambda: progress, put), **children}
    )


def _may_change(code: Assignments, name: str, value: Any) -> bool:
    """Whether an attribute of a user's callback may change as training goes."""
    is_mutable = isinstance(value, list | dict | set | collections.deque | np.ndarray)
    return is_mutable or name in code.running or name not in code.constructed


def _protocol(fw: Framework, value: Any) -> Branch | None:
    """The state of a generator or a `get_state` object that a callback holds, if it is one."""
    if fw.objects.role(value) in STATEFUL or isinstance(value, type):
        return None
    # A data source that a callback holds is the loop's to bring back.
    found = {} if hasattr(value, "on_epoch_end") else accessors.protocol(value)
    return Branch(found) if found else None
