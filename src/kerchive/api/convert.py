"""Write a file in another format, and publish it only once it has proved to be the same model."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive import frameworks, locations, stores
from kerchive.api import open
from kerchive.api.load import load, restore
from kerchive.api.save import save
from kerchive.display import printable, size
from kerchive.distributed import ALONE
from kerchive.errors import FormatWarning, KerchiveError, StoreError, UsageError
from kerchive.formats import registry, safetensors
from kerchive.formats.keras import file as old_files
from kerchive.formats.native import ModelFile
from kerchive.formats.saved_model import publish_staged
from kerchive.frameworks import sample_run
from kerchive.runs import sources
from kerchive.snapshot import paths
from kerchive.stores.base import exists_error

# Of the largest output. Another runtime, or merged LoRA adapters, round in another order.
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 3e-2


class UnfaithfulError(KerchiveError):
    """The converted model is not the same as its source."""


@dataclass(frozen=True)
class ConvertOptions:
    format: str | None
    deploy: bool
    trusted: tuple[str, ...]
    run_code: bool
    into: str | None
    # The file with the architecture, for a source that has none.
    model: str | None
    storage_options: Mapping[str, Any] | None


@dataclass(frozen=True)
class ConvertReport:
    source: str
    target: str
    format: str
    nbytes: int
    checked: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return f"Wrote {self.target} ({self.format}, {size(self.nbytes)}). {self.checked}"


@dataclass(frozen=True)
class _Source:
    url: str
    options: locations.StorageOptions
    # None for a SavedModel.
    file: ModelFile | None


def convert(source: str, target: str, terms: ConvertOptions, *, overwrite: bool) -> ConvertReport:
    format = registry.format_for(terms.format, locations.label(target))
    for_source, for_target, for_model = (
        terms.storage_options if takes else None
        for takes in sources.taking_options(source, target, terms.model or source)
    )
    destination = stores.address(target, for_target)
    with contextlib.ExitStack() as resources:
        file = None
        with contextlib.suppress(old_files.SavedModelFound):
            file = sources.use(ALONE, source, for_source, lambda file: file)
            resources.callback(file.close)
        name = file.name if file else locations.label(source)
        inputs = [name, *([stores.address(terms.model, for_model).name] if terms.model else ())]
        _check_target(inputs, destination, format, overwrite=overwrite)
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="kerchive-"))
        staged = Path(folder, f"model{registry.ENDINGS.get(format, '')}")
        job = _Conversion(_Source(source, for_source, file), staged, format, terms, for_model)
        checked = job.stage()
        nbytes = _publish(staged, destination, overwrite=overwrite)
    return ConvertReport(name, destination.name, format, nbytes, checked, tuple(job.notes))


def _check_target(
    inputs: list[str], target: stores.Address, format: str, *, overwrite: bool
) -> None:
    for name in inputs:
        is_same = name == target.name
        with contextlib.suppress(OSError, ValueError):
            ours, theirs = (Path(os.path.expanduser(n)).resolve() for n in (name, target.name))
            is_same = is_same or ours in theirs.parents or ours.samefile(theirs)
        if is_same:
            raise UsageError(f"{target.name} would replace the input. Give another target.")
    if not overwrite and format != "saved_model":
        with contextlib.suppress(FileNotFoundError):
            target.open().close()
            raise exists_error(target.name)


def _publish(staged: Path, target: stores.Address, *, overwrite: bool) -> int:
    send = functools.partial(locations.send, durable=True, quiet=False, on_progress=lambda: None)
    return publish_staged(staged, target, send, overwrite=overwrite)


class _Conversion:
    def __init__(
        self,
        source: _Source,
        staged: Path,
        format: str,
        terms: ConvertOptions,
        for_model: locations.StorageOptions,
    ) -> None:
        self._source, self._staged, self._format, self._terms = source, staged, format, terms
        self._for_model = for_model
        self.notes: list[str] = []

    def stage(self) -> str:
        """Returns what was compared."""
        file, terms = self._source.file, self._terms
        if file is None or terms.model:
            return self._through_keras()
        if file.is_ours and self._format == file.format and not (terms.deploy or terms.into):
            return self._as_it_is(file)
        if open.Archive(file, closes=False).has_architecture:
            return self._through_keras()
        if self._format != "safetensors":
            raise UsageError(
                f"{file.name} has no architecture. Name a file that has it with --model, or "
                "convert to .safetensors."
            )
        return self._tensors_alone(file)

    def _write(self, content: locations.Payload) -> None:
        try:
            with self._staged.open("wb") as sink:
                content.write(sink, lambda _: None)
        except KerchiveError:
            raise
        except OSError as error:
            raise StoreError(f"Could not stage the file in TMPDIR: {printable(error)}.") from error

    def _as_it_is(self, file: ModelFile) -> str:
        """Building the model would lose whatever was saved beside it."""
        file.verify()
        self._write(safetensors.Raw(file))
        open.verify(self._staged)
        return "It is a copy, and every checksum matches."

    def _tensors_alone(self, file: ModelFile) -> str:
        weights = {path for layer in file.outline() for path in layer.tensors}
        weights = weights or {
            path
            for path in file.manifest.tensors
            if not (self._terms.deploy and path.startswith(paths.OPTIMIZER))
        }
        self._write(safetensors.Safetensors(file.snapshot(), weights))
        with open.open(self._staged) as written:
            for path, array in written.tensors.items():
                if array.tobytes() != file.read([path])[0].tobytes():
                    raise UnfaithfulError(f"{printable(path)} changed. Nothing was published.")
            if (
                left := len(file.manifest.tensors) - len(written.tensors)
            ) and not self._terms.deploy:
                self.notes.append(f"{left} tensors are not weights, or are text, and are left out.")
        return "Every tensor is the same. There is no model to run."

    def _load(
        self, source: Any, options: locations.StorageOptions = None, into: str | None = None
    ) -> Any:
        terms = self._terms
        return load(
            source,
            trusted=terms.trusted,
            run_code=terms.run_code,
            compile=not terms.deploy,
            into=into or terms.into,
            storage_options=options,
        )

    def _original(self) -> Any:
        source = self._source
        if not self._terms.model:
            return self._load(source.url, source.options)
        model = self._load(self._terms.model, self._for_model)
        restore(model, source.url, storage_options=source.options)
        return model

    def _beside_the_model(self) -> dict[str, Any]:
        file = self._source.file
        if file is None or not file.is_ours:
            return {}
        archive = open.Archive(file, closes=False)
        found: dict[str, Any] = {"metadata": archive.metadata if file.manifest.metadata else None}
        if not self._terms.deploy:
            found["state"] = archive.state
            if lost := [key for key in file.manifest.state.entries if key not in found["state"]]:
                self.notes.append(f"These are objects, and are left out: {', '.join(lost)}.")
        return found

    def _through_keras(self) -> str:
        model = self._original()
        fw, code = frameworks.of(model), self._terms.run_code and self._format == "kerchive"
        with warnings.catch_warnings(action="ignore", category=FormatWarning):
            beside = self._beside_the_model()
            report = save(model, self._staged, format=self._format, code=code, **beside)
        self.notes += report.notes if self._format != "kerchive" else ()
        copy = None
        if self._format in ("kerchive", "keras"):
            copy = self._load(self._staged, into=fw.name)
        elif self._format != "saved_model":
            restore(copy := self._original(), self._staged)
        is_weighed = copy is not None and len(copy.weights) == len(model.weights)
        if copy is not None and is_weighed:
            ours, theirs = ([*map(frameworks.as_numpy, m.weights)] for m in (model, copy))
            _require_close(ours, theirs, "weights")
        weighed = "Its weights are the same. " * is_weighed
        if (found := sample_run.first_run(fw, model)) is None:
            return f"{weighed}Outputs were not compared: the model does not say what it takes."
        inputs, expected = found
        if _gap(expected, sample_run.outputs(fw, model, inputs)) != 0:
            return f"{weighed}Outputs were not compared: they change from call to call."
        if copy is None:
            actual = sample_run.served(fw, str(self._staged), inputs)
        else:
            actual = sample_run.outputs(fw, copy, inputs)
        gap = _require_close(expected, actual, "outputs")
        return f"Its outputs {f'differ by at most {gap:.1g}' if gap else 'are the same'}."


@np.errstate(all="ignore")
def _gap(expected: list[Any], actual: list[Any]) -> float:
    """The largest difference, as a share of the largest value. Infinite if they are unlike."""
    gap = 0.0 if len(expected) == len(actual) else np.inf
    for first, second in zip(map(np.asarray, expected), map(np.asarray, actual), strict=False):
        if first.shape != second.shape or first.dtype.kind in "OSU":
            gap = gap if np.array_equal(first, second) else np.inf
        elif first.tobytes() != second.tobytes():
            wide: list[NDArray[Any]] = [array.astype(np.complex128) for array in (first, second)]
            differs = (wide[0] != wide[1]) & ~(np.isnan(wide[0]) & np.isnan(wide[1]))
            scale = np.abs(wide[0][np.isfinite(wide[0])]).max(initial=1e-30)
            found = np.abs(wide[0] - wide[1])[differs].max(initial=0) / scale
            gap = max(gap, float(np.nan_to_num(found, nan=np.inf)))
    return gap


def _require_close(expected: list[Any], actual: list[Any], what: str) -> float:
    is_coarse = any(np.asarray(array).itemsize == 2 for array in expected)
    if (gap := _gap(expected, actual)) > (_TOLERANCE_OF_16_BITS if is_coarse else _TOLERANCE):
        raise UnfaithfulError(
            f"Loaded again, the result has other {what} than the source: they differ by "
            f"{gap:.2g} of their size. Nothing was published. Convert to a kerchive .h5 instead."
        )
    return gap
