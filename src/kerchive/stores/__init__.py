"""Where bytes live: publish them atomically, and read ranges of them."""

import os
import re
from collections.abc import Mapping

from kerchive.errors import UsageError, printable
from kerchive.stores.base import Location, Reader, Writer
from kerchive.stores.local import LocalFile

__all__ = ["Location", "Reader", "Writer", "locate"]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(?=://)|dbfs(?=:/)")


def locate(target: object, storage_options: Mapping[str, object] | None = None) -> Location:
    """Find the place that a target or a source names."""
    if not isinstance(target, str | bytes | os.PathLike):
        raise UsageError(f"Expected a path, but got a {type(target).__name__}.")
    path = os.fsdecode(target)
    if url := _URL.match(path):
        raise UsageError(
            f"This release reads and writes local paths only, not {printable(url[0])} URLs. "
            "Give a path on a local or mounted disk."
        )
    if storage_options:
        raise UsageError("A local path takes no storage_options. Leave them out.")
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path.")
    return LocalFile(path)
