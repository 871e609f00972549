"""A stand-in for Keras that has variables and layers and nothing else, for the unit tests.

The adapters' shared code is the real one. Only what they ask of a Keras is replaced.
"""

import types

import numpy as np

from kerchive.frameworks.base.layers import Layers
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.base.variables import Variables
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.kinds import Role
from kerchive.frameworks.requirements import Requirements
from kerchive.snapshot.codec import Decoder, Encoder


class Variable:
    def __init__(self, value):
        self.array = np.array(value, "float32")
        self.shape, self.dtype = self.array.shape, self.array.dtype


class Layer:
    pass


class _Unused:
    pass


# The adapters tell Keras's classes by their module.
Variable.__module__ = Layer.__module__ = _Unused.__module__ = "keras"


class _Anything(types.ModuleType):
    """A module whose every class, such as `keras.layers.Lambda`, is one that nothing is of."""

    def __getattr__(self, name):
        return _Unused if name[0].isupper() else self


class _Backend:
    name = "none"

    def role(self, value):
        return None

    def arguments(self, value):
        return None

    recipe = arguments


class _Objects(Objects):
    roles = ((Variable, Role.VARIABLE), (Layer, Role.LAYER))
    cores, watched_containers = (Layer,), ()

    def imported_backends(self):
        yield self.backend

    def tracked(self, obj):
        return {}


class _Variables(Variables):
    def read(self, variable):
        return variable.array

    def write(self, variable, array):
        variable.array = np.array(array)

    def is_sharded(self, variable):
        return False

    def _dtype_of(self, native):
        return native.dtype.name


class _Layers(Layers):
    def accessors(self, obj):
        return {}

    def attributes_with_state(self, obj):
        return self._objects.attributes(obj)


def framework():
    for adapter in (_Objects, _Variables, _Layers):
        adapter.__abstractmethods__ = frozenset()
    objects = _Objects(keras := _Anything("keras"), _Backend())
    objects.requirements = Requirements(keras, [])
    graphs = types.SimpleNamespace(is_network=lambda obj: False)
    adapters = objects, _Variables(objects), _Layers(objects), graphs, None, None, None, None
    *before, seeds, symbols = adapters
    # Nothing here is written for stock Keras.
    return Framework("keras3", "3", "none", *before, None, seeds, symbols)


class _Keeping(Encoder):
    def __init__(self):
        super().__init__()
        self.arrays = {}

    def store(self, array, where, origin):
        self.arrays[path := f"{where}/{len(self.arrays)}"] = np.array(array)
        return path


def through_a_file(data):
    """Plain data as it comes back from a file, and all the bytes that the file would hold."""
    value = (encoder := _Keeping()).encode(data, "")
    arrays = (
        a.tobytes() if a.dtype != object else repr(a).encode() for a in encoder.arrays.values()
    )
    return Decoder(encoder.arrays.__getitem__).decode(value), b"".join(
        [repr(value).encode(), *arrays]
    )
