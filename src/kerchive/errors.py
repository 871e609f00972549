"""Every error that kerchive raises on purpose."""

from collections.abc import Sequence

from kerchive.display import printable


class KerchiveError(Exception):
    """The base of every error raised on purpose."""


class UsageError(KerchiveError, ValueError):
    """An argument is of the wrong kind, or names something that is not there."""


class StoreError(KerchiveError, OSError):
    """The store could not be read or written."""


class NotFoundError(StoreError, FileNotFoundError):
    """There is no file at the source."""


class ExistsError(StoreError, FileExistsError):
    """The target exists, and `overwrite=False` was given."""


class ChangedError(StoreError):
    """The file was replaced while it was being read."""


class FormatError(KerchiveError):
    """The source is not a file that this release can read."""


class ForeignError(FormatError):
    """The source is HDF5 that kerchive did not write."""


class VersionError(FormatError):
    """The file was written in a newer format version."""


class LimitError(FormatError):
    """The file asks for more than any real model does."""


class CorruptError(FormatError):
    """The file is damaged. `damaged` names the tensors or parts."""

    def __init__(self, message: str, damaged: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.damaged = tuple(damaged)


class UnsavableError(KerchiveError):
    """Something in the model or in `state=` cannot be recorded."""


class TrustError(KerchiveError):
    """The file needs consent. `trusted` and `run_code` are the arguments that give it."""

    def __init__(self, message: str, trusted: Sequence[str] = (), run_code: bool = False) -> None:
        super().__init__(message)
        self.trusted = tuple(trusted)
        self.run_code = run_code


class RebuildError(KerchiveError):
    """The stored model cannot be built in this process."""


class MismatchError(KerchiveError):
    """The stored state does not fit the live objects. `problems` maps paths to reasons."""

    def __init__(self, message: str, problems: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.problems = dict(problems or {})


class ClusterError(KerchiveError):
    """Another worker failed, did something else, or did not answer."""


class TakenOverError(KerchiveError):
    """A later `fit` has taken over the run, so this one may no longer save to it."""


class CheckpointWarning(UserWarning):
    """Something that a run went on without, such as a damaged checkpoint."""


class FormatWarning(UserWarning):
    """The file cannot hold all of the model, as its format lacks room or a class has changed."""


def missing_loss_error(name: str) -> RebuildError:
    """The error for training a model that was loaded without the loss `name`."""
    return RebuildError(
        f"The model was loaded without its loss, {printable(name)}, which is not one of Keras's. "
        f"Load it with custom_objects={{{printable(ascii(name))}: ...}}, or call "
        "model.compile(model.optimizer, loss), which keeps the optimizer's state."
    )
