"""kerchive's errors, as kinds that a handler for Keras's own errors also catches."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from kerchive.display import on_one_line
from kerchive.errors import (
    ClusterError,
    CorruptError,
    FormatError,
    FormatWarning,
    KerchiveError,
    NotFoundError,
    TrustError,
)


class MissingModelError(NotFoundError, ValueError):
    """Keras raises a ValueError for a missing `.keras` file, and an OSError for others."""


class NoModelError(FormatError, OSError, ValueError):
    """Keras raises an OSError or a ValueError for a file that it cannot read."""


class DamagedModelError(CorruptError, NoModelError):
    """The same, for one that was a model's file."""


class UnsafeModelError(TrustError, ValueError, TypeError):
    """Keras raises a ValueError for what `safe_mode` forbids, and a TypeError for a class."""


def is_refusal(error: KerchiveError) -> bool:
    """Whether a load's error is final, so that no other way may be tried."""
    return isinstance(error, TrustError | FormatError | ClusterError)


def as_keras_raises(error: KerchiveError) -> KerchiveError:
    """The error of a load, as the kind that Keras raises for such a file."""
    if isinstance(error, NotFoundError):
        return MissingModelError(str(error))
    if isinstance(error, CorruptError):
        return DamagedModelError(str(error), error.damaged)
    if type(error) is FormatError:
        return NoModelError(str(error))
    if isinstance(error, TrustError):
        advice = "Give trusted= and run_code= to patch_keras. safe_mode=False allows everything."
        return UnsafeModelError(f"{error}\n{advice}", error.trusted, error.run_code)
    return error


@contextlib.contextmanager
def in_place_of(failure: KerchiveError, what: str) -> Iterator[None]:
    """A block in which Keras makes `what`, as kerchive could not. It warns, or raises `failure`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KerchiveError):
            raise
        raise also_like(failure, error) from failure.__cause__
    message = f"{what} is stock Keras's, and has only what that keeps: {on_one_line(failure)}"
    warnings.warn(message, FormatWarning, stacklevel=1)


def also_like(error: KerchiveError, of_keras: BaseException) -> KerchiveError:
    """`error`, as the built-in kind that Keras has raised for the same call too."""
    kind = next(cls for cls in type(of_keras).__mro__ if cls.__module__ == "builtins")
    try:
        both: KerchiveError = _both(type(error), kind)(*error.args)
    except TypeError:
        # Python cannot join every two kinds.
        return error
    vars(both).update(vars(error))
    return both


def _both(ours: type[KerchiveError], kind: type) -> Any:
    def reduce(error: KerchiveError) -> tuple[Any, ...]:
        # A pickle finds a class by its name.
        return ours, error.args, vars(error)

    members = {"__module__": ours.__module__, "__reduce__": reduce, "__str__": Exception.__str__}
    return type(ours.__name__, (ours, kind), members)
