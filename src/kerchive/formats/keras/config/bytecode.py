"""What a Lambda's bytecode uses."""

import dis
import itertools
import marshal
import types
from collections.abc import Container


def attributes_read(raw: bytes, owners: Container[str]) -> list[str]:
    """The attributes that marshalled code reads from some global names.

    It loads the code, and so needs the caller's consent.
    """
    found: dict[str, None] = {}
    pending = [marshal.loads(raw)]
    while pending:
        code = pending.pop()
        pending += (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        for first, second in itertools.pairwise(dis.get_instructions(code)):
            is_owner = first.opname == "LOAD_GLOBAL" and first.argval in owners
            if is_owner and second.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                found[second.argval] = None
    return list(found)
