"""Open the same file on every worker, even where only the chief can see it."""

import contextlib
import functools
import tempfile
from collections.abc import Callable

import msgspec

from kerchive import detect
from kerchive.distributed.group import WorkerGroup
from kerchive.errors import KerchiveError
from kerchive.formats.base import ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.stores.local import FileReader

_PIECE_BYTES = 16 << 20


class _Transfer(msgspec.Struct):
    """The chief's file, and the workers that need its bytes."""

    name: str
    size: int
    receivers: list[int]


def open_everywhere(workers: WorkerGroup, open_file: Callable[[], ModelFile | None]) -> ModelFile:
    """The file that the chief opens. A worker that sees none, or another, gets its bytes."""
    with contextlib.ExitStack() as on_failure:
        try:
            file = open_file()
        except KerchiveError:
            if workers.is_chief:
                raise
            file = None
        if file is not None:
            on_failure.callback(file.close)
        if workers.size > 1 and (received := _relay(workers, file)) is not None:
            on_failure.close()
            file = received
        on_failure.pop_all()
    assert file is not None
    return file


def _relay(workers: WorkerGroup, file: ModelFile | None) -> ModelFile | None:
    """Send the chief's file to the workers that lack it. Returns the copy, on those workers."""

    def plan(identities: list[int | None]) -> _Transfer:
        assert file is not None
        receivers = [rank for rank, seen in enumerate(identities) if seen != identities[0]]
        return _Transfer(file.name, file.size, receivers)

    def piece(start: int, _: object) -> bytearray:
        assert file is not None
        return file.raw(start, min(_PIECE_BYTES, file.size - start))

    identity = None if file is None else file.identity
    transfer: _Transfer = workers.exchange(identity, plan, returns=_Transfer)
    if not transfer.receivers:
        return None
    is_receiver = workers.rank in transfer.receivers
    with tempfile.TemporaryFile() as copy:
        for start in range(0, transfer.size, _PIECE_BYTES):
            received = workers.exchange(None, functools.partial(piece, start))
            if is_receiver:
                copy.write(received)
        if not is_receiver:
            return None
        reader = FileReader.of_temporary(copy, transfer.name)
        return detect.open_file(transfer.name, reader)


def open_bases_everywhere(workers: WorkerGroup, file: NativeFile) -> None:
    """Open a file's bases. A worker that cannot, as the chief has, gets their bytes."""
    for number in range(len(file.manifest.bases)):
        file.bases.use(number, open_everywhere(workers, functools.partial(file.bases.open, number)))
