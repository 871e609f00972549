"""The options that several commands take."""

import json
import re
from collections.abc import Callable
from typing import Any

import click

from kerchive.errors import UsageError

Storage = dict[str, Any] | None

# Keys and tokens can be all digits.
_CREDENTIAL = re.compile(r"(^|_)(key|secret|token|password|user|username|name|id)$")


def _storage(_context: object, _option: object, pairs: tuple[str, ...]) -> Storage:
    """The options from KEY=VALUE pairs. A value is JSON if it can be, and otherwise text."""
    found = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            # Without the text, which may be a secret.
            raise UsageError("--storage-option takes KEY=VALUE, such as anon=true.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        found[key] = text if _CREDENTIAL.search(key) and not isinstance(value, dict) else value
    return found or None


def base(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--base`."""
    text = "The file that it was saved against, if that is not beside it."
    return click.option("--base", metavar="FILE", help=text)(command)


def opening_up(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that prints a tree `--only` and `--depth`."""
    with_only = click.option(
        "--only",
        multiple=True,
        metavar="GLOB",
        help="Only the layers and tensors whose names match, in full. Repeat it for more.",
    )
    with_depth = click.option(
        "--depth", type=click.IntRange(0), metavar="N", help="Show every row of N levels."
    )
    return with_only(with_depth(command))


def common(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--json` and `--storage-option`."""
    with_storage = click.option(
        "--storage-option",
        "-o",
        "storage",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_storage,
        help="An option for the store's driver. Repeat it for more.",
    )
    with_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
    return with_json(with_storage(command))
