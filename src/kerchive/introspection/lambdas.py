"""A Lambda's bytecode as Keras stores it, and whether it is this Python's, which no file says."""

import base64
import binascii
import dis
import platform
import sys

_CODE, _BYTES, _IS_REFERENCED = ord("c"), ord("s"), 0x80
# From Python 3.11 on, a marshalled code object has five numbers before its instructions.
_INSTRUCTIONS_AT = 1 + 5 * 4


def decoded(text: str) -> bytes:
    """The bytes of a Lambda's text. That is base64, and before Keras 2.1.2 the bytes themselves."""
    # Marshalled code always has a zero byte, and base64 never.
    if "\0" in text:
        return text.encode("raw_unicode_escape")
    try:
        return base64.decodebytes(text.encode("ascii"))
    except (UnicodeError, binascii.Error):
        return b""


def is_this_release(python: str) -> bool:
    """Whether a Python, such as "3.11.7", has the same bytecode as this one."""
    return python.rpartition(".")[0] == platform.python_version().rpartition(".")[0]


def _cache_entries(opcode: int) -> int:
    sizes = dis._inline_cache_entries  # type: ignore[attr-defined]
    return int(sizes.get(dis.opname[opcode], 0) if isinstance(sizes, dict) else sizes[opcode])


def is_of_this_python(raw: bytes) -> bool:
    """Whether marshalled code is for this Python, judged without loading it.

    Each release numbers its instructions anew, or leaves other gaps behind them.
    """
    start = _INSTRUCTIONS_AT + 5
    kinds = [kind & ~_IS_REFERENCED for kind in raw[:1] + raw[_INSTRUCTIONS_AT:][:1]]
    if kinds != [_CODE, _BYTES] or sys.implementation.name != "cpython":
        return False
    opcodes = raw[start:][: int.from_bytes(raw[start - 4 : start], "little") : 2]
    names, index = [], 0
    while index < len(opcodes):
        names.append(dis.opname[opcodes[index]])
        gap = opcodes[index + 1 :][: (entries := _cache_entries(opcodes[index]))]
        if names[-1] == "CACHE" or names[-1].startswith("<") or gap != bytes(entries):
            return False
        index += 1 + entries
    starts = [name for name in names if name not in ("MAKE_CELL", "COPY_FREE_VARS")][:1]
    return starts == ["RESUME"] and any(name.startswith("RETURN_") for name in names)
