"""The table of settings, `{path: text}`, and the one way in which two tables are compared.

A setting is what a script chose and a restore does not set, such as a layer's activation. A nested
object has its class at its own path, and its settings below: `dense/kernel_regularizer/l2`.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from kerchive.display import printable
from kerchive.snapshot import paths

Table: TypeAlias = dict[str, str]

_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)(?![\w.])")
# A little more than float32's rounding, which one side may have been through.
_TOLERANCE = 2e-7
# What has no effect on the numbers of a model that is built and has its weights.
WITHOUT_EFFECT = re.compile(
    r"(\w+_)?(name|dtype|seed|initializer)|\w*(input|batch|query|key|value)_shape|trainable"
    r"|unit_forget_bias|layers|implementation|unroll|use_cudnn|jit_compile|zero_output_for_mask"
    r"|\w*vocabulary\w*|idf_weights|quantization_config|is_legacy_optimizer"
)
# Keras fills these in when a layer is built, and not every release stores what it chose.
CHOSEN_LATER = ("value_dim", "attention_axes", "output_shape", "strides", "bin_boundaries")
# The setting of a network that lists its layers' classes in order.
LAYERS = "@layers"
_SPELLED_OUT = frozenset({bool, int, float, str, type(None)})
_LONGEST, _DEEPEST, _MOST_MEMBERS = 300, 5, 64


class Described(NamedTuple):
    """A setting that is no number or text: a word for it, such as its class, and its members."""

    text: str
    members: Mapping[Any, Any] = {}


# Gives a live or a stored value as a number, a text, a list, a dict or a `Described`. None if it
# is no setting.
Describe: TypeAlias = Callable[[Any], Any]


def tabulate(path: str, members: Mapping[Any, Any], describe: Describe, depth: int = 0) -> Table:
    """The table of an object's members, under the object's `path`."""
    table: Table = {}
    for key, value in members.items():
        if (part := _part_for(key)) is None or (value is None and key in CHOSEN_LATER):
            continue
        place = f"{path}/{part}" if path else part
        if type(value) not in _SPELLED_OUT and (value := _opened(describe(value))) is None:
            continue
        if type(value) is not Described:
            table[place] = shortened(str(value))
            continue
        table[place] = value.text
        if depth < _DEEPEST and len(value.members) <= _MOST_MEMBERS:
            table |= tabulate(place, value.members, describe, depth + 1)
    return table


@functools.lru_cache(4096, typed=True)
def _part_for(key: Any) -> str | None:
    """A key as a part of a path. None for one that has no effect."""
    return None if WITHOUT_EFFECT.fullmatch(str(key)) else paths.escape(str(key))


def _opened(value: Any) -> Any:
    """A list or a dict as a `Described`. Anything else as it is."""
    if type(value) is dict:
        return Described("dict", {k: v for k, v in value.items() if type(k) in _SPELLED_OUT})
    if type(value) is not list:
        return value
    if not _SPELLED_OUT.issuperset(map(type, value)):
        return Described(f"list of {len(value)}", dict(enumerate(value)))
    # Keras turns `axis=-1` into `[-1]`, or does not, by its release.
    spelled = ", ".join(map(str, value))
    return Described(shortened(spelled if len(value) == 1 else f"({spelled})"))


def shortened(text: str) -> str:
    """Shorten a text, with a hash at its end so that different texts stay different."""
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 13]}... {digest(text)}"


def digest(content: str | bytes) -> str:
    """A short text that stands for source code or an array, and gives nothing of it away."""
    raw = content if isinstance(content, bytes) else content.encode(errors="replace")
    # With a letter first, so that it is never compared as a number.
    return f"x{xxhash.xxh32_hexdigest(raw)}"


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


def warn_of_other_settings(source: str, differing: Sequence[str]) -> None:
    """Warn that a model differs from a file in the settings at these paths, if there are any."""
    if differing:
        warnings.warn(
            f"The model has other settings than {source}, and so may give other numbers: "
            f"{printable(', '.join(differing), 600)}. load() builds it with those of the file.",
            stacklevel=3,
        )
