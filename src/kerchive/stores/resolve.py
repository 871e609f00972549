"""Choose the store for a target or a source."""

import os
import re
from collections.abc import Mapping
from typing import Any

from kerchive.display import printable
from kerchive.errors import KerchiveError, UsageError
from kerchive.stores import urls
from kerchive.stores.base import Address, Location
from kerchive.stores.local import LocalFile
from kerchive.stores.streams import Stream


def has_path(target: Any) -> bool:
    """Whether `target` is a path or a URL, as opposed to an open file."""
    return isinstance(target, str | os.PathLike)


def text_of(target: Any) -> str:
    """A path or a URL as text. A cloud path's `__fspath__` would name a local cache."""
    return str(target) if hasattr(target, "joinpath") else os.fsdecode(target)


def locate(target: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Find the place that a path, a URL or an open file stands for."""
    # Some path objects can read and write, and some open files have a path.
    is_path = isinstance(target, os.PathLike) and not hasattr(target, "closed")
    if not is_path and (hasattr(target, "read") or hasattr(target, "write")):
        if storage_options:
            raise UsageError("An open file takes no storage_options. Leave them out.")
        return Stream(target)
    return address(target, storage_options)


def address(target: Any, storage_options: Mapping[str, Any] | None = None) -> Address:
    """Find the place that a path or a URL names."""
    found, options = _parse(target, storage_options)
    if isinstance(found, str):
        return LocalFile(found)
    # Here, as a plain path needs none of the drivers.
    from kerchive.stores import registry

    return registry.remote(found, options)


def canonical_names(target: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """A name for a path or a URL that is the same however it is spelled, and then its folder's.

    A link lies in two folders. It reaches no store, and leaves bad input to `address` to refuse.
    """
    try:
        found, _ = _parse(target, storage_options)
    except KerchiveError:
        return [text_of(target)]
    if isinstance(found, str):
        path = os.path.expanduser(found)
        real = os.path.realpath(path)
        return [real, os.path.dirname(real), os.path.realpath(os.path.dirname(path))]
    from kerchive.stores import registry

    path = (found.authority + found.path).partition("?")[0].strip("/")
    name = f"{registry.main_scheme(found.scheme)}://{path}"
    return [name, name.rpartition("/")[0]]


def _parse(
    target: Any, storage_options: Mapping[str, Any] | None
) -> tuple[str | urls.Url, dict[str, Any]]:
    """A local path, or else a URL, and the options for its driver."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise UsageError("storage_options= takes a dict of options for the store's driver.")
    options = dict(storage_options or {})
    if hasattr(target, "joinpath") and re.match(r"\w\w+://", str(target)):
        # A path object for the cloud, whose __fspath__ would name a local cache.
        options = dict(getattr(target, "storage_options", {})) | options
        target = str(target)
    if not isinstance(target, str | bytes | os.PathLike):
        raise UsageError(
            f"Expected a path, a URL or an open binary file, but got a {type(target).__name__}."
        )
    if isinstance(target, bytes) and target.startswith(b"\x89HDF"):
        raise UsageError("These are a file's bytes, not its path. Wrap them in io.BytesIO.")
    path = os.fsdecode(target)
    url = urls.parse(path, from_path_object=isinstance(target, os.PathLike))
    if url is not None:
        from kerchive.stores import registry

        if url.is_chained or registry.is_registered(url.scheme):
            return url, options
        if url.scheme in ("file", "local"):
            path = urls.file_path(url)
        elif url.scheme == "dbfs" and not options:
            path = urls.dbfs_path(url)
        else:
            return url, options
    elif scheme := re.match(r"([A-Za-z][\w+.-]+):/", path):
        from kerchive.stores import registry

        registry.refuse_as_path(scheme[1].lower())
    if options:
        raise UsageError("A local path takes no storage_options. Leave them out.")
    if not path or "\0" in path:
        raise UsageError(f"{printable(path)!r} is not a path.")
    return path, options
