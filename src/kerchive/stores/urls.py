"""Take a URL apart. Its path is literal: `#`, `%` and `[` are characters like any other."""

import os
import re
import sys
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from kerchive.display import printable
from kerchive.errors import StoreError, UsageError

DBFS_MOUNT = "/dbfs"

_URL = re.compile(
    r"(?P<chain>(?:\w+::)*)(?P<scheme>[A-Za-z][\w+.-]+)://(?P<authority>[^/]*)(?P<path>.*)",
    re.DOTALL,
)
# Hadoop and Databricks also write these with one slash.
_SHORT = re.compile(r"(file|dbfs|hdfs|viewfs):/(?!/)", re.IGNORECASE)
_ENCODED = re.compile(r"(?:[\w/.~:@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.ASCII)


@dataclass(frozen=True, repr=False)
class Url:
    """A URL's parts. It has no repr, as it may hold credentials."""

    text: str
    scheme: str
    authority: str
    path: str
    # fsspec's "simplecache::s3://...", or "zip://model.h5::s3://...".
    is_chained: bool


def parse(text: str, *, from_path_object: bool = False) -> Url | None:
    """The URL in `text`, or None for a plain path."""
    # pathlib makes "hdfs:/host/path" of "hdfs://host/path", which would name another file.
    if (short := _SHORT.match(text)) and not (from_path_object and short[1] in ("hdfs", "viewfs")):
        text = f"{short[1]}:///{text[short.end() :]}"
    if (found := _URL.fullmatch(text)) is None:
        return None
    is_chained = bool(found["chain"] or re.search(r"::\w+://", text))
    return Url(text, found["scheme"].lower(), found["authority"], found["path"], is_chained)


def file_path(url: Url) -> str:
    """The local path that a file:// URL names."""
    if sys.platform == "win32" and re.match(r"[A-Za-z]:|\\", url.authority):
        # f"file://{path}", with a drive or a share.
        return url.authority + url.path
    if url.authority not in ("", "localhost", ".", "..", "~"):
        raise UsageError(
            f"A file URL with the host {printable(url.authority.rpartition('@')[2])} is not on "
            "this machine. Write an absolute path with three slashes: file:///data/model.h5."
        )
    literal = url.authority.removesuffix("localhost") + url.path
    if sys.platform == "win32":
        literal = re.sub(r"^/(?=[A-Za-z]:)", "", literal)
    # Path.as_uri() escapes, and f"file://{path}" does not.
    if not _ENCODED.fullmatch(literal):
        return literal
    decoded = os.fsdecode(unquote_to_bytes(literal))
    return literal if _existing_depth(literal) > _existing_depth(decoded) else decoded


def _existing_depth(path: str) -> int:
    parts = path.split("/")
    return sum(os.path.lexists("/".join(parts[: n + 1])) for n in range(len(parts)))


def dbfs_path(url: Url) -> str:
    """The local path of a dbfs:/ URL, on a Databricks cluster."""
    path = "/" + (url.authority + url.path).lstrip("/")
    if path.startswith("/Volumes/") and os.path.isdir("/Volumes") and sys.platform == "linux":
        return path
    if not os.path.isdir(DBFS_MOUNT):
        raise StoreError(
            f"dbfs:{printable(path)} needs DBFS mounted at {DBFS_MOUNT}, as on a Databricks "
            'cluster. From elsewhere, pass storage_options={"instance": ..., "token": ...}.'
        )
    return DBFS_MOUNT + path
