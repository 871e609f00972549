"""Translate a Lambda's bytecode into a formula, for which each name in it needs a meaning.

Keras stores a function's closure and defaults, but none of its globals. A library is known by the
name that everybody gives it, and any other global comes from the caller or is missing.
"""

import ast
import builtins
import re
import types
from typing import Any

import numpy as np

from kerchive.introspection.bytecode import following
from kerchive.introspection.bytecode.reading import Reading
from kerchive.introspection.formulas import names, stored, syntax
from kerchive.introspection.formulas.syntax import NoFormula, Use
from kerchive.legacy.config.ir import BACKEND_NAMES, Name, TargetKeras, Translated, mapped
from kerchive.legacy.readers.stock_needs import dicts_in
from kerchive.legacy.readers.stored import KerasContent

_CUSTOMARY = {
    **dict.fromkeys(BACKEND_NAMES, "keras.backend"),
    **dict.fromkeys(("tf", following.FOR_DIVISION), "tensorflow"),
    **dict.fromkeys(("np", "numpy"), "numpy"),
    "keras": "keras",
    "math": "math",
    "activations": "keras.activations",
    "imagenet_utils": "keras.applications.imagenet_utils",
}
# With Keras 3, some write `K` for `keras.ops`. These differ from their namesakes in the old `K`.
_OTHER_IN_OPS = ("dot", "hard_sigmoid", "repeat", "slice", "switch")
_OTHER_DEFAULT_AXIS = ("concatenate", "argmax", "argmin", "cumsum", "cumprod")
_DATA = (bool, int, float, complex, str, type(None), type(...), np.ndarray, np.generic)


class MissingNames(NoFormula):
    """A function would be a formula, if the caller gave the values of some of its globals."""

    def __init__(self, missing: list[str], incomplete: Translated) -> None:
        super().__init__(f"it uses {', '.join(missing)}, which the file does not hold")
        self.missing, self.incomplete = missing, incomplete


def is_data(value: Any) -> bool:
    """Whether a value is made of numbers, texts and arrays."""
    leaves: list[Any] = []
    mapped(leaves.append, value)
    return all(isinstance(leaf, _DATA) for leaf in leaves)


class Translator:
    """Translates one function. `is_old` says that it was written for Keras 2 or before."""

    def __init__(
        self, content: KerasContent, target: TargetKeras, reading: Reading, *, is_old: bool
    ) -> None:
        if reading.obstacle is not None:
            raise NoFormula(reading.obstacle)
        self._content, self._target, self._reading, self._is_old = content, target, reading, is_old
        self._syntax = syntax.parse(reading.source)

    def translated(self, layer: str, defaults: Any, closure: list[Any]) -> Translated:
        """The formula, or `NoFormula`."""
        if len(closure) != len(self._reading.free) or not is_data(defaults):
            raise NoFormula("its closure or its defaults hold something other than data")
        held = dict(zip(self._reading.free, closure, strict=True))
        libraries, values, missing = dict[str, str](), {}, []
        for use in self._syntax.uses:
            if use.root not in held and (path := self._library(use)) is not None:
                self._check(use, path)
                is_global = use.root not in self._syntax.imports and not path.startswith("builtins")
                libraries |= {use.root: path} if is_global else {}
                continue
            try:
                values[use.root] = self._value(use, held)
            except KeyError:
                missing.append(use.root)
        values |= {name: Name("", name) for name in missing}
        source, reads_mask = ast.unparse(self._syntax.definition), self._syntax.reads_mask
        found = Translated(layer, source, libraries, values, defaults, self._is_old, reads_mask)
        if missing:
            raise MissingNames(list(dict.fromkeys(missing)), found)
        return found

    def _library(self, use: Use) -> str | None:
        """The dotted path of the library, or the function of Python's, that a global stands for."""
        if use.root in self._syntax.imports:
            return self._syntax.imports[use.root]
        if use.root in self._target.given:
            given = self._target.given[use.root]
            return names.full_name(_name_of(given)) if isinstance(given, types.ModuleType) else None
        if not use.attributes:
            path = f"builtins.{use.root}"
            is_pythons = hasattr(builtins, use.root) if use.call else path in names.CONSTANTS
            return path if is_pythons else None
        if use.root in BACKEND_NAMES and not self._is_old:
            return self._backend_of_keras3(use.root)
        # Before Keras 3, `ops` was a part of TensorFlow or the author's own.
        return "keras.ops" if use.root == "ops" and not self._is_old else _CUSTOMARY.get(use.root)

    def _backend_of_keras3(self, root: str) -> str | None:
        """Whether `K` is the old back end or `keras.ops`. None if that matters, and is in doubt."""
        uses = [use for use in self._syntax.uses if use.root == root]
        called = [".".join(use.attributes) for use in uses]
        if not all(f"keras.backend.{name}" in names.FUNCTIONS for name in called):
            return "keras.ops"
        if not all(self._target.has("keras.ops", name) for name in called):
            return "keras.backend"
        indexed = [n for n in ast.walk(self._syntax.definition) if isinstance(n, ast.Subscript)]
        one_size = [n.value for n in indexed if not isinstance(n.slice, ast.Slice)]
        for name, use in zip(called, uses, strict=True):
            count = len(use.call.args) + len(use.call.keywords) if use.call else 0
            if name in _OTHER_IN_OPS or (name in _OTHER_DEFAULT_AXIS and count < 2):
                return None
            # One gives a tuple, and the other a tensor.
            if name == "shape" and use.call not in one_size:
                return None
        return "keras.backend"

    def _check(self, use: Use, path: str) -> None:
        """Check a use of a library, and give it the name that has kept its meaning."""
        name = stored.check_library_use(use, path)
        module, _, last = name.rpartition(".")
        is_listed = name in names.FUNCTIONS or name in names.CONSTANTS
        if not is_listed and not self._target.has(module, last):
            raise NoFormula(f"it calls {use.text}, which this Keras does not have")
        if name == "tensorflow.image.resize" and self._is_of_tensorflow1():
            if not isinstance(use.node, ast.Attribute):
                raise NoFormula("it has TensorFlow 1's resize under a name of its own")
            use.node.attr = "resize_images"

    def _is_of_tensorflow1(self) -> bool:
        """Whether TensorFlow 1 ran the function. Its `tf.image.resize` took other samples."""
        content = self._content
        # TensorFlow 1 ended with Python 3.7.
        if content.version >= (2, 4) or self._reading.version >= (3, 8):
            return False
        if content.is_standalone and content.version < (2, 3):
            return True
        # tf.keras had one number from 1.13 to 2.1, but only TensorFlow 1's initializers a dtype.
        configs = [
            part["config"]
            for part in dicts_in(content.config)
            if re.search("Glorot|Variance|Zeros", str(part.get("class_name")))
        ]
        if content.is_standalone or (not configs and content.version < (2, 3)):
            raise NoFormula("its tf.image.resize may be TensorFlow 1's or 2's, which differ")
        return any("dtype" in config for config in configs)

    def _value(self, use: Use, held: dict[str, Any]) -> Any:
        """The data or the caller's function that a name stands for. A KeyError if there is none."""
        is_called = use.call is not None and not use.attributes
        if use.attributes and (use.call or not names.ATTRIBUTES.issuperset(use.attributes)):
            raise NoFormula(f"it uses {use.text}, and the file does not say what {use.root} is")
        given = self._target.given
        value = given[use.root] if is_called or use.root not in held else held[use.root]
        if is_called and not callable(value):
            raise NoFormula(f"it calls {use.root}, which was given as something else")
        if is_called:
            return Name("", use.root)
        if not is_data(value):
            raise NoFormula(f"its {use.root} is something other than data")
        return value


def _name_of(module: types.ModuleType) -> str:
    """A module's name. That of `tf.keras` is a loader's."""
    return "keras" if type(module).__name__ == "KerasLazyLoader" else module.__name__
