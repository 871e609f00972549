"""`open` and its `Archive`, which need no ML framework and run nothing from the file."""

import weakref
from collections.abc import ItemsView, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from numpy.typing import NDArray

from kerchive import display
from kerchive.display import printable, size
from kerchive.distributed import ALONE
from kerchive.errors import UsageError
from kerchive.formats import statistics
from kerchive.formats.base import ModelFile
from kerchive.formats.statistics import TensorStats
from kerchive.loading import sources
from kerchive.locations import PathOrFile
from kerchive.snapshot import paths
from kerchive.snapshot.codec import Decoder
from kerchive.snapshot.manifest import StockSupport, TensorInfo, WriterInfo
from kerchive.snapshot.regions import Region
from kerchive.snapshot.summary import LayerSummary
from kerchive.snapshot.trust_requirements import TrustRequirements
from kerchive.snapshot.values import Value


class _NoSuchTensor(UsageError, KeyError):
    """A missing tensor. It is a `KeyError` too, as a mapping's callers expect."""

    def __str__(self) -> str:
        return str(self.args[0])


def _require_tensor(file: ModelFile, path: str) -> None:
    if path not in file.manifest.tensors:
        raise _NoSuchTensor(f"{file.name} has no tensor {printable(path)!r}.")


class _Items(ItemsView[str, NDArray[Any]]):
    """The items of `_Tensors`, read ahead."""

    _mapping: "_Tensors"

    def __iter__(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return self._mapping.read_ahead()


class _Tensors(Mapping[str, NDArray[Any]]):
    """An archive's tensors as a mapping that reads each when it is asked for."""

    def __init__(self, archive: "Archive", file: ModelFile) -> None:
        # The archive closes the file when it goes, so it must outlive this view.
        self._archive = archive
        self._file = file

    def __getitem__(self, path: str) -> NDArray[Any]:
        _require_tensor(self._file, path)
        return self._file.read([path])[0]

    def items(self) -> ItemsView[str, NDArray[Any]]:
        return _Items(self)

    def read_ahead(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield all items, read several at a time, which takes fewer requests and more threads."""
        for region, array in self._file.snapshot().stream(map(Region, self)):
            yield region.path, array

    def __contains__(self, path: object) -> bool:
        return path in self._file.manifest.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.manifest.tensors)

    def __len__(self) -> int:
        return len(self._file.manifest.tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._file.name}>"


class Archive:
    """An open file. If a save replaces it, reads give the old version or `ChangedError`.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> with kerchive.open("model.h5") as archive:
        ...     archive.tensors["head/kernel"].shape, bool(archive.needs_trust)
        ((6, 2), False)
    """

    def __init__(self, file: ModelFile, *, closes: bool = True) -> None:
        self._file = file
        self._manifest = file.manifest
        self._close = weakref.finalize(self, file.close if closes else lambda: None)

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
        found = {key: paths.of_entry(key) for key in stored.entries}
        return {k: self._decode(stored.values[p]) for k, p in found.items() if p in stored.values}

    @property
    def references(self) -> dict[str, str]:
        """For each tensor whose bytes are in another file, that file's name."""
        names = self._manifest.bases
        return {path: names[found.base] for path, found in self._manifest.references.items()}

    @property
    def needs_trust(self) -> TrustRequirements:
        """What needs consent in a load, if no class is registered. False if nothing does."""
        return self._file.trust_requirements()

    @property
    def name(self) -> str:
        """The file's path or URL, without credentials. For a run, that of its latest checkpoint."""
        return self._file.name

    @property
    def nbytes(self) -> int:
        """The file's size."""
        return self._file.size

    @property
    def format(self) -> str:
        """The format in words: "kerchive", or one of Keras's, or "safetensors"."""
        return self._file.format

    @property
    def layers(self) -> list[LayerSummary]:
        """The model and each layer in it, with its `path`, `cls`, `settings` and `tensors`."""
        return self._file.layers()

    @property
    def optimizers(self) -> dict[str, str]:
        """Each optimizer's class, by path."""
        return self._file.optimizers()

    def stats(self, path: str) -> TensorStats:
        """A tensor's `minimum`, `maximum` and `mean`, and its counts of `nan` and `infinite`."""
        _require_tensor(self._file, path)
        return statistics.stats(self._file, path)

    @property
    def has_architecture(self) -> bool:
        """Whether `load` can build a model from the file. If not, use `restore`."""
        return self._file.has_architecture

    @property
    def stock_view(self) -> StockSupport:
        """What stock Keras can open: the whole "model", only its "weights", or nothing."""
        return self._file.stock_view()

    @property
    def writer(self) -> WriterInfo:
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
        """Close the file, as the end of a `with` block does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Archive {self._file.name}: {len(self._manifest.tensors)} tensors>"

    def _repr_html_(self) -> str:
        infos = self._manifest.tensors
        step = "" if self.step is None else f", step {self.step:,}"
        caption = f"{self.name}: {self.format}, {len(infos):,} tensors, {size(self.nbytes)}{step}"
        rows = ((path, i.shape, i.dtype, size(i.nbytes)) for path, i in infos.items())
        return display.html_table(caption, ("Tensor", "Shape", "dtype", "Size"), rows)


def open(
    source: PathOrFile,
    *,
    base: "PathOrFile | None" = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Archive:
    """Open a file to look at its tensors, its metadata and what it needs trust for.

    `base` is as for `load`. It is needed only to read the tensors that are in it.

    Examples:
        >>> report = kerchive.save(model, "model.h5", metadata={"note": "first try"})
        >>> with kerchive.open("model.h5") as archive:
        ...     archive.metadata
        {'note': 'first try'}
    """
    return sources.use(ALONE, sources.find_with_base(source, base, storage_options), Archive)
