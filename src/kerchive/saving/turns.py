"""A save by a worker that does not know whether the others make the same call.

Nobody waits for a worker to arrive. Each caller pins its own state on the board, and then, in its
turn, writes the file with the states of all that are saving the same weights there. So the last to
write has them all.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import msgspec
import xxhash

from kerchive.display import on_one_line, printable, size
from kerchive.distributed import ALONE, Apart, gather, own_state
from kerchive.distributed.own_state import OwnState
from kerchive.errors import CheckpointWarning, KerchiveError
from kerchive.saving.target import SaveTarget, Written, digest
from kerchive.state.snapshot import LiveSnapshot
from kerchive.stores import Address
from kerchive.stores.remote import RemoteFile

_ADVICE = "If every worker makes each call, pass cluster=True to patch_keras."


class _Receipt(msgspec.Struct):
    """A file that a worker has committed."""

    digest: str
    nbytes: int
    # The ids of the notes whose state it holds.
    notes: list[str]


class Turn:
    """One worker's turn at writing a file."""

    def __init__(self, worker: Apart, target: SaveTarget) -> None:
        self._worker, self._board, self._target = worker, worker.board, target
        self._name = xxhash.xxh3_64_hexdigest(worker.place.encode(errors="replace"))

    def write_own(self, write: Callable[[], Written]) -> Written:
        """Write a file of another format, which holds one worker's state. The last one stays."""
        where = self._target.destination
        is_one_step = not isinstance(where, RemoteFile) or where.driver.replaces_atomically
        with contextlib.ExitStack() as turn:
            if self._target.format.is_folder or not is_one_step:
                with self._unless_out_of_touch():
                    turn.enter_context(self._board.turn(self._name, self._worker.timeout))
            return write()

    def write_merged(self, live: LiveSnapshot, write: Callable[[], Written]) -> Written:
        """Add the others' states to `live`, and write it, unless another worker has done so."""
        own, subject = own_state.of(live), own_state.shared_digest(live)
        rank, count = self._worker.seat
        fellows, note = {}, None
        with contextlib.ExitStack() as turn:
            with self._unless_out_of_touch():
                note = self._board.pin(self._name, subject, msgspec.msgpack.encode(own))
                turn.enter_context(self._board.turn(self._name, self._worker.timeout))
                if (receipt := self._receipt_for(note.id)) is not None:
                    return Written(receipt.nbytes)
                fellows = self._board.fellows(self._name)
            states, notes = {rank: own}, [note.id] if note else []
            for other, (theirs, content) in fellows.items():
                if own_state.fits(own, state := msgspec.msgpack.decode(content, type=OwnState)):
                    states[other] = state
                    notes.append(theirs.id)
                else:
                    self._warn(
                        f"worker {other}, which has other variables, or differs from this one "
                        f"in more than {size(own_state.MOST_BYTES)}"
                    )
            if len(states) > 1:
                own_state.add(live, states, rank, count)
            else:
                gather.merge_workers(ALONE, live)
            written = write()
            assert written.archive is not None
            receipt = _Receipt(f"{written.archive.identity:016x}", written.nbytes, notes)
            # Without it, the others only write the same file again.
            with contextlib.suppress(Exception):
                self._board.leave(self._name, msgspec.json.encode(receipt))
            return written

    def _receipt_for(self, note: str) -> _Receipt | None:
        """The receipt of the file that this worker sees, if that holds the note already."""
        if (message := self._board.message(self._name)) is None:
            return None
        receipt, where = msgspec.json.decode(message, type=_Receipt), self._target.destination
        assert isinstance(where, Address)
        with contextlib.suppress(KerchiveError):
            if note in receipt.notes and digest(where, self._target.format) == receipt.digest:
                return receipt
        return None

    @contextlib.contextmanager
    def _unless_out_of_touch(self) -> Iterator[None]:
        """Go on alone if the board fails. It ends with the chief, and a worker may outlive that."""
        try:
            yield
        except Exception as error:
            cause = printable(on_one_line(error), 200)
            self._warn(f"the other workers, which cannot be reached ({cause})")

    def _warn(self, whom: str) -> None:
        message = f"{self._target.label} is saved without the own state of {whom}. {_ADVICE}"
        warnings.warn(message, CheckpointWarning, stacklevel=1)
