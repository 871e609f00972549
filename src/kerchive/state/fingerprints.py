"""Digests of arrays that a restore cannot set, so that it can say when they differ.

They are those in a function's closure and globals, and in another library's objects.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.snapshot import settings
from kerchive.state import live_codec

# A longer container is a dataset or a buffer, and not a constant.
_MOST_ITEMS = 100
# Of a larger array, an even sample is read. Files hold such digests, so this cannot change.
_MOST_ELEMENTS = 1 << 22


def arrays_among(fw: Framework, members: Mapping[str, Any]) -> dict[str, Any]:
    """The members that are arrays, or short containers of plain data with arrays."""
    return {
        name: value
        for name, value in members.items()
        if (role := fw.objects.role(value)) in (Role.ARRAY, Role.TENSOR, Role.CONTAINER)
        and (role is not Role.CONTAINER or len(value) <= _MOST_ITEMS)
        and live_codec.has_arrays(fw, value)
    }


def accessor(fw: Framework, members: Mapping[str, Any]) -> StateAccessor:
    """The accessor of the digests of what `arrays_among` returned. It sets nothing."""

    def get() -> dict[str, str]:
        return {name: _digest(fw, value) for name, value in members.items()}

    def other_settings(stored: dict[str, str]) -> list[str]:
        return list(settings.differences(stored, get()))

    return StateAccessor(get, lambda stored: None, other_settings=other_settings)


def _digest(fw: Framework, value: Any) -> str:
    digest = xxhash.xxh3_64()
    for array in live_codec.arrays_in(fw, value):
        content = None
        with contextlib.suppress(Exception):  # A table's handle is a tensor without a value.
            content = live_codec.content_of(fw, array)
        if isinstance(content, tuple):
            digest.update(_digest(fw, content).encode())
        elif content is not None and not content.dtype.hasobject:
            sample = content.flat[:: content.size // _MOST_ELEMENTS + 1]
            digest.update(np.ascontiguousarray(sample).view(np.uint8).data)
    return digest.hexdigest()
