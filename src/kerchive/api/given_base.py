"""The file that `save` is given as `base=`."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kerchive.display import printable
from kerchive.distributed import ALONE
from kerchive.errors import CheckpointWarning, UsageError
from kerchive.formats.base import ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.formats.native.layout import Checksums
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.reports import Saved
from kerchive.runs import sources
from kerchive.runs.directory import RunDirectory
from kerchive.saving import delta
from kerchive.snapshot.manifest import Manifest, is_plain_name
from kerchive.stores import resolve


@dataclass
class GivenBase(delta.Bases):
    """A base, and the bases that it has itself, since no reference leads to another."""

    base: PathOrFile
    options: StorageOptions
    target: PathOrFile
    target_options: StorageOptions

    def matches(
        self, manifest: Manifest, checksums: Mapping[str, Checksums], tick: Callable[[], None]
    ) -> dict[str, delta.Match]:
        found = sources.find(ALONE, self.base, self.options)
        with contextlib.closing(sources.use(ALONE, found, lambda file: file)) as first:
            folder, name = _split(self.base)
            if isinstance(found, RunDirectory):
                folder, name = f"{folder}{name}/", _split(first.name)[1]
            files: dict[str, ModelFile] = {name: first}
            if isinstance(first, NativeFile):
                files = dict(zip(first.manifest.bases, first.bases.files(), strict=True)) | files
            for name in files:
                self._check_name(folder, name)
            matches: dict[str, delta.Match] = {}
            for name, file in reversed(files.items()):
                rest = {path: found for path, found in checksums.items() if path not in matches}
                matches |= delta.find(file, name, manifest, rest, tick)
        if matches and first.manifest.mark is not None:
            warnings.warn(
                f"The base {first.name} is a run's checkpoint. If the run prunes it, the new file "
                "cannot be read. Make a base that stays with `kerchive convert`.",
                CheckpointWarning,
                stacklevel=1,
            )
        return matches

    def _check_name(self, folder: str, name: str) -> None:
        if not is_plain_name(name):
            raise UsageError(f"A base cannot be found by the name {printable(name)!r}. Rename it.")
        if not (name and resolve.has_path(self.target)):
            return
        target = resolve.canonical_names(self.target, self.target_options)[0]
        if resolve.canonical_names(folder + name, self.options)[0] == target:
            raise UsageError(
                f"The save would replace {printable(name)}, which it needs as a base. Give another "
                "target."
            )
        if name == _split(self.target)[1]:
            raise UsageError(
                f"A file named {printable(name)} would take itself for its base. Give it another "
                "name."
            )


def _split(place: PathOrFile) -> tuple[str, str]:
    """A file's folder, with its separator, and its own name. Both are empty if it has no path."""
    given = place.url if isinstance(place, Saved) else place
    if not resolve.has_path(given):
        # What `open` returns knows its path, and so does the file of an h5py group.
        given = getattr(getattr(given, "file", None), "filename", getattr(given, "name", ""))
    url = resolve.text_of(given) if resolve.has_path(given) else ""
    # Without the query of a signed or a versioned URL.
    url = re.sub(r"(?is)^(https?://[^?]*)\?.*|\?versionId=.*", r"\1", url).rstrip(f"/{os.sep}")
    name = url.replace(os.sep, "/").rpartition("/")[2]
    return url.removesuffix(name), name
