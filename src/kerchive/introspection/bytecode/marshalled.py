"""Parse a marshalled function of any Python. `marshal.loads` takes only its own, and may crash."""

import struct
from dataclasses import dataclass
from typing import Any

_MOST_BYTES = 1 << 18
_MOST_DEPTH = 20
# Of 15 bits each.
_MOST_DIGITS = 70
_IS_REFERENCED = 0x80
_UNFINISHED = object()
_SINGLETONS = {"N": None, "F": False, "T": True, ".": ...}
_NUMBERS = {"i": "<i", "I": "<q", "g": "<d"}

_BODY = "steps constants names variables free cells file name #line lines"
# The fields of a code object, by the first Python that had them so. Those with # are bare numbers.
LAYOUTS = {
    (2, 7): f"#positional #locals #stack #flags {_BODY}",
    (3, 5): f"#positional #keywords #locals #stack #flags {_BODY}",
    (3, 8): f"#positional #unnamed #keywords #locals #stack #flags {_BODY}",
    (3, 11): "#positional #unnamed #keywords #stack #flags steps constants names variables kinds "
    "file name qualified #line lines handlers",
}
_IS_FREE = 0x80


class Unreadable(Exception):
    """Bytes are not what some Python would have written. The message says why."""


@dataclass(frozen=True)
class CodeObject:
    """The fields of a function's code that say what it computes."""

    layout: tuple[int, int]
    name: str
    file: str
    flags: int
    # How many parameters it has that may be given by position, and by keyword alone.
    positional: int
    keywords: int
    steps: bytes
    constants: tuple[Any, ...]
    # Globals, attributes and modules.
    names: tuple[str, ...]
    # Parameters, and then other locals.
    variables: tuple[str, ...]
    # What LOAD_DEREF counts through, and those of them that the closure holds.
    cells: tuple[str, ...]
    free: tuple[str, ...]
    has_handlers: bool


def parse(raw: bytes) -> CodeObject:
    """The code object in some bytes. They do not say which layout they have, so each is tried."""
    if len(raw) > _MOST_BYTES:
        raise Unreadable("it is too long")
    for layout in LAYOUTS:
        reader = _Reader(raw, layout)
        try:
            found = reader.value(0)
        except Unreadable:
            continue
        if isinstance(found, CodeObject) and reader.position == len(raw):
            return found
    raise Unreadable("it is not the bytecode of any Python from 2.7 to 3.14")


class _Reader:
    """Reads values one after the other. It makes none that is larger than its bytes."""

    def __init__(self, raw: bytes, layout: tuple[int, int]) -> None:
        self._raw, self._layout = raw, layout
        self._referenced: list[Any] = []
        self.position = 0

    def _take(self, count: int) -> bytes:
        if not 0 <= count <= len(self._raw) - self.position:
            raise Unreadable("it ends early")
        self.position += count
        return self._raw[self.position - count : self.position]

    def _number(self, form: str = "<i") -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def value(self, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise Unreadable("it nests too deeply")
        byte = self._number("B")
        kind, index = chr(byte & ~_IS_REFERENCED), len(self._referenced)
        # Python 2 refers back to its interned texts alone.
        is_referenced = kind == "t" if self._layout < (3,) else byte & _IS_REFERENCED
        if is_referenced:
            self._referenced.append(_UNFINISHED)
        found = self._of_kind(kind, depth + 1)
        if is_referenced:
            self._referenced[index] = found
        return found

    def _of_kind(self, kind: str, depth: int) -> Any:
        if kind in _SINGLETONS:
            return _SINGLETONS[kind]
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == "y":
            return complex(self._number("<d"), self._number("<d"))
        if kind == "l":
            return self._long()
        if kind in "rR":
            return self._reference()
        if kind == ":":
            return slice(*(self.value(depth) for _ in range(3)))
        if kind == "c":
            return self._code(depth)
        count = self._number("B" if kind in "zZ)" else "<i")
        if kind in "()>":
            # A frozen set comes as a list, as hashing its items could take any time.
            items = [self.value(depth) for _ in range(count)]
            return items if kind == ">" else tuple(items)
        if kind == "s" or (kind == "t" and self._layout < (3,)):
            return self._take(count)
        if kind in "tuaAzZ":
            return self._take(count).decode(errors="replace")
        raise Unreadable("it has a value of an unknown kind")

    def _long(self) -> int:
        count = self._number()
        if abs(count) > _MOST_DIGITS:
            raise Unreadable("it has too long a number")
        size: int = sum(self._number("<H") << 15 * place for place in range(abs(count)))
        return -size if count < 0 else size

    def _reference(self) -> Any:
        index = self._number()
        if not 0 <= index < len(self._referenced) or self._referenced[index] is _UNFINISHED:
            raise Unreadable("it refers to a value that it does not have yet")
        return self._referenced[index]

    def _code(self, depth: int) -> CodeObject:
        fields = {
            field.removeprefix("#"): self._number() if field[0] == "#" else self.value(depth)
            for field in LAYOUTS[self._layout].split()
        }
        variables = _names(fields["variables"])
        if "kinds" in fields:
            kinds = zip(variables, _expect(fields["kinds"], bytes), strict=False)
            cells, free = variables, tuple(name for name, kind in kinds if kind & _IS_FREE)
        else:
            free = _names(fields["free"])
            cells = _names(fields["cells"]) + free
        return CodeObject(
            layout=self._layout,
            name=_text(fields["name"]),
            file=_text(fields["file"]),
            flags=fields["flags"],
            positional=fields["positional"],
            keywords=fields.get("keywords", 0),
            steps=_expect(fields["steps"], bytes),
            constants=_expect(fields["constants"], tuple),
            names=_names(fields["names"]),
            variables=variables,
            cells=cells,
            free=free,
            has_handlers=bool(fields.get("handlers")),
        )


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise Unreadable("it has a field of the wrong kind")
    return value


def _text(value: Any) -> str:
    """A text, which Python 2 keeps as bytes. It is cut, as many fields may refer to a long one."""
    short = value[:256] if isinstance(value, bytes | str) else value
    return short.decode("latin-1") if isinstance(short, bytes) else str(_expect(short, str))


def _names(value: Any) -> tuple[str, ...]:
    if len(_expect(value, tuple)) > 500:
        raise Unreadable("it has too many names")
    return tuple(map(_text, value))
