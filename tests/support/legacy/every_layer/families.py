"""A family is one model of the sweep, with a parallel branch for each variant of a layer."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The families of Keras 2 that the tests take too, each of which has had a fault. The formats differ
# only in how they hold state.
WITH_STATE = ("Discretization/adapted", "IntegerLookup", "IntegerLookup/adapted")
WITHOUT_STATE = ("Resizing/uint8", "UpSampling2D", "SeparableConv1D", "Activation/tf.nn")
WITHOUT_STATE += ("tf/integers", "tf/images", "tf/any_size")


class Family(NamedTuple):
    inputs: list[np.ndarray]
    # Each takes the list of inputs, makes its own layers, and returns their outputs.
    branches: dict[str, Callable]
    # Whether the model leaves the sizes between the batch's and the channels' open.
    is_open: bool = False


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype("float32")


def whole(limit, *shape, dtype="int32"):
    return np.random.default_rng(0).integers(0, limit, shape).astype(dtype)


def crossed(**values):
    """Keyword arguments for each combination of the values."""
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def each(**values):
    """Keyword arguments that set one value at a time, after the defaults."""
    return [{}, *({key: value} for key, found in values.items() for value in found)]


def of_layer(make, inputs, variants, **common):
    """The family of `make(**variant)`. A layer with several inputs gets them as a list."""
    inputs = inputs if isinstance(inputs, list) else [inputs]

    def branch(options):
        return lambda xs: make(**common | options)(xs[0] if len(xs) == 1 else list(xs))

    return Family(inputs, {str(options): branch(options) for options in variants})


def of_calls(inputs, lines, **names):
    """The family of some expressions, one a line. `inputs` has the arrays that they name."""

    def branch(line):
        return lambda xs: eval(line, names | dict(zip(inputs, xs, strict=True)))

    found = list(
        filter(None, map(str.strip, lines.splitlines() if isinstance(lines, str) else lines))
    )
    # Keras 3.12 refuses a model with an input that no output needs.
    inputs = {name: x for name, x in inputs.items() if re.search(rf"\b{name}\b", " ".join(found))}
    return Family(list(inputs.values()), {line: branch(line) for line in found})
