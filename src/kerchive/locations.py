"""What a user may give as a source or a target, and what messages call it."""

import functools
import os
import re
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from kerchive import stores
from kerchive.errors import UsageError
from kerchive.reports import Saved
from kerchive.stores import redaction, resolve
from kerchive.stores.local import LocalFile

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


def name_of(given: PathOrFile) -> str:
    """The `label` of a path or a URL, or else an open file's own name."""
    return label(given) if resolve.has_path(given) else str(getattr(given, "name", ""))


def is_url(given: PathOrFile) -> bool:
    """Whether it is the URL of a remote place."""
    return bool(re.match(r"(?!file:)[\w+.:-]{2,}://", label(given)))


def options_for_each(options: StorageOptions, *given: PathOrFile) -> list[StorageOptions]:
    """Share one `storage_options` out: to the remote places, or to all if none is remote."""
    remote = list(map(is_url, given))
    return [options if is_remote or not any(remote) else None for is_remote in remote]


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

    def below(self, name: str) -> "Folder":
        """A folder or a file in this folder."""
        if hasattr(self.url, "joinpath"):
            return Folder(self.url.joinpath(name), self.options)
        text = os.fsdecode(self.url)
        path, mark, query = text.partition("?") if "://" in text else (text, "", "")
        return Folder(f"{path.rstrip('/')}/{name}{mark}{query}", self.options)

    def canonical_name(self) -> str:
        """A name that is the same however the folder is spelled."""
        # Once it has been reached, a relative path no longer follows the working directory.
        if isinstance(reached := vars(self).get("at"), LocalFile):
            return str(reached.path)
        return resolve.canonical_names(self.url, self.options)[0]

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.url, "options": self.options, "name": self.name}
