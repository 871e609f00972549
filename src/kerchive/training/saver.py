"""Write the checkpoints of one `fit`, and decide which failures end it."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from kerchive import background
from kerchive.errors import (
    CheckpointWarning,
    ClusterError,
    KerchiveError,
    TakenOverError,
    UnsavableError,
)
from kerchive.reports import SaveReport
from kerchive.runs.directory import Entry
from kerchive.saving.request import SaveRequest
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.training import progress
from kerchive.training.loops import schema
from kerchive.training.progress import Progress
from kerchive.training.settings import CheckpointSettings


def _is_transient(error: BaseException) -> bool:
    """Whether a later save may succeed where this one has failed."""
    return isinstance(error, KerchiveError) and not isinstance(error, TakenOverError | ClusterError)


class _Pending(NamedTuple):
    """A write whose end the callbacks have not been told of."""

    write: background.Write[SaveReport]
    mark: CheckpointInfo


class Saver:
    """Saves the checkpoints of one `fit`, and counts their failures.

    On several workers, all see the same failures, but in the background not at the same time.
    """

    def __init__(
        self,
        settings: CheckpointSettings,
        model: Any,
        callbacks: list[Any],
        check_owner: Callable[[], None],
    ) -> None:
        self._settings, self._run, self._model = settings, settings.run, model
        self._told = [callback for callback in callbacks if hasattr(callback, "on_checkpoint")]
        self._check_owner = check_owner
        self.has_architecture = settings.architecture
        self._writing: list[_Pending] = []
        self._failures = 0
        # The step of the latest save that has begun, or of the checkpoint that was resumed.
        self.step = 0
        # The failure of the latest save that has ended, if it failed.
        self.error: BaseException | None = None

    def request(self, entries: dict[str, Any], mark: CheckpointInfo | None) -> SaveRequest:
        """The model and the user's `state=`, with `entries` of our own."""
        settings = self._settings
        return SaveRequest(
            self._model,
            dict(settings.state) | entries,
            metadata=settings.metadata,
            code=settings.code,
            architecture=self.has_architecture,
            mark=mark,
            without_architecture=self._leave_architecture_out,
        )

    def _leave_architecture_out(self, error: UnsavableError) -> None:
        self.has_architecture = False
        warnings.warn(
            "Checkpoints will hold the state without the architecture: they resume and restore, "
            f"but do not load. {error}",
            CheckpointWarning,
            stacklevel=1,
        )

    def save(
        self,
        stored: Progress,
        entries: dict[str, Any],
        mark: CheckpointInfo,
        *,
        prunes: bool = True,
        is_final: bool = False,
    ) -> None:
        """Start a write. Its failure is a warning for now, and `raise_if_fatal` sees to more."""
        self.step = mark.step
        try:
            write = self._run.publish(
                self.request({progress.KEY: schema.as_data(stored), **entries}, mark),
                in_background=self._settings.background,
                prunes=prunes,
                check_owner=self._check_owner,
                on_failure=lambda error: self._warn(mark.step, error),
                is_final=is_final,
            )
        except KerchiveError as error:
            self._count(error)
            self._warn(mark.step, error)
            return
        self._writing.append(_Pending(write, mark))
        self.is_writing()

    def _warn(self, step: int, error: BaseException) -> None:
        if _is_transient(error):
            warnings.warn(
                f"The checkpoint of step {step} failed. Training goes on, unless it is the last or "
                f"{self._settings.max_failures} fail in a row. {error}",
                CheckpointWarning,
                stacklevel=1,
            )

    def _count(self, error: BaseException) -> None:
        self._failures, self.error = self._failures + 1, error

    def is_writing(self) -> bool:
        """Whether a write is under way. It first tells the callbacks of those that have ended."""
        while self._writing and self._writing[0].write.done():
            write, mark = self._writing.pop(0)
            if (error := write.exception()) is not None:
                self._count(error)
                continue
            self._failures, self.error = 0, None
            name = self._run.template.name(mark.step, mark.epoch, mark.numbers())
            saved = self._run.directory.describe(Entry(name, mark, write.result().nbytes))
            for callback in self._told:
                callback.on_checkpoint(saved)
        return bool(self._writing)

    def tell_no_one(self) -> None:
        """Tell the callbacks of no more checkpoints. They expect that on the training thread."""
        self._told = []

    def wait(self) -> None:
        for write, _ in self._writing:
            write.exception()
        self.is_writing()

    def raise_if_fatal(self) -> None:
        """Raise the latest failure if no later save can succeed, or too many have failed."""
        if self.error is None:
            return
        if not _is_transient(self.error):
            raise self.error
        if self._failures >= self._settings.max_failures:
            self.error.add_note(f"{self._failures} checkpoints in a row have failed.")
            raise self.error

    def finish(self) -> None:
        """Wait for the last save, and raise its failure."""
        self.wait()
        if self.error is not None:
            raise self.error

    def last_failure(self) -> BaseException | None:
        """Wait for the write under way, and tell no callback of it."""
        last = self._writing[-1:]
        return last[0].write.exception() if last else None
