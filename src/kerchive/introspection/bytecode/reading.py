"""Read a marshalled function as source, or as much of it as can be read."""

import contextlib
import inspect
import itertools
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from kerchive.introspection.bytecode import instructions, marshalled
from kerchive.introspection.bytecode.following import Follower
from kerchive.introspection.bytecode.instructions import Version
from kerchive.introspection.bytecode.marshalled import CodeObject, Unreadable

_PAUSES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_INSTRUCTIONS = 2_000
_MOST_CHARACTERS = 50_000
# On Windows, Keras turns each backslash in the marshalled bytes into a slash, whatever it meant.
_SLASH, _BACKSLASH = b"/\\"
_MAY_BE_A_LENGTH = re.compile(rb"(?<=[szZ\xf3\xda\xfa])/")


@dataclass(frozen=True)
class Reading:
    """A function's source as its bytecode gives it. Its texts are escaped, as `repr` does it."""

    source: str = ""
    # Why the source is not all of the function. None if it is.
    obstacle: str | None = None
    # The variables whose values the closure holds, in its order.
    free: tuple[str, ...] = ()
    # The earliest Python that may have written it.
    version: Version = (0, 0)
    works_in_place: bool = False
    # How many instructions were followed.
    length: int = 0


def read(raw: bytes) -> Reading:
    """The source of a marshalled function. Any bytes may be given."""
    try:
        code = _parsed(raw)
    except Unreadable as error:
        return Reading(obstacle=str(error))
    # The bytes do not say which Python wrote them, so each is tried, and all that fit must agree.
    versions = instructions.versions_with(code.layout)
    variants = [code]
    if _BACKSLASH not in raw and _SLASH in code.steps and not code.file.startswith("/"):
        variants.append(replace(code, steps=code.steps.replace(b"/", b"\\")))
    found = [_read_as(variant, version) for variant in variants for version in versions]
    whole = [reading for reading in found if reading.obstacle is None]
    if not whole:
        return max(found, key=lambda reading: reading.length)
    if len({reading.source for reading in whole}) > 1:
        return replace(whole[0], obstacle="it can be read in two ways")
    if re.match("[A-Za-z]:/", code.file) and _BACKSLASH not in raw and _is_altered(code.constants):
        return replace(whole[0], obstacle="Keras on Windows may have altered one of its numbers")
    return whole[0]


def _parsed(raw: bytes) -> CodeObject:
    """The code object, also where lengths of 92, which is a backslash, have become slashes."""
    try:
        return marshalled.parse(raw)
    except Unreadable:
        places = [found.start() for found in _MAY_BE_A_LENGTH.finditer(raw[:4000])][:8]
        for first, second in itertools.combinations_with_replacement(places, 2):
            mended = bytearray(raw)
            mended[first] = mended[second] = _BACKSLASH
            with contextlib.suppress(Unreadable):
                return marshalled.parse(bytes(mended))
        raise


def _is_altered(constants: tuple[Any, ...]) -> bool:
    """Whether a number has a slash among the bytes that matter, as 47 has and 92 then had."""
    pending, seen = list(constants), set()
    for value in pending:
        if isinstance(value, tuple | slice) and id(value) not in seen:
            seen.add(id(value))
            pending += value if isinstance(value, tuple) else (value.start, value.stop, value.step)
        elif isinstance(value, int | float) and _SLASH in _leading_bytes(value):
            return True
    return False


def _leading_bytes(number: float) -> bytes:
    """A whole number's bytes, or those of a float that a float32 keeps."""
    return (
        (number % 2**32).to_bytes(4) if isinstance(number, int) else struct.pack(">d", number)[:4]
    )


def _read_as(code: CodeObject, version: Version) -> Reading:
    """The source, supposing that one Python wrote the code."""
    follower, length, obstacle = Follower(code, version), 0, None
    try:
        for instruction in instructions.decode(code, version)[:_MOST_INSTRUCTIONS]:
            follower.take(instruction)
            length += 1
            if follower.has_returned:
                break
        if code.has_handlers or code.flags & _PAUSES:
            obstacle = "it handles errors or is a generator"
        elif not follower.has_returned:
            obstacle = "it is too long"
    except Unreadable as error:
        obstacle = str(error)
    except (IndexError, RecursionError):
        obstacle = "it is damaged"
    try:
        source = follower.writer.source() if obstacle is None else _so_far(follower, code)
    except (Unreadable, RecursionError):
        return Reading(obstacle=obstacle or "it is damaged or nests too deeply")
    if len(source) > _MOST_CHARACTERS:
        source, obstacle = source[:_MOST_CHARACTERS], "it is too long"
    return Reading(source, obstacle, code.free, version, follower.works_in_place, length)


def _so_far(follower: Follower, code: CodeObject) -> str:
    """The statements and the unfinished values that were read, and all the names in the code."""
    follower.writer.finish_early()
    names, pending, seen = dict[str, None](), [code], set[int]()
    for inner in pending:
        if id(inner) not in seen and len(seen) < 50:
            seen.add(id(inner))
            texts = (x[:80] for x in inner.constants[:100] if isinstance(x, str | bytes))
            names |= dict.fromkeys([*filter(str.isidentifier, inner.names), *map(ascii, texts)])
            pending += (x for x in inner.constants[:100] if isinstance(x, CodeObject))
    listed = f" Its names and texts are: {' '.join(names)}" if names else ""
    return f"{follower.writer.source()}\n    ...  # The rest cannot be read.{listed}"
