"""Write a file in another format, and publish it only once it has proved to be the same model."""

import contextlib
import dataclasses
import gc
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kerchive import frameworks, locations, registry, stores
from kerchive.display import printable, size
from kerchive.distributed import ALONE
from kerchive.errors import FormatWarning, KerchiveError, StoreError, UsageError
from kerchive.formats.base import NATIVE, Format, ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.formats.native.layout import block_checksums
from kerchive.legacy import importing
from kerchive.loading import sources
from kerchive.loading.load import load
from kerchive.loading.restore import restore
from kerchive.locations import options_for_each
from kerchive.saving.export import comparison
from kerchive.saving.export.comparison import UnfaithfulError
from kerchive.saving.save import save
from kerchive.saving.target import SaveTarget
from kerchive.snapshot import Snapshot, buffers, paths, rounding, tensors
from kerchive.snapshot.values import array_paths
from kerchive.stores.base import exists_error
from kerchive.stores.upload import CHUNK_BYTES, Payload
from kerchive.tools.open import Archive
from kerchive.tools.open import open as open_archive
from kerchive.tools.verify import verify


@dataclass(frozen=True)
class ConvertOptions:
    """The flags of `kerchive convert`."""

    format: str | None
    deploy: bool
    trusted: tuple[str, ...]
    run_code: bool
    into: str | None
    # The file with the architecture, for a source that has none.
    model: str | None
    storage_options: Mapping[str, Any] | None
    # The file with the weights, for a source that has none.
    weights: str | None = None
    # The source's base, if that is not beside it.
    base: str | None = None
    dtype: str | None = None
    keeps_metadata: bool = True


@dataclass(frozen=True)
class ConvertReport:
    """What was written, and how it was `checked`."""

    source: str
    target: str
    format: str
    nbytes: int
    checked: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return f"Wrote {self.target} ({self.format}, {size(self.nbytes)}). {self.checked}"


class _Input(NamedTuple):
    """A file that a conversion reads, with the options for its store."""

    url: str
    options: locations.StorageOptions


class _RawPayload:
    """A file's own bytes."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self.size = file, file.size

    def write(self, sink: stores.Writer, advance: Callable[[int], None]) -> None:
        for start in range(0, self.size, CHUNK_BYTES):
            chunk = self._file.raw(start, min(CHUNK_BYTES, self.size - start))
            sink.write(memoryview(chunk))
            advance(len(chunk))


def convert(source: str, target: str, options: ConvertOptions, *, overwrite: bool) -> ConvertReport:
    """Write `source` to a local file in the target's format, check that, and publish it."""
    if options.weights is not None:
        if options.model is not None:
            raise UsageError("Give --weights with an architecture, or --model with weights.")
        source, options = options.weights, dataclasses.replace(options, model=source)
    format = registry.for_target(locations.label(target), options.format)
    if options.dtype is not None and format.is_written_by_keras:
        raise UsageError(f'The format "{format.name}" takes no --dtype. Use .h5 or .safetensors.')
    for_source, for_target, for_model = options_for_each(
        options.storage_options, source, target, options.model or source
    )
    destination = stores.address(target, for_target)
    with contextlib.ExitStack() as resources:
        found = sources.find_with_base(
            source, options.base, options.storage_options if options.base else for_source
        )
        file = sources.use(ALONE, found, lambda file: file)
        resources.callback(file.close)
        name = file.name
        inputs, model = [name], None
        if isinstance(file, NativeFile):
            inputs += (base.name for base in file.bases.files())
        if options.model:
            inputs.append(stores.address(options.model, for_model).name)
            model = _Input(options.model, for_model)
        _check_target(inputs, destination, format, overwrite=overwrite)
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="kerchive-"))
        staged = Path(folder, f"model{format.extension}")
        job = _Conversion(_Input(source, for_source), file, model, staged, format, options)
        checked = job.stage()
        where = SaveTarget(destination.name, lambda: destination, overwrite, format=format)
        nbytes = where.send(staged).nbytes
    return ConvertReport(name, destination.name, format.name, nbytes, checked, tuple(job.notes))


def _check_target(
    inputs: list[str], target: stores.Address, format: Format, *, overwrite: bool
) -> None:
    for name in inputs:
        is_same = name == target.name
        with contextlib.suppress(OSError, ValueError):
            ours, theirs = (Path(os.path.expanduser(n)).resolve() for n in (name, target.name))
            is_same = is_same or ours in theirs.parents or ours.samefile(theirs)
        if is_same:
            raise UsageError(f"{target.name} would replace the input. Give another target.")
    if not overwrite and not format.is_folder:
        with contextlib.suppress(FileNotFoundError):
            target.open().close()
            raise exists_error(target.name)


@dataclass
class _Conversion:
    """Writes the converted file to `staged`, and checks it."""

    source: _Input
    # The source, open.
    file: ModelFile
    # The file with the architecture, if the source has none.
    model: _Input | None
    staged: Path
    format: Format
    options: ConvertOptions
    notes: list[str] = field(default_factory=list)

    def stage(self) -> str:
        """Write the file, and say what was compared."""
        file, is_native = self.file, self.format.name == NATIVE
        if self.model is not None:
            return self._through_keras()
        if (
            isinstance(file, NativeFile)
            and is_native
            and not (self.options.deploy or self.options.into)
        ):
            drops_metadata = file.manifest.metadata is not None and not self.options.keeps_metadata
            is_plain = not (file.manifest.references or self.options.dtype or drops_metadata)
            return self._as_it_is(file) if is_plain else self._rewritten(file)
        if importing.is_architecture_alone(file):
            raise UsageError(f"{file.name} has no weights. Name their file with --weights.")
        if file.has_architecture:
            return self._through_keras()
        takers = [f for f in registry.FORMATS if f.name != NATIVE and not f.is_written_by_keras]
        if self.format not in takers:
            raise UsageError(
                f"{file.name} has no architecture. Name a file that has it, such as its JSON, "
                "with --model, or "
                f"convert to {' or '.join(f.extension or f.name for f in takers)}."
            )
        return self._tensors_alone(file)

    def _write(self, content: Payload) -> None:
        try:
            with self.staged.open("wb") as sink:
                content.write(sink, lambda _: None)
        except KerchiveError:
            raise
        except OSError as error:
            raise StoreError(f"Could not stage the file in TMPDIR: {printable(error)}.") from error

    def _as_it_is(self, file: ModelFile) -> str:
        """Copy the file, as building the model would lose whatever was saved beside it."""
        file.verify()
        self._write(_RawPayload(file))
        verify(self.staged)
        return "It is a copy, and every checksum matches."

    def _tensors_alone(self, file: ModelFile) -> str:
        weights = {path for layer in file.layers() for path in layer.tensors}
        if not weights:
            weights = set(self._wanted(file.snapshot()).manifest.tensors)
            if self.options.deploy:
                weights = {path for path in weights if not path.startswith(paths.OPTIMIZER)}
        kept = tensors.numeric_subset(file.snapshot(), weights)
        left = len(file.manifest.tensors) - len(kept.manifest.tensors)
        checked = self._write_tensors(kept, kept.manifest.tensors)
        if left and not self.options.deploy:
            self.notes.append(f"{left} tensors are not weights, or are text, and are left out.")
        return f"{checked} There is no model to run."

    def _rewritten(self, file: NativeFile) -> str:
        """Write the file again with all its tensors in it, and without building the model."""
        snapshot = self._wanted(file.standalone())
        return self._write_tensors(snapshot, snapshot.manifest.state.variables)

    def _wanted(self, whole: Snapshot) -> Snapshot:
        """A snapshot, without its metadata and the arrays in that if they are to be dropped."""
        if self.options.keeps_metadata:
            return whole
        manifest = msgspec.structs.replace(whole.manifest, metadata=None)
        unused = set(array_paths(whole.manifest.metadata)).difference(manifest.needed_tensors())
        manifest.tensors = {p: info for p, info in manifest.tensors.items() if p not in unused}
        return dataclasses.replace(whole, manifest=manifest)

    def _write_tensors(self, snapshot: Snapshot, weights: Iterable[str]) -> str:
        """Write a snapshot, with `weights` rounded if that is wanted, and read it back."""
        if (dtype := self.options.dtype) is not None:
            snapshot, change = rounding.rounded_snapshot(snapshot, weights, dtype)
            self.notes.append(change.note(dtype))
        self._write(self.format.payload(snapshot))
        with open_archive(self.staged) as written:
            for path in snapshot.manifest.tensors:
                if block_checksums(written.tensors[path]) != block_checksums(snapshot.tensor(path)):
                    raise UnfaithfulError(f"{printable(path)} changed. Nothing was published.")
        return f"Every tensor is the same{' but for rounding' if dtype else ''}."

    def _load(self, source: _Input, into: str | None = None, weights: str | None = None) -> Any:
        return load(
            source.url,
            weights=weights,
            base=self.options.base if source.url != str(self.staged) else None,
            trusted=self.options.trusted,
            run_code=self.options.run_code,
            compile=not self.options.deploy,
            into=into or self.options.into,
            storage_options=source.options or self._options_of_base(source),
        )

    def _options_of_base(self, source: _Input) -> locations.StorageOptions:
        is_needed = self.options.base and source.url != str(self.staged)
        return self.options.storage_options if is_needed else None

    def _original(self) -> Any:
        """A new copy of the source's model."""
        if self.model is None:
            return self._load(self.source)
        options = self.model.options or self.source.options
        return self._load(_Input(self.model.url, options), weights=self.source.url)

    def _beside_the_model(self) -> dict[str, Any]:
        """The arguments of `save` that carry the source's metadata and plain state over."""
        file = self.file
        if not file.is_native:
            return {}
        archive = Archive(file, closes=False)
        has_metadata = self.options.keeps_metadata and file.manifest.metadata is not None
        found: dict[str, Any] = {"metadata": archive.metadata if has_metadata else None}
        if not self.options.deploy:
            found["state"] = archive.state
            if lost := [key for key in file.manifest.state.entries if key not in found["state"]]:
                self.notes.append(f"These are objects, and are left out: {', '.join(lost)}.")
        return found

    def _through_keras(self) -> str:
        model, format, dtype = self._original(), self.format, self.options.dtype
        code = self.options.run_code and format.name == NATIVE
        with warnings.catch_warnings(action="ignore", category=FormatWarning):
            beside = self._beside_the_model()
            if format.name == NATIVE:
                beside["include_optimizer"] = not self.options.deploy
            report = save(model, self.staged, format=format.name, code=code, dtype=dtype, **beside)
        if format.name != NATIVE:
            self.notes += report.notes
        elif dtype is not None:
            self.notes += (note for note in report.notes if note.startswith("Rounded"))
        if format.is_for_serving:
            return comparison.compare_served(model, str(self.staged))
        # One model at a time, as a machine may not hold two.
        generation, expected = frameworks.of(model).name, comparison.Expected(model, dtype)
        del model
        gc.collect()
        buffers.return_free_memory()
        if format.name in (NATIVE, "keras"):
            copy = self._load(_Input(str(self.staged), None), into=generation)
        else:
            copy = self._original()
            restore(copy, self.staged)
        return expected.compare(copy)
