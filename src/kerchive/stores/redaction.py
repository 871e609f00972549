"""Keep credentials out of names and errors."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from kerchive.display import printable

_SECRET_NAME = re.compile(
    r"key|secret|token|pass|credential|auth|sas|sig|connection_string|header|cookie", re.IGNORECASE
)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "DATABRICKS_")
# A password may hold a slash, but a port is no password.
_USER = re.compile(r"(?<=://)(?:[^/@\s:]*:(?!\d*/)\S*?|[^/\s]*)@(?=[^/@\s]*(?:[/\s]|$))")
_CONTAINER = re.compile(r"(?:abfss?|az|wasbs?)://[^/:@]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_HIDDEN = "***"


def public_name(url: str) -> str:
    """A URL without its user, its password and its query."""
    if url.lower().startswith(("http://", "https://")):
        url = url.partition("?")[0]
    name = url if _CONTAINER.match(url) else _USER.sub("", url)
    return printable(_QUERY.sub("", name), 400)


class Redactor:
    """Removes secrets from a driver's message, which may quote its options or its URL."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        cloud = {name: v for name, v in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
        found = {*_secrets_in(options), *_secrets_in(cloud), url.partition("?")[2]}
        if not _CONTAINER.match(url):
            found.update(user[:-1].partition(":")[2] or user[:-1] for user in _USER.findall(url))
        # Connection strings, signatures and headers are also quoted in part.
        found.update(
            part.partition("=")[2].rstrip("=") or part
            for secret in tuple(found)
            for part in re.split(r"[;&\s]", secret)
            if len(part) > 12 and not re.match(r"\w*(Endpoint|AccountName)", part)
        )
        spellings = {s for secret in found for s in (secret, quote(secret, ""), unquote(secret))}
        self._secrets = sorted((s for s in spellings if len(s) > 3), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        return printable(" ".join(_QUERY.sub("", _USER.sub("", text)).split()), 400)


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret and isinstance(value, str):
        yield value
