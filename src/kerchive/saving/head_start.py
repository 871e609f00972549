"""Write a large model's variables to a disk while the rest of its first snapshot is taken.

It is a guess at what the file will hold. The bytes count only if the snapshot then has the same
variables with the same values. Otherwise they are thrown away, and the save is an ordinary one.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from kerchive import threads
from kerchive.formats.native import layout
from kerchive.formats.native.skeleton import Ahead, NoRoom
from kerchive.formats.native.writer import ArchiveWriter, Cursor, blocks
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import buffers, regions
from kerchive.stores import Reader, Writer, linux_io
from kerchive.stores.file_writer import FileWriter
from kerchive.stores.local import LocalFile, filling

if TYPE_CHECKING:
    from kerchive.state.snapshot import LiveSnapshot

# A smaller model is written sooner than a thread would help.
LEAST_BYTES = 64 << 20
# About what a disk takes while a snapshot is taken. Each of these bytes is hashed a second time.
_MOST_BYTES = 384 << 20
# Each write hands the interpreter to this thread and back, which slows the snapshot down.
_WRITE_BYTES = 16 << 20
# The many small variables would take more of the interpreter's time than they save.
_LEAST_VARIABLE_BYTES = 256 << 10
# Room for the records and the manifest, which come first in the file.
_ROOM_BYTES, _ROOM_FOR_EACH_VARIABLE = 128 << 10, 2500
_MOST_ROOM_SHARE = 0.02

# The models that have been saved before, by id. Later snapshots are too quick to gain anything.
_saved = weakref.WeakValueDictionary[int, Any]()


class _Abandoned(Exception):
    """Ends the writing of a file that is not to be committed."""


def begin(
    fw: Framework,
    model: Any,
    file: LocalFile,
    cleanup: contextlib.ExitStack,
    *,
    overwrite: bool,
    durable: bool,
) -> "HeadStart | None":
    """Start to write a model's variables. None if that would gain nothing."""
    if sys.platform != "linux" or fw.variables.has_gpu():
        return None
    if not fw.objects.is_model(model) or id(model) in _saved:
        return None
    _saved[id(model)] = model
    listed = _variables(fw, model)
    chosen, total = {}, 0
    for variable in listed:
        info, key = fw.variables.spec(variable).info(), fw.variables.key(variable)
        if info is None or not _LEAST_VARIABLE_BYTES <= info.nbytes <= _MOST_BYTES - total:
            continue
        if key not in chosen and not fw.variables.is_sharded(variable):
            chosen[key], total = variable, total + info.nbytes
    room = buffers.padded(_ROOM_BYTES + _ROOM_FOR_EACH_VARIABLE * len(listed))
    if total < LEAST_BYTES or room > _MOST_ROOM_SHARE * total:
        return None
    found = HeadStart(fw, list(chosen.values()), file, durable=durable)
    cleanup.callback(found.close)
    found.start(room, total, overwrite=overwrite)
    return found


def _variables(fw: Framework, model: Any) -> list[Any]:
    """The variables that Keras lists for a model and its optimizer."""
    try:
        fw.layers.synchronise(model)
        listed = list(model.weights)
        if fw.objects.role(optimizer := getattr(model, "optimizer", None)) is Role.OPTIMIZER:
            listed += fw.stock.optimizer_weights(optimizer)
    except Exception:
        # Such as a model that is not built. The snapshot will say if that matters.
        return []
    # Keras 2 also lists lookup tables.
    return [found for found in listed if fw.objects.role(found) is Role.VARIABLE]


class HeadStart:
    """A temporary file with the first variables in it, and the `Location` that commits it."""

    def __init__(
        self, fw: Framework, variables: list[Any], file: LocalFile, *, durable: bool
    ) -> None:
        self.name = file.name
        self._fw, self._variables, self._target, self._durable = fw, variables, file, durable
        self._staging = contextlib.ExitStack()
        self._thread = threads.Worker("kerchive-head-start")
        self._is_written = self._is_abandoned = False
        # The checksums of the written blocks, and where in the file they all begin and end.
        self._checksums: list[int] = []
        self._start = self._end = 0

    def start(self, room: int, nbytes: int, *, overwrite: bool) -> None:
        self._start = self._end = room
        staging = self._target.staging(overwrite=overwrite, durable=self._durable)
        self._file = self._staging.enter_context(staging)
        threads.switch_often(self._staging)
        self._thread.submit(functools.partial(self._try_to_write, nbytes))

    def _try_to_write(self, nbytes: int) -> None:
        # If it is more than a mount that writes only in order, the ordinary save will say so.
        with contextlib.suppress(Exception):
            self._write(nbytes)
            self._is_written = True

    def _write(self, nbytes: int) -> None:
        linux_io.reserve(self._file.fileno(), nbytes, self._start)
        for batch in regions.batches(self._blocks(), len, _WRITE_BYTES):
            if self._is_abandoned:
                raise _Abandoned
            start, places, pieces = self._end, [], list[memoryview]()
            for block in batch:
                gap = buffers.padded(self._end) - self._end
                places.append(slice(at := self._end + gap - start, at + len(block)))
                pieces += memoryview(bytes(gap)), block
                self._end += gap + len(block)
            # The file's bytes are hashed, as a variable may change while it is written.
            with linux_io.written(self._file, start, pieces) as stored:
                self._checksums += (layout.checksum(stored[place]) for place in places)
            if self._durable:
                linux_io.start_write_back(self._file.fileno(), start, self._end - start)

    def _blocks(self) -> Iterator[memoryview]:
        for variable in self._variables:
            data = layout.to_bytes(self._fw.variables.read(variable))
            for start in range(0, len(data), layout.BLOCK_BYTES):
                yield data[start : start + layout.BLOCK_BYTES]

    def archive(self, snapshot: "LiveSnapshot") -> ArchiveWriter | None:
        """What completes the file. None if the guess was wrong, and the file has been removed."""
        paths = snapshot.tensors.paths_of(self._variables)
        with contextlib.suppress(NoRoom):
            if paths is not None:
                archive, now = _lay_out_and_hash(snapshot, Ahead(self._start, tuple(paths)))
                self._thread.wait()
                if self._is_written and [*itertools.chain(*now.values())] == self._checksums:
                    archive.has_written(now, range(self._start, self._end))
                    return archive
        self.close()
        return None

    @contextlib.contextmanager
    def publish(self, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        with self._staging:
            self._file.seek(0)
            with filling(self._file, size, durable=durable) as sink:
                yield sink

    def open(self) -> Reader:
        return self._target.open()

    def close(self) -> None:
        """Remove the temporary file, unless `publish` has committed it."""
        self._is_abandoned = True
        try:
            self._thread.wait()
        finally:
            self._thread.close()
            # With an error, as `staging` would otherwise commit.
            self._staging.__exit__(_Abandoned, _Abandoned(), None)


class _Completion(ArchiveWriter):
    """Writes what lies before and behind the variables that the file has already."""

    def has_written(self, checksums: dict[str, list[int]], span: range) -> None:
        self._written, self._span = checksums.keys(), span
        for path, found in checksums.items():
            self.table[self.block_spans[path]] = found

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        self.start(sink, advance).finish(self._span.start)
        cast("FileWriter", sink).skip_to(self._span.stop)
        advance(len(self._span))
        rest = (path for path in self.skeleton.tensor_offsets if path not in self._written)
        self.write_rest(Cursor(sink, advance, self._span.stop), rest)


def _lay_out_and_hash(
    snapshot: "LiveSnapshot", ahead: Ahead
) -> tuple[_Completion, dict[str, list[int]]]:
    """The rest of the file, and the checksums that the tensors ahead of it have now."""
    laid_out: list[_Completion] = []
    checksums: dict[str, list[int]] = {path: [] for path in ahead.paths}
    with contextlib.closing(threads.Worker("kerchive-layout")) as helper:
        helper.submit(lambda: laid_out.append(_Completion(snapshot, ahead=ahead)))
        # On the caller's thread, as a session or a scope of that thread may decide what is read.
        for path, _, block in blocks(snapshot, ahead.paths):
            checksums[path].append(layout.checksum(block))
        helper.wait()
    return laid_out[0], checksums
