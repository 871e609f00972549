"""Write a large model's variables to a disk while the rest of its first snapshot is taken.

It is a guess at what the file will hold. The bytes count only if the snapshot then has the same
variables with the same values. Otherwise they are thrown away, and the save is an ordinary one.
"""

import contextlib
import functools
import math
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
from kerchive.snapshot import buffers, dtypes
from kerchive.stores import Reader, Writer
from kerchive.stores.file_writer import FileWriter, writing
from kerchive.stores.local import LocalFile, filling

if TYPE_CHECKING:
    from kerchive.state.snapshot import LiveSnapshot

# A smaller model is written sooner than a thread would help.
LEAST_BYTES = 64 << 20
# About what a disk takes while a snapshot is taken. Each of these bytes is hashed a second time.
_MOST_BYTES = 256 << 20
# Room for the records and the manifest, which come first in the file.
_ROOM_BYTES, _ROOM_FOR_EACH_VARIABLE = 128 << 10, 2500
_MOST_ROOM_SHARE = 0.02
# By default the thread would wait 5 ms for the interpreter, after each copy, hash and write.
_SWITCH_SECONDS = 1e-4

# The models that have had a head start, by id. Later snapshots are too quick to gain from one.
_started = weakref.WeakValueDictionary[int, Any]()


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
    if fw.variables.has_gpu() or not fw.objects.is_model(model) or id(model) in _started:
        return None
    listed = _variables(fw, model)
    chosen, total = {}, 0
    for variable in listed:
        dtype, shape = fw.variables.spec(variable)
        if shape and None not in shape and dtype in dtypes.NUMERIC:
            nbytes = math.prod(cast("tuple[int, ...]", shape)) * dtypes.ITEM_BYTES[dtype]
            key = fw.variables.key(variable)
            if 0 < nbytes <= _MOST_BYTES - total and key not in chosen:
                chosen[key], total = variable, total + nbytes
    room = buffers.padded(_ROOM_BYTES + _ROOM_FOR_EACH_VARIABLE * len(listed))
    if total < LEAST_BYTES or room > _MOST_ROOM_SHARE * total:
        return None
    if any(map(fw.variables.is_sharded, chosen.values())):
        return None
    _started[id(model)] = model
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
        # The checksums of each variable's blocks, and where in the file they all begin and end.
        self._checksums: list[list[int]] = []
        self._start = self._end = 0

    def start(self, room: int, nbytes: int, *, overwrite: bool) -> None:
        self._start = self._end = room
        staging = self._target.staging(overwrite=overwrite, durable=self._durable)
        self._file = self._staging.enter_context(staging)
        if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            self._staging.callback(sys.setswitchinterval, interval)
            sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread.submit(functools.partial(self._try_to_write, nbytes))

    def _try_to_write(self, nbytes: int) -> None:
        # If it is more than a mount that writes only in order, the ordinary save will say so.
        with contextlib.suppress(Exception):
            self._write(nbytes)
            self._is_written = True

    def _write(self, nbytes: int) -> None:
        self._file.seek(self._start)
        with writing(self._file, nbytes, durable=self._durable) as sink:
            cursor = Cursor(sink, lambda _: None, self._start)
            for variable in self._variables:
                data = layout.to_bytes(self._fw.variables.read(variable))
                offset, found = buffers.padded(self._end), []
                for start in range(0, len(data), layout.BLOCK_BYTES):
                    if self._is_abandoned:
                        raise _Abandoned
                    block = data[start : start + layout.BLOCK_BYTES]
                    found.append(layout.checksum(cursor.write_block(offset + start, block)))
                self._checksums.append(found)
                self._end = offset + len(data)
            cursor.finish(self._end)

    def archive(self, snapshot: "LiveSnapshot") -> ArchiveWriter | None:
        """What completes the file. None if the guess was wrong, and the file has been removed."""
        paths = snapshot.tensors.paths_of(self._variables)
        with contextlib.suppress(NoRoom):
            if paths is not None:
                archive = _Completion(snapshot, ahead=Ahead(self._start, tuple(paths)))
                now: dict[str, list[int]] = {path: [] for path in paths}
                for path, _, block in blocks(snapshot, paths):
                    now[path].append(layout.checksum(block))
                self._thread.wait()
                if self._is_written and list(now.values()) == self._checksums:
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
