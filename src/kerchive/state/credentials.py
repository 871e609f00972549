"""Tell a credential by its name, so that it is never stored."""

import functools
import re
from typing import Any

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
_MARKED_TOKEN = re.compile(r"[<\[].*[>\]]")


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a name is like `api_key`, `HF_TOKEN` or `Authorization`, and unlike `mask_token`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = " ".join(re.findall(r"[a-z]+", spaced.lower()))
    if _SECRET_WORDS.search(words):
        return True
    return f" {words}".endswith(" token") and not _VOCABULARY_WORDS.search(words)


def is_credential(name: Any, value: Any) -> bool:
    """Whether the attribute, item or variable of this name and value is a credential.

    Only text is, so a layer that is called `token` and a count of `access_tokens` are not.
    """
    return isinstance(name, str) and is_secret_name(name) and _has_secret_text(value)


def _has_secret_text(value: Any) -> bool:
    """Whether it is a text, or a container that has one, such as a user's name and password."""
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    texts = (item for item in items if isinstance(item, str | bytes) and item)
    return any(isinstance(text, bytes) or not _MARKED_TOKEN.fullmatch(text) for text in texts)
