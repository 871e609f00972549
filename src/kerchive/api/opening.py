"""`open` and `verify`, which need no ML framework and run nothing from the file."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from numpy.typing import NDArray

from kerchive.api import sources
from kerchive.api.old_files import OldFile
from kerchive.api.places import Place
from kerchive.api.reports import StockSupport, VerifyReport
from kerchive.archive import Contents
from kerchive.capture.trust import Needs, survey
from kerchive.cluster import ALONE
from kerchive.errors import UsageError, printable
from kerchive.snapshot import paths
from kerchive.snapshot.data import Decoder
from kerchive.snapshot.manifest import TensorInfo, Writer
from kerchive.snapshot.values import Value


class _NoSuchTensor(UsageError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class _Tensors(Mapping[str, NDArray[Any]]):
    def __init__(self, archive: "Archive", file: Contents) -> None:
        # The archive closes the file when it goes, so it must outlive this view.
        self._archive = archive
        self._file = file

    def __getitem__(self, path: str) -> NDArray[Any]:
        if path not in self:
            raise _NoSuchTensor(f"{self._file.name} has no tensor {printable(path)!r}.")
        return self._file.read([path])[0]

    def __contains__(self, path: object) -> bool:
        return path in self._file.manifest.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.manifest.tensors)

    def __len__(self) -> int:
        return len(self._file.manifest.tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._file.name}>"


class Archive:
    """An open file. If a save replaces it, reads give the old version or `ChangedError`."""

    def __init__(self, file: Contents) -> None:
        self._file = file
        self._manifest = file.manifest
        self._close = weakref.finalize(self, file.close)

    @property
    def tensors(self) -> Mapping[str, NDArray[Any]]:
        """The tensors by path. Each is read, and checked, when it is asked for."""
        return _Tensors(self, self._file)

    @property
    def tensor_info(self) -> Mapping[str, TensorInfo]:
        """Each tensor's `dtype`, `shape` and `nbytes`, without reading it."""
        return dict(self._manifest.tensors)

    @property
    def metadata(self) -> Any:
        """What was given as `metadata=`, or an empty dict."""
        return {} if self._manifest.metadata is None else self._decode(self._manifest.metadata)

    @property
    def state(self) -> dict[str, Any]:
        """The entries of `state=` that are plain data."""
        stored = self._manifest.state
        found = {key: paths.join(paths.STATE, paths.escape(key)) for key in stored.entries}
        return {k: self._decode(stored.values[p]) for k, p in found.items() if p in stored.values}

    @property
    def needs_trust(self) -> Needs:
        """What `load` would ask consent for, were nothing registered. False if nothing."""
        if isinstance(self._file, OldFile):
            raise UsageError(
                f"Only Keras can tell its own classes from others in {self._file.name}. Call load: "
                "it lists what needs consent, and builds nothing until that is given."
            )
        return survey(self._manifest)

    @property
    def has_architecture(self) -> bool:
        is_old = isinstance(self._file, OldFile) and self._file.stored.config is not None
        return is_old or self._manifest.architecture is not None

    @property
    def stock_view(self) -> StockSupport:
        """What stock Keras can open: the whole "model", only its "weights", or nothing."""
        has_weights, has_model = self._file.stock_view()
        return "model" if has_model else "weights" if has_weights else None

    @property
    def writer(self) -> Writer:
        """The versions of kerchive, Keras and Python, and the back end, that wrote the file."""
        return self._manifest.writer

    @property
    def step(self) -> int | None:
        """The step, if a run saved the file."""
        return self._manifest.mark.step if self._manifest.mark else None

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that a run saved with the file."""
        return self._manifest.mark.numbers() if self._manifest.mark else {}

    @property
    def format_version(self) -> int:
        """0 for a file that kerchive did not write."""
        return self._manifest.format_version

    def _decode(self, value: Value) -> Any:
        return Decoder(self.tensors.__getitem__).decode(value)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Archive {self._file.name}: {len(self._manifest.tensors)} tensors>"


def open(source: Place, *, storage_options: Mapping[str, Any] | None = None) -> Archive:
    """Open a file to look at its tensors, its metadata and what it needs trust for."""
    return sources.use(ALONE, source, storage_options, Archive)


def verify(source: Place, *, storage_options: Mapping[str, Any] | None = None) -> VerifyReport:
    """Check every checksum in a file or a run. `CorruptError` names all that is damaged."""
    reports: list[VerifyReport] = []

    def check(file: Contents) -> None:
        with contextlib.closing(file):
            file.verify()
            reports.append(VerifyReport(file.name, len(file.manifest.tensors), file.size))

    name = sources.use_each(source, storage_options, check)
    return VerifyReport(name, sum(r.tensors for r in reports), sum(r.nbytes for r in reports))
