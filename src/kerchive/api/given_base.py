"""The file that `save` is given as `base=`."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kerchive.distributed import ALONE
from kerchive.errors import UsageError
from kerchive.formats.base import ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.formats.native.layout import Checksums
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.reports import Saved
from kerchive.runs import sources
from kerchive.runs.directory import RunDirectory
from kerchive.saving import delta
from kerchive.snapshot.manifest import Manifest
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
            given = self.base.url if isinstance(self.base, Saved) else self.base
            url = resolve.text_of(given).rstrip("/\\") if resolve.has_path(given) else ""
            if isinstance(found, RunDirectory):
                url += f"/{_last_part(first.name)}"
            files: dict[str, ModelFile] = {_last_part(url): first}
            if isinstance(first, NativeFile):
                files = dict(zip(first.manifest.bases, first.bases.files(), strict=True)) | files
            self._refuse_replacing(url, list(files))
            matches: dict[str, delta.Match] = {}
            for name, file in reversed(files.items()):
                rest = {path: found for path, found in checksums.items() if path not in matches}
                matches |= delta.find(file, name, manifest, rest, tick)
        return matches

    def _refuse_replacing(self, url: str, names: list[str]) -> None:
        if not (url and resolve.has_path(self.target)):
            return
        target = resolve.canonical_names(self.target, self.target_options)[0]
        folder = url.partition("?")[0].removesuffix(_last_part(url))
        for name in names:
            if resolve.canonical_names(folder + name, self.options)[0] == target:
                raise UsageError(
                    f"The save would replace {name}, which it needs as a base. Give another target."
                )


def _last_part(url: str) -> str:
    """A file's own name, without the query of a signed URL."""
    return re.split(r"[/\\]", url.partition("?")[0] if "://" in url else url)[-1]
