"""Every error that kerchive raises on purpose."""

from collections.abc import Sequence

from kerchive.display import printable


class KerchiveError(Exception):
    """The base of every error raised on purpose. Each message gives the cause and the way out.

    Examples:
        >>> try:
        ...     kerchive.load("absent.h5")
        ... except kerchive.KerchiveError as error:
        ...     print(type(error).__name__)
        NotFoundError
    """


class UsageError(KerchiveError, ValueError):
    """An argument is of the wrong kind, or names something that is not there.

    Examples:
        >>> kerchive.save(model, "model.h5", format="gif")
        Traceback (most recent call last):
        kerchive.errors.UsageError: ...
    """


class StoreError(KerchiveError, OSError):
    """The store could not be read or written.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> kerchive.save(model, "model.h5/inside.h5")
        Traceback (most recent call last):
        kerchive.errors.StoreError: ...
    """


class NotFoundError(StoreError, FileNotFoundError):
    """There is no file at the source.

    Examples:
        >>> kerchive.load("absent.h5")
        Traceback (most recent call last):
        kerchive.errors.NotFoundError: ...
    """


class ExistsError(StoreError, FileExistsError):
    """The target exists, and `overwrite=False` was given.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> kerchive.save(model, "model.h5", overwrite=False)
        Traceback (most recent call last):
        kerchive.errors.ExistsError: ...
    """


class ChangedError(StoreError):
    """The file was replaced while it was being read.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> try:
        ...     model = kerchive.load("model.h5")
        ... except kerchive.ChangedError:
        ...     model = kerchive.load("model.h5")  # the new version
    """


class FormatError(KerchiveError):
    """The source is not a file that this release can read.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("model.h5").write_text("<html>Please sign in</html>")
        >>> kerchive.load("model.h5")
        Traceback (most recent call last):
        kerchive.errors.FormatError: ...
    """


class ForeignError(FormatError):
    """The source is HDF5 that kerchive did not write."""


class VersionError(FormatError):
    """The file was written in a newer format version.

    Examples:
        >>> import h5py
        >>> report = kerchive.save(model, "model.h5")
        >>> with h5py.File("model.h5", "r+") as file:
        ...     file["kerchive"].attrs["format_version"] = 99
        >>> kerchive.load("model.h5")
        Traceback (most recent call last):
        kerchive.errors.VersionError: ...
    """


class LimitError(FormatError):
    """The file asks for more than any real model does.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("model.json").write_text('{"class_name": "Sequential", "config": ' + "[" * 600)
        >>> kerchive.load("model.json")
        Traceback (most recent call last):
        kerchive.errors.LimitError: ...
    """


class CorruptError(FormatError):
    """The file is damaged. `damaged` names the tensors or parts.

    Examples:
        >>> import os
        >>> report = kerchive.save(model, "model.h5")
        >>> os.truncate("model.h5", report.nbytes // 2)
        >>> kerchive.verify("model.h5")
        Traceback (most recent call last):
        kerchive.errors.CorruptError: ...
    """

    def __init__(self, message: str, damaged: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.damaged = tuple(damaged)


class UnsavableError(KerchiveError):
    """Something in the model or in `state=` cannot be recorded.

    Examples:
        >>> kerchive.save(model, "model.h5", state={"rows": iter(x)})
        Traceback (most recent call last):
        kerchive.errors.UnsavableError: ...
    """


class TrustError(KerchiveError):
    """The file needs consent. `trusted` and `run_code` are the arguments that give it.

    Examples:
        >>> model.add(keras.layers.Lambda(lambda x: sum(x * n for n in (1, 2))))
        >>> report = kerchive.save(model, "model.h5")
        >>> try:
        ...     kerchive.load("model.h5")
        ... except kerchive.TrustError as error:
        ...     print(error.run_code)
        True
    """

    def __init__(self, message: str, trusted: Sequence[str] = (), run_code: bool = False) -> None:
        super().__init__(message)
        self.trusted = tuple(trusted)
        self.run_code = run_code


class RebuildError(KerchiveError):
    """The stored model cannot be built in this process.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> try:
        ...     model = kerchive.load("model.h5")
        ... except kerchive.RebuildError:
        ...     report = kerchive.restore(model, "model.h5")  # into a model that you built
    """


class MismatchError(KerchiveError):
    """The stored state does not fit the live objects. `problems` maps paths to reasons.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> other = keras.Sequential([keras.Input((4,)), keras.layers.Dense(9, name="body")])
        >>> kerchive.restore(other, "model.h5")
        Traceback (most recent call last):
        kerchive.errors.MismatchError: ...
    """

    def __init__(self, message: str, problems: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.problems = dict(problems or {})


class ClusterError(KerchiveError):
    """Another worker failed, did something else, or did not answer.

    Examples:
        >>> try:
        ...     report = kerchive.save(model, "model.h5", timeout=60)
        ... except kerchive.ClusterError as error:
        ...     print("The last good file is still there.", error)
    """


class TakenOverError(KerchiveError):
    """A later `fit` has taken over the run, so this one may no longer save to it.

    Examples:
        >>> try:
        ...     history = model.fit(x, y, verbose=0, callbacks=[kerchive.Checkpoint("run")])
        ... except kerchive.TakenOverError:
        ...     print("A newer job is training this run.")
    """


class CheckpointWarning(UserWarning):
    """Something that a run went on without, such as a damaged checkpoint.

    Examples:
        To stop at the first failed or damaged checkpoint:

        >>> import warnings
        >>> warnings.simplefilter("error", kerchive.CheckpointWarning)
    """


class FormatWarning(UserWarning):
    """The file cannot hold all of the model, as its format lacks room or a class has changed.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", kerchive.FormatWarning)
        >>> kerchive.save(model, "model.keras", state={"epoch": 3})
        Traceback (most recent call last):
        kerchive.errors.FormatWarning: ...
    """


def missing_loss_error(name: str) -> RebuildError:
    """The error for training a model that was loaded without the loss `name`."""
    return RebuildError(
        f"The model was loaded without its loss, {printable(name)}, which is not one of Keras's. "
        f"Load it with custom_objects={{{printable(ascii(name))}: ...}}, or call "
        "model.compile(model.optimizer, loss), which keeps the optimizer's state."
    )
