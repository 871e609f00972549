"""The objects at which a walk starts: a model or an optimizer, and the entries of `state=`."""

from collections.abc import Mapping
from typing import Any

from kerchive.errors import UnsavableError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.manifest import State
from kerchive.state import user_state

STATE_ADVICE = (
    "Use plain data, arrays and dataclasses, or an object whose get_state() returns them and whose "
    "set_state() takes them back."
)


def roots_of(
    fw: Framework, obj: Any, state: Mapping[str, Any] | None, stored: State | None = None
) -> dict[str, Any]:
    """The roots by their paths. An optimizer alone has the path that it has in a model.

    A restore passes the file's state as `stored`, for `user_state.tree` to change.
    """
    role = fw.objects.role(obj)
    if role not in (Role.LAYER, Role.OPTIMIZER):
        raise UsageError(
            f"Expected a Keras model or optimizer, but got a {type(obj).__name__}. "
            "Anything else goes in state=."
        )
    found = {"" if role is Role.LAYER else paths.OPTIMIZER: obj}
    try:
        return found if state is None else found | {paths.STATE: user_state.tree(fw, state, stored)}
    except CannotRecord as error:
        raise UnsavableError(f"{error}. {STATE_ADVICE}") from error
