"""The file that `save` is given as `base=`."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kerchive import stores
from kerchive.display import printable
from kerchive.distributed import ALONE
from kerchive.errors import StoreError, UsageError
from kerchive.formats.base import ModelFile
from kerchive.formats.native import delta
from kerchive.formats.native.file import NativeFile
from kerchive.formats.native.layout import Checksums
from kerchive.loading import sources
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.reports import Saved
from kerchive.runs import dependents
from kerchive.runs.directory import RunDirectory
from kerchive.runs.naming import FilenameTemplate
from kerchive.snapshot.manifest import Manifest, is_plain_name
from kerchive.stores import resolve
from kerchive.stores.local import LocalFile


@dataclass
class GivenBase(delta.Bases):
    """A base, and the bases that it has itself, since no reference leads to another."""

    base: PathOrFile
    options: StorageOptions
    target: PathOrFile
    target_options: StorageOptions

    def matches(
        self,
        manifest: Manifest,
        checksums: Mapping[str, Checksums],
        tick: Callable[[], None],
        held: contextlib.ExitStack,
    ) -> dict[str, delta.Match]:
        folder, name = _split(self.base)
        # Each base is held before it is read, so that what was read is what stays. If another
        # writer is already replacing one, the file gets all its tensors.
        if not self._hold(folder, name, held):
            return {}
        found = sources.find(ALONE, self.base, self.options)
        with contextlib.closing(sources.use(ALONE, found, lambda file: file)) as first:
            if isinstance(found, RunDirectory):
                folder, name = f"{folder}{name}/", _split(first.name)[1]
                if not (self._hold(folder, name, held) and name in found.names()):
                    return {}
            files: dict[str, ModelFile] = {name: first}
            if isinstance(first, NativeFile):
                if not all(self._hold(folder, base, held) for base in first.manifest.bases):
                    return {}
                files = dict(zip(first.manifest.bases, first.bases.files(), strict=True)) | files
            for name in files:
                self._check_name(folder, name)
            matches: dict[str, delta.Match] = {}
            for name, file in reversed(files.items()):
                rest = {path: found for path, found in checksums.items() if path not in matches}
                if in_file := delta.find(file, name, manifest, rest, tick):
                    self._check_lasting(folder, name, file)
                matches |= in_file
        return matches

    def _is_beside_target(self, folder: str, name: str) -> bool:
        if not (name and resolve.has_path(self.target)):
            return False
        ours = resolve.canonical_names(self.target, self.target_options)[1:]
        return not set(ours).isdisjoint(resolve.canonical_names(folder + name, self.options)[1:])

    def _hold(self, folder: str, name: str, held: contextlib.ExitStack) -> bool:
        """Keep a base in the target's folder in place. False if it is already being removed."""
        if not self._is_beside_target(folder, name):
            return True
        base = stores.address(folder + name, self.options or self.target_options)
        try:
            return all(held.enter_context(dependents.relying_on(*at)) for at in base.places())
        except StoreError as error:
            raise StoreError(
                f"{base.name} cannot be protected as a base, so nothing was saved. Leave base= "
                f"out, or remove the cause. {error}"
            ) from error

    def _check_lasting(self, folder: str, name: str, file: ModelFile) -> None:
        """Refuse a base that its run is bound to replace, or would remove without asking."""
        mark = file.manifest.mark
        # A copy under another name still has checkpoint metadata, but is not the run's.
        is_checkpoint = mark is not None and FilenameTemplate(mark.filename).matches(name)
        is_of_run = is_checkpoint or name.endswith(dependents.BASE_EXTENSION)
        if mark is not None and mark.filename == name:
            cause = "its run replaces it at each save"
        elif is_of_run and not self._is_beside_target(folder, name):
            cause = "it belongs to a run in another folder, whose pruning would remove it"
        elif is_checkpoint and not isinstance(
            stores.address(folder + name, self.options), LocalFile
        ):
            cause = "on a remote store, its run may prune it before it sees the new file"
        else:
            return
        raise UsageError(
            f"{file.name} cannot be a base: {cause}. Leave base= out, or make a base that stays "
            "with `kerchive convert RUN base.h5`, and give that."
        )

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
