"""The instructions in a code object, as each Python numbers them."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kerchive.introspection.bytecode.marshalled import LAYOUTS, CodeObject, Unreadable

Version = tuple[int, int]

_MOST_BYTES = 20_000
# Up to Python 3.5, only the instructions from this number on have an argument, of two bytes.
_FIRST_WITH_ARGUMENT = 90


class Instruction(NamedTuple):
    """One step of a function."""

    name: str
    argument: int


@functools.cache
def _tables() -> dict[Version, dict[int, tuple[str, int]]]:
    """For each Python, each instruction's name and how many empty entries follow it."""
    tables: dict[Version, dict[int, tuple[str, int]]] = {}
    for block in Path(__file__).with_name("opcodes.txt").read_text().split("\n\n")[1:]:
        version, *entries = block.split()
        major, minor = map(int, version.split("."))
        rows = (f"{entry}:0".split(":") for entry in entries)
        tables[major, minor] = {int(row[1]): (row[0], int(row[2])) for row in rows}
    return tables


def versions_with(layout: Version) -> list[Version]:
    """The Pythons whose code objects have a layout."""
    return [v for v in _tables() if max(first for first in LAYOUTS if first <= v) == layout]


def decode(code: CodeObject, version: Version) -> list[Instruction]:
    """The instructions, if that Python could have written them."""
    if len(code.steps) > _MOST_BYTES:
        raise Unreadable("it is too long")
    found, extension = [], 0
    for name, argument in _steps(code.steps, version):
        if name == "EXTENDED_ARG":
            extension = (extension | argument) << 8 & 0xFFFFFFFF
        else:
            found.append(Instruction(name, extension | argument))
            extension = 0
    if version >= (3, 11) and not any(step.name == "RESUME" for step in found):
        raise Unreadable("it has no start")
    return found


def _steps(raw: bytes, version: Version) -> Iterator[tuple[str, int]]:
    table, position = _tables()[version], 0
    while position < len(raw):
        number = raw[position]
        if number not in table:
            raise Unreadable("it has an unknown instruction")
        name, gaps = table[number]
        width = 1 if version >= (3, 6) else 2 * (number >= _FIRST_WITH_ARGUMENT)
        argument = raw[position + 1 : position + 1 + width]
        position += 1 + width + 2 * gaps
        if position > len(raw) or any(raw[position - 2 * gaps : position]):
            raise Unreadable("it has an instruction of another length")
        yield name, int.from_bytes(argument, "little")
