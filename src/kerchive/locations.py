"""What a user may give as a source or a target, and what messages call it."""

import functools
import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from kerchive import stores
from kerchive.errors import UsageError
from kerchive.reports import Saved
from kerchive.stores import redaction, resolve

if TYPE_CHECKING:
    import h5py

PathOrFile: TypeAlias = "str | os.PathLike[str] | IO[bytes] | h5py.Group | Saved"
StorageOptions: TypeAlias = Mapping[str, Any] | None


def label(given: PathOrFile) -> str:
    """A name without credentials, which is the same on every worker that was given the same."""
    if isinstance(given, Saved):
        given = given.url
    if not resolve.has_path(given):
        return "an open file"
    return redaction.public_name(resolve.text_of(given))


def canonical(given: PathOrFile) -> str:
    """A text that is the same for the usual spellings of one path or URL. Empty for open files."""
    if isinstance(given, Saved):
        given = given.url
    if not resolve.has_path(given):
        return ""
    scheme, _, path = resolve.text_of(given).replace("\0", "").rpartition("://")
    if scheme in ("", "file", "local"):
        return os.path.realpath(os.path.expanduser(path)).replace(os.sep, "/")
    return path.partition("?")[0].rstrip("/")


class Folder:
    """A folder on a store, which is reached when it is first needed: on most workers, never."""

    def __init__(self, url: Any, storage_options: StorageOptions) -> None:
        if not resolve.has_path(url):
            raise UsageError(f"Expected a folder's path or URL, but got a {type(url).__name__}.")
        self.url = url
        self.options = storage_options
        self.name = label(url)

    @functools.cached_property
    def at(self) -> stores.Address:
        return stores.address(self.url, self.options)

    @functools.cached_property
    def canonical(self) -> str:
        return canonical(self.url)

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.url, "options": self.options, "name": self.name}
