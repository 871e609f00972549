"""What the bytecode of a Lambda that is no formula uses, and its form for Keras 3.

These functions load the code, and so need the caller's consent.
"""

import dis
import itertools
import marshal
import types
from collections.abc import Container

from kerchive.introspection.formulas.stored import OLD_MARK

# The numbers of `+=` and its like follow those of `+` and its like, in the same order.
_FIRST_IN_PLACE = 13
_RESHAPING = {"BUILD_SLICE", "BINARY_SLICE", "reshape", "permute_dimensions", "transpose"}


def for_keras3(raw: bytes) -> bytes:
    """Marshalled code of Keras 2's, marked as such, in which `x += y` leaves the old `x` alone.

    That held for TensorFlow's tensors, and does not for PyTorch's.
    """

    def rewritten(code: types.CodeType) -> types.CodeType:
        steps = bytearray(code.co_code)
        for step in dis.get_instructions(code):
            if step.opname == "BINARY_OP" and step.argrepr.endswith("="):
                steps[step.offset + 1] -= _FIRST_IN_PLACE
        inner = (rewritten(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        return code.replace(co_code=bytes(steps), co_consts=tuple(inner), co_filename=OLD_MARK)

    # Keras stores the code of a lambda, and only the name of any other function.
    return marshal.dumps(rewritten(marshal.loads(raw)).replace(co_name="<lambda>"))


def may_return_its_input(raw: bytes) -> bool:
    """Whether code slices or reshapes, which on JAX may return the very input, with its mask."""
    code = marshal.loads(raw)
    used = {*code.co_names, *(step.opname for step in dis.get_instructions(code))}
    has_slice = any(isinstance(constant, slice) for constant in code.co_consts)
    return (has_slice or bool(used & _RESHAPING)) and "mask" not in code.co_varnames


def attributes_read(raw: bytes, owners: Container[str]) -> list[str]:
    """The attributes that marshalled code reads from some global names."""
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
