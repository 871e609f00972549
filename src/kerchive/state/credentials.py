"""Tell a credential by its name and its look, so that it is never stored."""

import functools
import json
import re
from typing import Any

from kerchive.snapshot import codec, structs

_SERVICES = (
    "anthropic|aws|azure|comet|gemini|gh|github|gitlab|hf|hub|huggingface|kaggle|mlflow|neptune"
    "|openai|slack|wandb"
)
# Under a name with one of these words, any text is a credential.
_SECRET_WORDS = re.compile(
    r"\b(pass(word|wd|phrase)s?|pwd|secrets?|credentials?|creds|auth|authorization|bearer|jwt"
    r"|cookies?|webhook|dsn|connection string|(db|ftp|smtp|user|admin) pass"
    rf"|(api|access|account|app|client|encryption|license|private|service|signing|ssh"
    rf"|subscription|{_SERVICES}) ?keys?|azure \w+ key"
    rf"|(access|api|auth|refresh|session) ?tokens?|({_SERVICES}) ?token|token ({_SERVICES}))\b"
    r"|^token$"
)
# These words also name a token of a vocabulary or the key of a dict. A text under them is a
# credential if it has so many letters and digits that belong to no word.
_LEAST_NOISE = {"token": 5, "pass": 5, "key": 10}
_WORD = re.compile(r"[A-Z]?(?<![a-z])[a-z]{3,20}+(?![a-z])|(?<![A-Z])[A-Z]{3,20}+(?![a-z])|[\W_]")
# A name that ends in one of these says something about a secret, such as `password_file`.
_ABOUT_A_SECRET = re.compile(
    r"\b(activation|initializer|regularizer|constraint|dtype|shape|loss|layer|column|col|feature"
    r"|field|name|type|mode|method|scheme|format|path|file|dir|env|var)s?$"
)
_SECRET_TEXT = re.compile(
    r"(?i:[a-z][\w+.-]*://([^/\s:@]*:[^/\s@]+@"
    r"|\S*[?&]([\w-]*(token|signature|secret|password)|sig|api[_-]?key)=[^&\s{]))"
    r"|Bearer (?![a-z]+$|\{)\S+$|A[KS]IA[A-Z0-9]{16}$|-----BEGIN [A-Z ]*PRIVATE KEY"
)
_KEY_WITH_PREFIX = re.compile(r"(hf_|sk-|gh[opsur]_|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{16,}")
_MARKED_TOKEN = re.compile(r"[<\[].*[>\]]")


@functools.lru_cache(4096)
def _words_of(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = " ".join(re.findall(r"[a-z]+", spaced.lower()))
    return "" if _ABOUT_A_SECRET.search(words) else words


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether any text under a name is secret: `api_key` or `HF_TOKEN`, but not `pool_token`."""
    return _SECRET_WORDS.search(_words_of(name)) is not None


def is_credential(name: Any, value: Any) -> bool:
    """Whether the attribute, item or variable of this name and value is a credential.

    Only text is, so a layer that is called `token` and a count of `access_tokens` are not.
    """
    if isinstance(value, str) and _is_secret_text(value):
        return True
    if not isinstance(name, str):
        return False
    if is_secret_name(name):
        # These two are also labels, as in `{"auth": ["login", "logout"]}`.
        is_label = _words_of(name) in ("auth", "token") and isinstance(value, list | set)
        return any(not (is_label and text.isalpha()) for text in texts_in(value))
    if not isinstance(value, str) or not value.isascii() or " " in value:
        return False
    limits = [_LEAST_NOISE[word] for word in _words_of(name).split() if word in _LEAST_NOISE]
    return bool(limits and texts_in(value)) and _noise_in(value) >= min(limits)


def _noise_in(text: str) -> int:
    return len(_WORD.sub("", text))


def _is_secret_text(text: str) -> bool:
    """Whether a text is a credential under any name, or is JSON with one in it."""
    if _KEY_WITH_PREFIX.fullmatch(text):
        return _noise_in(text) >= _LEAST_NOISE["key"]
    pending: list[Any] = [parsed(text)] if text.startswith("{") else []
    for data in pending:
        items = list(data.items() if isinstance(data, dict) else enumerate(data))
        if any(is_credential(*item) for item in items):
            return True
        pending += (item for _, item in items if isinstance(item, dict | list))
    return _SECRET_TEXT.match(text) is not None


def parsed(text: str) -> dict[str, Any]:
    """The JSON object that a text holds. Empty for any other text."""
    try:
        return json.loads(text) if text.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}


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
