"""Put None in the place of each credential in data that is about to be stored."""

import collections
import copy
import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from kerchive.display import printable
from kerchive.snapshot import codec, paths, structs
from kerchive.state.credentials import is_credential, is_secret_name, parsed, texts_in

_CONTAINERS = (dict, list, tuple, collections.deque)
_WORD = re.compile(r"[A-Za-z][a-z]*")
# A mapping of this many words to texts is a vocabulary or a translation table, and no config.
_FEWEST_WORDS = 16
_SHARE_OF_WORDS = 0.8
# A shorter text may be in another by chance.
_SHORTEST_KNOWN, _LONGEST_START = 12, 64


class Redactor:
    """Makes copies of data without their credentials, and remembers what it has left out."""

    def __init__(self, plain: Callable[[Any], Any] = lambda container: container) -> None:
        """`plain` takes a container out of the wrapper that Keras may have put around it."""
        self._plain = plain
        # The texts of each credential, by its path.
        self.withheld: dict[str, list[str | bytes]] = {}
        # The paths among those that may have been an entry of a short table of words.
        self.doubtful: set[str] = set()
        # The credentials that are known to be in the model, and are withheld under any name.
        self._known: set[str] = set()
        self._open: set[int] = set()

    def learn(self, attributes: Mapping[str, Any]) -> None:
        """Note the credentials among an object's attributes, which may have copies elsewhere."""
        finder = Redactor(self._plain)
        for name, value in attributes.items():
            finder.named(name, value, name, in_structs=True)
        single = (texts[0] for texts in finder.withheld.values() if len(texts) == 1)
        self._known.update(t for t in single if isinstance(t, str) and len(t) >= _SHORTEST_KNOWN)

    def gives_away(self, text: str) -> bool:
        """Whether a text has a known credential in it, or the start of a long one."""
        return any(secret[:_LONGEST_START] in text for secret in self._known)

    def named(self, name: Any, value: Any, path: str, *, in_structs: bool = False) -> Any:
        """What to store for an attribute, an item or a variable. `path` ends in its name."""
        if is_credential(name, value) or (isinstance(value, str) and self.gives_away(value)):
            self.withheld[path] = texts_in(value)
            # A config in JSON keeps its other entries, which a constructor needs.
            data = parsed(value) if isinstance(value, str) and not is_secret_name(str(name)) else {}
            public = self.redacted(data, path)
            return None if public is data else json.dumps(public)
        return self.redacted(value, path, in_structs=in_structs)

    def redacted(self, value: Any, path: str, *, in_structs: bool = False) -> Any:
        """A copy of containers without the credentials in them. `value` itself if it has none.

        With `in_structs`, it also goes into dataclasses and namespaces.
        """
        kinds = structs.MUTABLE if in_structs else frozenset()
        if type(value) in codec.ATOMS or id(value) in self._open or not _has_text(value, kinds):
            return value
        self._open.add(id(value))
        try:
            return self._without_credentials(value, path, in_structs)
        finally:
            self._open.discard(id(value))

    def _without_credentials(self, value: Any, path: str, in_structs: bool) -> Any:
        plain = self._plain(value) if isinstance(value, _CONTAINERS) else value
        kind = structs.kind_of(type(plain))
        members: Mapping[Any, Any]
        if kind:
            members = structs.fields_of(plain)
        elif type(plain) in codec.CONTAINERS:
            members = plain.copy() if isinstance(plain, dict) else dict(enumerate(list(plain)))
        else:
            return value  # A subclass is recorded as a plain container, which comes back here.
        is_of_words = not kind and _maps_words_to_texts(members)
        changed = {}
        for name, item in members.items():
            is_entry = is_of_words and _is_word(name)
            if is_entry and len(members) >= _FEWEST_WORDS and not is_credential(None, item):
                continue
            if not isinstance(item, int | float | None):
                where = paths.join(path, paths.escape(str(name)))
                # A bare "key" says what it is by its section, as in `{"wandb": {"key": ...}}`.
                section = f"{path.rpartition('/')[2]} key"
                full = section if name == "key" and is_secret_name(section) else name
                if (new := self.named(full, item, where, in_structs=in_structs)) is not item:
                    changed[name] = new
                    self.doubtful.update([where] if is_entry else [])
        return with_members(plain, changed) if changed else value

    def partial(self, call: functools.partial[Any], path: str) -> functools.partial[Any]:
        """A partial without the credentials among its positional arguments."""
        try:
            names = list(inspect.signature(call.func).parameters)
        except (TypeError, ValueError):
            return call
        pairs = zip(itertools.chain(names, itertools.repeat("args")), call.args, strict=False)
        args = [self.named(name, value, paths.join(path, name)) for name, value in pairs]
        return functools.partial(call.func, *args, **call.keywords)

    def notes(self) -> list[str]:
        """The note for a save's report, if anything was left out."""
        if not self.withheld:
            return []
        names = ", ".join(printable(path) for path in self.withheld)
        return [
            f"Not stored, as they seem to be credentials: {names}. A loaded model has None there, "
            "and restore() keeps the model's own. To store one, give it in metadata= or state=."
        ]


def with_members(value: Any, changed: Mapping[Any, Any]) -> Any:
    """A copy of a container or a struct, with other values for some keys, indices or fields."""
    if isinstance(value, tuple):
        names = getattr(value, "_fields", range(len(value)))
        items = [changed.get(name, item) for name, item in zip(names, value, strict=True)]
        return tuple.__new__(type(value), items)
    made = copy.copy(value)
    for name, item in changed.items():
        if isinstance(made, _CONTAINERS):
            made[name] = item  # type: ignore[index]
        else:
            object.__setattr__(made, name, item)
    return made


def _is_word(key: Any) -> bool:
    return isinstance(key, str) and _WORD.fullmatch(key) is not None


def _maps_words_to_texts(members: Mapping[Any, Any]) -> bool:
    """Whether a mapping looks like a table of translations or synonyms."""
    are_texts = all(isinstance(item, str | list | tuple) for item in members.values())
    is_of_texts = len(members) > 1 and are_texts
    return is_of_texts and sum(map(_is_word, members)) >= _SHARE_OF_WORDS * len(members)


def _has_text(value: Any, struct_kinds: frozenset[str]) -> bool:
    """Whether a container or such a struct has a text in it, at any depth.

    It goes level by level, and so is quick on a replay buffer of millions of numbers.
    """
    level, seen, is_inside = [value], set[int](), False
    while level:
        inner: list[Any] = []
        for cls, sample in dict(zip(map(type, level), level, strict=True)).items():
            if is_inside and isinstance(sample, str | bytes):
                return True
            if not isinstance(sample, _CONTAINERS) and structs.kind_of(cls) not in struct_kinds:
                continue
            group = {id(item): item for item in level if type(item) is cls and id(item) not in seen}
            seen.update(group)
            inner += itertools.chain.from_iterable(map(_values_of, group.values()))
        level, is_inside = inner, True
    return False


def _values_of(container: Any) -> Any:
    if isinstance(container, dict):
        return list(container.values())
    return (
        container if isinstance(container, _CONTAINERS) else structs.fields_of(container).values()
    )
