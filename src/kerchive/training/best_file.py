"""Tell whether the file of `best=` is this run's, and what its score is."""

import contextlib
import warnings

import msgspec

from kerchive import stores
from kerchive.errors import (
    CheckpointWarning,
    CorruptError,
    ExistsError,
    FormatError,
    NotFoundError,
    StoreError,
)
from kerchive.formats.base import Format
from kerchive.runs import hidden_files
from kerchive.saving import target
from kerchive.stores import download
from kerchive.training.progress import BestScore

_MOST_RECORDED = 1000


class BestFile:
    """The file, and the run's record of it. Only the chief has one.

    The record has the digest and the score of each file that the run has set out to commit. So the
    run knows its own file in any format, wherever a kill falls.
    """

    def __init__(
        self, address: stores.Address, format: Format, records: list[stores.Address]
    ) -> None:
        """It writes the first of `records`, and reads all."""
        self._address, self._format, self._records = address, format, records
        # Whether the run has a file there, so that other runs keep away.
        self._is_claimed = False
        # The score of a file that is only presumed to be the run's.
        self._presumed: BestScore | None = None

    def claim(self, stored: BestScore | None, undigested: list[BestScore]) -> BestScore | None:
        """The file's score, or None if there is no usable file. It refuses another run's.

        `stored` is the score in the checkpoint that is resumed. `undigested` are those that
        release 0.1 kept. They cannot prove a file to be the run's, so it is copied before it goes.
        """
        known = self._recorded()
        try:
            digest = target.digest(self._address, self._format)
        except NotFoundError:
            return None
        except FormatError as error:
            # A kill can leave part of the run's own file on a store with no atomic replace.
            if isinstance(error, CorruptError) and (known or undigested):
                return None
            raise self._refusal() from error
        if not digest:
            return None
        own = [score for score in (*reversed(known), stored) if score and score.digest == digest]
        if not own and undigested and not known:
            best = min(undigested, key=BestScore.rank)
            self._presumed, self._is_claimed = msgspec.structs.replace(best, digest=digest), True
            return best
        if not own:
            raise self._refusal()
        if own[0] not in known:
            self._record(own[0])
        self._is_claimed = True
        return own[0]

    def announce(self, score: BestScore) -> None:
        """Record a new file just before its commit."""
        if not self._is_claimed:
            # Another run, which began at the same time, may have written one since.
            self.claim(None, [])
        if self._presumed is not None:
            self._keep_copy(self._presumed.digest)
            self._record(self._presumed)
            self._presumed = None
        self._record(score)
        self._is_claimed = True

    def _keep_copy(self, digest: str) -> None:
        folder, name = self._address.places()[-1]
        copy = folder.child(f"earlier-{digest[:8]}-{name}")
        download.duplicate(self._address, copy)
        warnings.warn(
            f"An earlier release did not record who wrote {self._address.name}. It is being "
            f"replaced, and its model is kept as {copy.name}.",
            CheckpointWarning,
            stacklevel=1,
        )

    def _recorded(self) -> list[BestScore]:
        found = (hidden_files.read(record, list[BestScore]) for record in self._records)
        return [score for scores in found for score in scores or ()]

    def _record(self, score: BestScore) -> None:
        # The next checkpoint has the digest too, so this is not worth losing the model for.
        with contextlib.suppress(StoreError):
            scores = [*(hidden_files.read(self._records[0], list[BestScore]) or ()), score]
            hidden_files.write(self._records[0], scores[-_MOST_RECORDED:], durable=True)

    def _refusal(self) -> ExistsError:
        return ExistsError(
            f"{self._address.name} is there already, and this run did not write it, so best= "
            "could put a worse model over it. Give best= another name, or move or delete the file."
        )
