"""The table of settings, `{path: text}`, and the one way in which two tables are compared.

A setting is what a script chose and a restore does not set, such as a layer's activation. A nested
object has its class at its own path, and its settings below: `dense/kernel_regularizer/l2`.
"""

import math
import re
from collections.abc import Mapping
from typing import TypeAlias

Table: TypeAlias = dict[str, str]

_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)(?![\w.])")
# A little more than float32's rounding, which one side may have been through.
_TOLERANCE = 2e-7


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The old and the new text of each setting that differs, by path, in the order of `new`.

    A path that only one table has is no difference, as releases of Keras add and drop settings.
    """
    return {
        path: (old[path], text)
        for path, text in new.items()
        if old.get(path, text) != text and not is_same(old[path], text)
    }


def is_same(old: str, new: str) -> bool:
    """Whether two texts differ at most in how their floats are rounded."""
    # The numbers are at the odd positions, between the pieces of text.
    first, second = _NUMBER.split(old), _NUMBER.split(new)
    return first[::2] == second[::2] and all(map(_is_same_number, first[1::2], second[1::2]))


def _is_same_number(old: str, new: str) -> bool:
    if old.lstrip("-").isdecimal() and new.lstrip("-").isdecimal():
        return old == new
    return math.isclose(float(old), float(new), rel_tol=_TOLERANCE)
