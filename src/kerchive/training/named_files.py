"""The local files that a dataset's texts name, as sizes and a sample of their content."""

import heapq
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kerchive.state import children, digests

# A network file system takes about a millisecond for each.
_MOST_SIZES, _MOST_READ = 4096, 512
_BLOCK_BYTES, _BLOCKS = 16 << 10, 4
_LONGEST_PATH, _MOST_FIELDS = 1024, 32


class Files(NamedTuple):
    """The files that a list of texts names."""

    # A digest in which their order and their common folder have no part.
    content: str
    # The folder that the texts begin with, and the one that they were looked for in.
    prefix: str
    folder: str


def as_path(value: Any) -> str | None:
    """A value as a path, if it is a text that could be one."""
    # Not any `os.PathLike`: that of a cloud's file may download it.
    if not isinstance(value, str | bytes | pathlib.PurePath):
        return None
    text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
    return text if 0 < len(text) < _LONGEST_PATH else None


def columns_of_texts(value: Any) -> Iterator[Sequence[Any]]:
    """The lists of texts in a value: itself, or the fields of its rows, or a table's columns."""
    if as_path(value) is not None:
        yield [value]
    elif digests.is_table(value):
        for _, column in digests.columns_of(value):
            if len(column) and as_path(column.iloc[0]) is not None:
                yield column.to_numpy()
    elif isinstance(value, dict) and value:
        yield from columns_of_texts(list(value))
        yield from columns_of_texts(list(value.values()))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.size:
        yield from columns_of_texts(value.tolist())
    elif isinstance(value, list | tuple) and value:
        if as_path(value[0]) is not None:
            yield value
        elif len(fields := children.of(value[0]).items) <= _MOST_FIELDS:
            for key in (key for key, field in fields.items() if as_path(field) is not None):
                yield [_field(row, key) for row in value]


def _field(row: Any, key: Any) -> Any:
    try:
        return row[key] if isinstance(row, dict | list | tuple) else getattr(row, key)
    except (LookupError, AttributeError, TypeError):
        return None


def of(texts: Sequence[Any], folder: str) -> Files | None:
    """The files that all these texts name in a folder, which may be "". Else None."""
    first = as_path(texts[0]) or ""
    if (folder and os.path.isabs(first)) or not os.path.isfile(os.path.join(folder, first)):
        return None
    paths = [as_path(text) or "" for text in texts]
    common = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
    names = [path.removeprefix(common).lstrip("/\\") for path in paths]
    # Chosen by a hash of their names, so that their order does not matter.
    chosen = heapq.nsmallest(_MOST_SIZES, names, key=digests.hashed)
    try:
        found = [
            (name, _sample(os.path.join(folder, common, name), is_read=number < _MOST_READ))
            for number, name in enumerate(chosen)
        ]
    except (OSError, ValueError):
        return None
    count = f"{len(paths):,} files" if paths[1:] else "a file"
    return Files(f"{count} {digests.hashed(repr(found))}", common, folder)


def _sample(path: str, *, is_read: bool) -> tuple[int, int]:
    """A file's size, and a hash of a few blocks that span it."""
    size, digest = os.path.getsize(path), xxhash.xxh3_64()
    # Opening a pipe could wait for ever.
    if is_read and os.path.isfile(path):
        last = max(0, size - _BLOCK_BYTES)
        with open(path, "rb") as file:
            for start in sorted({last * n // (_BLOCKS - 1) for n in range(_BLOCKS)}):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return size, digest.intdigest()


def without_folders(value: Any, folders: Sequence[str], depth: int = 2) -> Any:
    """A collection as lists, with these folders cut off each of its texts."""
    if (path := as_path(value)) is not None:
        return next((path.removeprefix(f) for f in folders if path.startswith(f)), path)
    if digests.is_table(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        value = np.asarray(value).tolist()
    if not (depth and (items := children.of(value).items)):
        return value
    parts = [*items, *items.values()] if isinstance(value, dict) else items.values()
    return [without_folders(part, folders, depth - 1) for part in parts]
