"""Tell a credential by its name, so that it is never stored."""

import functools
import re
from typing import Any

from kerchive.snapshot import codec, structs

# A name with one of these words holds a credential.
_SECRET_WORDS = re.compile(
    r"\b(pass(word|wd|phrase)s?|pwd|secrets?|credentials?|creds|auth|authorization|bearer|jwt"
    r"|cookies?|webhook|dsn|connection string"
    r"|(api|access|account|app|client|encryption|license|private|service|signing|ssh"
    r"|subscription|wandb|comet|openai|aws) ?keys?"
    r"|(access|api|auth|refresh|session) ?tokens?)\b"
)
# Any other name that ends in "token" does too, unless it names a token of a vocabulary.
_VOCABULARY_WORDS = re.compile(
    r"\b(mask|masked|pad|padding|oov|unk|unknown|bos|eos|sos|eot|sep|separator|cls|class|start|end"
    r"|stop|begin|blank|special|sentinel|null|empty|image|newline|space|first|last|next)\b"
)
# A name that ends in one of these says something about a secret, such as `password_file`.
_ABOUT_A_SECRET = re.compile(
    r"\b(activation|initializer|regularizer|constraint|dtype|shape|loss|layer|column|col|feature"
    r"|field|name|type|mode|method|scheme|format|path|file|dir|env|var)s?$"
)
_URL_WITH_PASSWORD = re.compile(r"[a-z][\w+.-]*://[^/\s:@]*:[^/\s@]+@", re.IGNORECASE)
_MARKED_TOKEN = re.compile(r"[<\[].*[>\]]")


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a name is like `api_key`, `HF_TOKEN` or `Authorization`, and unlike `mask_token`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = " ".join(re.findall(r"[a-z]+", spaced.lower()))
    if _SECRET_WORDS.search(words):
        return not _ABOUT_A_SECRET.search(words)
    return f" {words}".endswith(" token") and not _VOCABULARY_WORDS.search(words)


def is_credential(name: Any, value: Any) -> bool:
    """Whether the attribute, item or variable of this name and value is a credential.

    Only text is, so a layer that is called `token` and a count of `access_tokens` are not. A URL
    with a password in it is one under any name.
    """
    if isinstance(value, str) and "@" in value and _URL_WITH_PASSWORD.match(value):
        return True
    return isinstance(name, str) and is_secret_name(name) and bool(texts_in(value))


def texts_in(value: Any) -> list[str | bytes]:
    """The texts in plain data, such as a user's name and password. Empty for any other value."""
    texts, pending, seen = [], [value], set()
    for item in pending:
        if isinstance(item, str | bytes):
            if item and (isinstance(item, bytes) or not _MARKED_TOKEN.fullmatch(item)):
                texts.append(item)
        elif isinstance(item, int | float | None) or id(item) in seen:
            continue
        elif isinstance(item, dict | list | tuple | set | frozenset):
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item
        elif structs.kind_of(type(item)) in structs.MUTABLE and not callable(item):
            seen.add(id(item))
            pending += structs.fields_of(item).values()
        elif type(item) not in codec.ATOMS:
            return []
    return texts
