"""The files that a file's references lead into."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import CorruptError, NotFoundError
from kerchive.formats.base import ModelFile
from kerchive.formats.native import layout
from kerchive.formats.native.layout import Checksums
from kerchive.snapshot import Tensors, part_of
from kerchive.snapshot.regions import Region
from kerchive.snapshot.tensors import ArrayTensors, LazyArray


class Bases(Tensors):
    """A file's bases, each opened when it is first needed, and the tensors that are in them.

    A base is right if it has the very bytes that the file's checksums are of. Its absence is
    damage to the file, and never passes for a file that has not been saved yet.
    """

    def __init__(self, file: ModelFile, checksums: Callable[[str], Checksums]) -> None:
        self._name, self._manifest, self._checksums = file.name, file.manifest, checksums
        self._files: dict[int, ModelFile] = {}
        # The references whose base has the same checksums, and so checks them as it reads.
        self._checked_by_base: set[str] = set()
        self._lock = threading.Lock()
        # Opens a base by its stored name. None if the file has no folder to look in.
        self.opener: Callable[[str], ModelFile] | None = None

    def file(self, number: int) -> ModelFile:
        with self._lock:
            if number not in self._files:
                self.use(number, self.open(number))
            return self._files[number]

    def files(self) -> list[ModelFile]:
        """All of them, which shows at once that one is missing or is another file."""
        return [self.file(number) for number in range(len(self._manifest.bases))]

    def open(self, number: int) -> ModelFile:
        """Find and open a base, for `use`."""
        name, cause = self._manifest.bases[number], "It has no path to look for that by."
        if self.opener is not None:
            try:
                return self.opener(name)
            except NotFoundError as error:
                cause = str(error)
        raise CorruptError(
            f"{self._name} holds only what differs from its base {printable(name) or 'file'}, "
            f"which is missing. {cause} Put the base beside it, or name it with base=.",
            ["the base"],
        )

    def use(self, number: int, base: ModelFile) -> None:
        """Take an open file as a base, and close it with the others, or now if it does not fit."""
        held = base.manifest.stored()
        checked = set()
        try:
            for path, reference in self._manifest.references.items():
                if reference.base != number:
                    continue
                if held.get(reference.path) != self._manifest.tensors[path]:
                    raise self._other_base(base, reference.path)
                ours, theirs = self._checksums(path), base.checksums(reference.path)
                if theirs == ours:
                    checked.add(path)
                elif theirs is not None and theirs[0] == ours.chunk:
                    raise self._other_base(base, reference.path)
        except BaseException:
            base.close()
            raise
        self._checked_by_base |= checked
        self._files[number] = base

    def _other_base(self, base: ModelFile, path: str) -> CorruptError:
        return CorruptError(
            f"{base.name} is not the base that {self._name} was saved against: its "
            f"{printable(path)} is different. Put the original beside it, or name that with base=.",
            ["the base"],
        )

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        references, infos = self._manifest.references, self._manifest.tensors
        lazy = {
            path: LazyArray(self.file(references[path].base), references[path].path, infos[path])
            for path, _ in wanted
        }
        # What this file must check itself is read whole.
        asked = [r if r.path in self._checked_by_base else Region(r.path) for r in wanted]
        unique = list(dict.fromkeys(asked))
        arrays = dict(zip(unique, ArrayTensors(lazy).read_regions(unique), strict=True))
        for (path, _), array in arrays.items():
            if path not in self._checked_by_base:
                expected, reference = self._checksums(path), references[path]
                if layout.checksums(array, expected.chunk) != expected:
                    raise self._other_base(self.file(reference.base), reference.path)
        return [
            arrays[region] if region in arrays else part_of(arrays[Region(region.path)], region.box)
            for region in wanted
        ]

    @property
    def is_remote(self) -> bool:
        return any(base.is_remote for base in self.files())

    def close(self) -> None:
        for base in list(self._files.values()):
            base.close()
