"""What operators, shapes and slices meant for TensorFlow's tensors, on any back end."""

import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerchive.introspection.formulas import budget
from kerchive.introspection.formulas.evaluating import Member, Semantics
from kerchive.legacy.stand_ins import old_tensorflow, sizes
from kerchive.legacy.stand_ins.functions import FUNCTIONS

_ON_TENSORS: dict[Callable[..., Any], str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "truediv",
    operator.floordiv: "floordiv",
    operator.mod: "mod",
    operator.pow: "pow",
    operator.matmul: "matmul",
    operator.getitem: "getitem",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.eq: "equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
    operator.ne: "not_equal",
    operator.and_: "logical_and",
    operator.or_: "logical_or",
    operator.xor: "logical_xor",
    operator.neg: "negative",
    operator.invert: "logical_not",
    operator.pos: "identity",
}
# These keep a size whole, and so need not know it.
_ON_ANY_SIZES = (
    *(operator.add, operator.sub, operator.neg),
    *(operator.mul, operator.floordiv, operator.mod),
)
# TensorFlow gives back the very tensor from these if it can, and so keeps its mask.
_KEEPING = ("cast", "convert_to_tensor", "cast_to_floatx", "to_float", "to_int32")
# Functions of `K` that work on sizes too, with TensorFlow's names and defaults for them.
_ON_SIZES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("cast", "stack", "maximum", "minimum", "round")},
    "prod": ("reduce_prod", {}),
    "concatenate": ("concat", {"axis": -1}),
}


class _Shape(tuple[Any, ...]):
    """A tensor's static shape, to which a list can be added as it can to a `TensorShape`."""


def _is_tensor(value: Any) -> bool:
    return bool(ops.is_tensor(value)) or isinstance(value, keras.KerasTensor)


def _is_whole(value: Any) -> bool:
    return _is_tensor(value) and "int" in keras.backend.standardize_dtype(value.dtype)


def _has_fractions(value: Any) -> bool:
    """Whether a value is a constant that a tensor of whole numbers could not hold."""
    parts = (x for x in budget.parts_of(value) if isinstance(x, float | np.ndarray))
    return any(np.asarray(x).dtype.kind == "f" and np.any(np.mod(x, 1)) for x in parts)


def _nothing_masked(x: Any) -> Any:
    return ops.ones_like(x[..., 0], "bool")


def _plain(value: Any) -> Any:
    """A NumPy scalar as a number, which takes the dtype of the tensor that it meets."""
    is_scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
    return value.item() if is_scalar and not _is_tensor(value.item()) else value


def _for_keras(value: Any) -> Any:
    """A value as Keras's own functions take it, which know no boxed sizes."""
    return value if sizes.is_known(value) else sizes.unboxed(value)


def _needs_tensors(function: Callable[..., Any], operands: tuple[Any, ...]) -> bool:
    """Whether there is a tensor, or a size that is not known yet and would not stay whole."""
    is_unknown = any(not isinstance(x, list | tuple) and not sizes.is_known(x) for x in operands)
    stays_whole = function in _ON_ANY_SIZES and not any(map(_has_fractions, operands))
    return any(map(_is_tensor, operands)) or (is_unknown and not stays_whole)


def _new(found: Any, given: list[Any]) -> Any:
    """A result that is not one of the arguments, whose mask a back end would keep."""
    if isinstance(found, list):
        return [_new(item, given) for item in found]
    is_given = _is_tensor(found) and any(found is x for x in keras.tree.flatten(given))
    return ops.copy(found) if is_given else _plain(found)


class TensorFlowSemantics(Semantics):
    """Constants take a tensor's dtype, and sizes stay numbers for as long as they can."""

    def keywords(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("mask", ...) is not None:
            return given
        # Keras 3 gives no mask while it finds a Lambda's shape. This one masks nothing.
        return given | {"mask": keras.tree.map_structure(_nothing_masked, inputs)}

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        first = operands[0]
        is_indexing = function is operator.getitem
        if not (_is_tensor(first) if is_indexing else _needs_tensors(function, operands)):
            if function is operator.add and any(isinstance(x, _Shape) for x in operands):
                return _Shape((*first, *operands[1]))
            found = function(*operands)
            if isinstance(first, _Shape) and type(found) is tuple:
                return _Shape(found)
            # On TensorFlow, a size that is not known yet is a tensor.
            is_size = _is_tensor(found) and any(isinstance(x, np.ndarray) for x in operands)
            return sizes.boxed(found) if is_size else _plain(found)
        name = _ON_TENSORS[function]
        if name.startswith("logical") and any(map(_is_whole, operands)):
            return getattr(ops, name.replace("logical", "bitwise"))(*operands)
        if not is_indexing and any(map(_has_fractions, operands)):
            # TensorFlow refused these for whole numbers, where other back ends promote those.
            operands = tuple(ops.cast(x, "float32") if _is_whole(x) else x for x in operands)
        return _new(FUNCTIONS[name](*operands), list(operands))

    def attribute(self, value: Any, name: str) -> Any:
        if name in ("shape", "get_shape", "_keras_shape"):
            return _Shape(value.shape)
        if name == "as_list":
            return list(value)
        if name == "dtype":
            return keras.backend.standardize_dtype(value.dtype)
        if name == "ndim":
            return len(value.shape)
        # A size was a `Dimension` with a value, and a dtype is its name here.
        is_itself = name == "value" or (isinstance(value, str) and name in ("name", "base_dtype"))
        return value if is_itself else super().attribute(value, name)

    def call(self, member: Member, args: list[Any], kwargs: dict[str, Any]) -> Any:
        module, _, name = member.name.rpartition(".")
        given = [*args, *kwargs.values()]
        if module in ("builtins", "math", "numpy"):
            return _plain(self._of_python(member, args, kwargs))
        if module == "keras.backend":
            return _new(self._of_backend(member, args, kwargs), [] if name in _KEEPING else given)
        if name == "preprocess_input":
            # It works in place, which leaves a tensor of TensorFlow's alone.
            args = [ops.copy(args[0]), *args[1:]]
        if module.startswith("keras"):
            args, kwargs = keras.tree.map_structure(_for_keras, (args, kwargs))
        found = member.value(*args, **kwargs)
        return _plain(found) if name in _KEEPING else _new(found, given)

    def _of_python(self, member: Member, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if member.name not in ("builtins.abs", "builtins.slice") and any(map(_is_tensor, args)):
            # It had no meaning for a tensor, so the name stood for something else.
            raise TypeError(f"{member.name.removeprefix('builtins.')} cannot take a tensor.")
        return member.value(*args, **kwargs)

    def _of_backend(self, member: Member, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = member.name.rpartition(".")[2]
        # Keras 1's name for it.
        kwargs = {"axis" if key == "dim" else key: value for key, value in kwargs.items()}
        if name == "shape":
            return old_tensorflow.FUNCTIONS["shape"](*args, *kwargs.values())
        if name in _ON_SIZES and args and sizes.is_plain(args):
            function, defaults = _ON_SIZES[name]
            options = kwargs if len(args) > 1 else defaults | kwargs
            return old_tensorflow.FUNCTIONS[function](*args, **options)
        return member.value(*args, **kwargs)

    def result(self, value: Any) -> Any:
        if isinstance(value, int | float) or sizes.is_symbolic(value):
            return sizes.as_tensor(value)
        return _with_tensors(value)


def _with_tensors(value: Any) -> Any:
    """A result with tensors in place of its arrays."""
    if isinstance(value, dict):
        return {key: _with_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_with_tensors(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return sizes.as_tensor(value) if isinstance(value, np.ndarray) else value
