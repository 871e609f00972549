"""What a file format provides: `Format` recognises, opens and writes; `ModelFile` is open."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from kerchive import busy
from kerchive.display import printable
from kerchive.errors import CorruptError, KerchiveError, UsageError
from kerchive.snapshot import Snapshot, Tensors
from kerchive.snapshot.manifest import Manifest, StockSupport
from kerchive.stores import Address, Reader, download
from kerchive.stores.ranges import PagedStream
from kerchive.stores.upload import Payload

if TYPE_CHECKING:
    from kerchive.snapshot.summary import LayerSummary
    from kerchive.snapshot.trust_requirements import TrustRequirements

NATIVE = "kerchive"
# A whole number of the native format's checksum blocks, whatever the dtype.
PIECE_ELEMENTS = 4 << 20
_HEAD_BYTES = 1024


class StockConfigs(NamedTuple):
    """The parsed JSON from which stock Keras builds a model and compiles it, if there is any."""

    model: Any = None
    training: Any = None
    # False for a `.keras` archive, which another loader of Keras's reads.
    is_classic: bool = True


class ModelFile(Tensors):
    """An open file of any format: a manifest, and its tensors, checked as far as can be."""

    # What errors call the file.
    name: str
    size: int
    manifest: Manifest
    # The format in words.
    format: str
    # What `verify` cannot check in this format.
    unchecked: tuple[str, ...] = ()
    # None if it is not one file, but a folder or a group in another.
    reader: Reader | None = None

    @abstractmethod
    def verify(self) -> None:
        """Check every byte that has a meaning, and raise `CorruptError` for damage."""

    @property
    @abstractmethod
    def identity(self) -> int:
        """A number that is the same for two files only if their manifests and tensors are."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_native(self) -> bool:
        return self.format == NATIVE

    @property
    def has_architecture(self) -> bool:
        return self.manifest.architecture is not None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.manifest, self, self.name)

    def pieces(self, path: str) -> Iterator[NDArray[Any]]:
        """A tensor, flattened, in runs of `PIECE_ELEMENTS`."""
        flat = self.read([path])[0].reshape(-1)
        return (flat[n : n + PIECE_ELEMENTS] for n in range(0, flat.size, PIECE_ELEMENTS))

    def checksums(self, path: str) -> tuple[tuple[int, ...] | None, tuple[int, ...]] | None:
        """A tensor's chunk shape and block checksums, if the file has them as ours do."""
        return None

    def found_whole(self) -> dict[tuple[str, tuple[int, ...] | None], Any]:
        """A place to note the checksums of tensors that were read, by path and shape of chunks.

        Where the format allows, it lasts in this process until the file changes or shows damage.
        """
        return {}

    def layers(self) -> "list[LayerSummary]":
        """The model and each layer in it. Empty if the file has no architecture."""
        from kerchive.snapshot import summary

        return summary.of(self.manifest)

    def optimizers(self) -> dict[str, str]:
        """Each optimizer's class, by path."""
        return {path: info.cls for path, info in self.manifest.state.optimizers.items()}

    def trust_requirements(self) -> "TrustRequirements":
        """What `load` would ask consent for."""
        from kerchive.introspection.consent import survey

        return survey(self.manifest)

    def stock_view(self) -> StockSupport:
        """How much of the file stock Keras can open."""
        return None

    def stock_configs(self) -> StockConfigs:
        """What stock Keras would read, if `stock_view` says that it opens the model."""
        return StockConfigs()

    def has_edited_view(self) -> bool:
        """Whether the part that stock Keras reads no longer says what kerchive wrote."""
        return False

    def raw(self, offset: int, count: int) -> bytearray:
        """The file's own bytes, unchecked, for a worker that cannot see the file."""
        if self.reader is None:
            raise UsageError(f"{self.name} must hold the same archive on every worker.")
        self.reader.read_into(offset, [memoryview(content := bytearray(count))])
        return content


class RawFile:
    """An open file whose format is not known yet."""

    def __init__(
        self, name: str, reader: Reader, sibling: Callable[[str], Address] | None = None
    ) -> None:
        self.name, self.reader = name, reader
        # Finds another file in the same folder. None if this one has no path.
        self.sibling = sibling
        # Keeps the first page, so that a format that reads ranges need not fetch it again.
        self.pages = PagedStream(reader)
        head = memoryview(bytearray(_HEAD_BYTES))
        self.head = head[: self.pages.read_at(0, head)].tobytes()

    @contextlib.contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """The whole file, to be parsed. Any failure in the block is reported as damage."""
        with download.as_local(self.reader, self.name) as stream, reporting_damage(self.name):
            yield stream


class Format(ABC):
    """A file format. `registry.FORMATS` lists them all."""

    # What `format=` calls it.
    name: str
    # A target whose name ends in this gets the format, unless `format=` names another.
    extension: str = ""
    # If so, `frameworks/exporting.py` has Keras write it, and `payload` is not used.
    is_written_by_keras: bool = False
    is_folder: bool = False
    # If so, it holds a graph that only predicts, and that only its own runtime reads.
    is_for_serving: bool = False

    @abstractmethod
    def open(self, file: RawFile) -> ModelFile | None:
        """The file, which now owns `file.reader`. None if its content is of another format."""

    def payload(self, snapshot: Snapshot) -> Payload:
        """The bytes of a new file. Other formats than ours are given the model's weights alone."""
        raise UsageError(f'kerchive reads the format "{self.name}", but does not write it.')


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Turn whatever a parser raises into a `CorruptError`."""
    try:
        with busy.flag():
            yield
    except KerchiveError:
        raise
    except Exception as error:
        cause = printable(error.args[0] if error.args else type(error).__name__, 300)
        raise CorruptError(
            f"{name} is truncated or damaged: {cause}. Use another copy of the file."
        ) from error
