"""The checks that `load` and `restore` share."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from kerchive.display import printable
from kerchive.errors import KerchiveError, RebuildError, UsageError
from kerchive.formats.base import ModelFile


def names_in(given: str | Iterable[Any], argument: str) -> tuple[str, ...]:
    """The names in an argument that takes one name, or a list of names or named objects."""
    items = [given] if isinstance(given, str) else given
    if isinstance(items, Iterable):
        names = tuple(getattr(item, "__name__", item) for item in items)
        if all(isinstance(name, str) for name in names):
            return names
    raise UsageError(f"{argument}= takes a list of names, but got {given!r}.")


@contextlib.contextmanager
def explaining_failures(file: ModelFile) -> Iterator[None]:
    """Turn an unforeseen error into a `RebuildError`.

    A `FormatError` would have a run go back to an earlier checkpoint.
    """
    try:
        yield
    except KerchiveError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise RebuildError(
            f"An unforeseen {type(error).__name__} came up with {file.name}: "
            f"{printable(error, 600)}. If the file was edited, use the original."
        ) from error
