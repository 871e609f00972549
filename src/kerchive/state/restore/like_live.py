"""Give stored data what only the live data knows: its credentials, and where its tensors lie."""

import collections
from collections.abc import Sequence
from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.snapshot import paths, structs
from kerchive.state import live_codec
from kerchive.state.redaction import with_members


def completed(
    fw: Framework, accessor: StateAccessor, stored: Any, owner: str, redacted: Sequence[str]
) -> Any:
    """An accessor's stored content, with each tensor placed as the live one is.

    The live credentials take the places that the save left empty, whose paths are `redacted`.
    `owner` is the stored path of the object that the accessor belongs to.
    """
    empty = {path for path in redacted if paths.is_within(path, owner)}
    if not empty and not _has_tensors(fw, stored):
        return stored
    try:
        live = accessor.get()
    except Exception:
        return stored  # A user's getter may fail on a new object.
    return _completed(fw, stored, live, owner, empty)


def _has_tensors(fw: Framework, value: Any) -> bool:
    return any(role is Role.TENSOR for _, role in live_codec.types_in(fw, value, structs.KINDS))


def _completed(fw: Framework, stored: Any, live: Any, path: str, empty: set[str]) -> Any:
    objects = fw.objects
    if path in empty and isinstance(stored, str | None):
        return live
    if objects.role(stored) is Role.TENSOR and objects.role(live) is Role.TENSOR:
        backend = objects.backend_of(live)
        return (
            backend.placed_like(stored, live) if objects.backend_of(stored) is backend else stored
        )
    changed, theirs = {}, _members(live)
    for key, item in _members(stored).items() if theirs else ():
        inner = paths.join(path, paths.escape(str(key))) if empty else path
        if key in theirs and (new := _completed(fw, item, theirs[key], inner, empty)) is not item:
            changed[key] = new
    return with_members(stored, changed) if changed else stored


def _members(value: Any) -> dict[Any, Any]:
    """What a container or a struct holds, by key, index or field."""
    if structs.kind_of(type(value)) not in ("", "enum"):
        return structs.fields_of(value)
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}
