"""Op layers for Keras 3, where each becomes a stand-in that evaluates an expression.

JAX needs sizes as plain numbers, so what is computed from shapes alone moves into the expression
that uses it, and is never a tensor in the graph.
"""

import json
from typing import Any

from kerchive.legacy.config.ir import (
    CallSpec,
    Name,
    ObjectSpec,
    Operation,
    Output,
    mapped,
    outputs_in,
)
from kerchive.snapshot.records import STAND_INS

_OF_SHAPES = ("shape", "size", "rank")
_SEVERAL = ("unstack", "split")
_OLD_NAMES = {"keep_dims": "keepdims", "reduction_indices": "axis", "dim": "axis"}
_OLD_NAMES |= {"squeeze_dims": "axis", "dimension": "axis"}
# These differ from the functions that share the last part of their names.
_OTHER_KINDS = ("raw_ops.", "strings.", "sparse.", "ragged.", "random.", "keras.", "sets.")
_NAMESAKES = (
    "compat.v1.image.resize",
    "compat.v1.where",
    "compat.v1.nn.dropout",
    "image.transpose",
)
_LONGEST_EXPRESSION = 100_000


def short_name(function: str) -> str:
    """A function's name without its module, as TensorFlow exports most under several."""
    function = function.replace("compat.v1.keras.", "keras.")
    if function.removeprefix("compat.v1.").startswith(_OTHER_KINDS) or function in _NAMESAKES:
        return function
    return function.rpartition(".")[2]


def layer_that_calls(function: str, kwargs: dict[str, Any], name: str) -> ObjectSpec:
    """The stand-in that calls a function on its input, with constants as further arguments."""
    expression = json.dumps({"call": function, "args": [{"input": 0}], "kwargs": kwargs})
    return ObjectSpec(Name(STAND_INS, "TensorOperation"), {"expression": expression, "name": name})


def may_keep_mask(layer: ObjectSpec) -> bool:
    """Whether TensorFlow may have returned the input of this stand-in itself, with its mask."""
    return json.loads(layer.config["expression"])["call"] in ("cast", "convert_to_tensor")


class ExpressionBuilder:
    """Replaces a graph's op layers with stand-ins. Give `add` the calls in order."""

    def __init__(self) -> None:
        self._of_shapes: set[CallSpec] = set()
        self._made: dict[CallSpec, CallSpec] = {}
        self._budget = _LONGEST_EXPRESSION

    def add(self, call: CallSpec, name: str) -> None:
        if isinstance(call.layer, Operation):
            given = outputs_in([call.args, call.kwargs])
            is_shape = short_name(call.layer.function) in _OF_SHAPES
            if is_shape or all(output.call in self._of_shapes for output in given):
                self._of_shapes.add(call)
            else:
                self._made[call] = self._stand_in(call, name)
        else:
            self._made[call] = CallSpec(
                call.layer, self.tensors(call.args), self.tensors(call.kwargs), call.ignores_masks
            )

    def tensors(self, nest: Any) -> Any:
        """A nest, with each output replaced by that of the new graph."""

        def tensor(leaf: Any) -> Any:
            if not isinstance(leaf, Output):
                return leaf
            if leaf.call not in self._made:
                self._made[leaf.call] = self._stand_in(leaf.call, f"sizes_{len(self._made)}")
            return Output(self._made[leaf.call], leaf.index)

        return mapped(tensor, nest)

    def _stand_in(self, call: CallSpec, name: str) -> CallSpec:
        inputs: list[Output] = []
        self._budget = _LONGEST_EXPRESSION
        config = {"expression": json.dumps(self._expression(call, inputs)), "name": name}
        layer = ObjectSpec(Name(STAND_INS, "TensorOperation"), config, call.layer.stored_name)
        return CallSpec(layer, [self.tensors(inputs[0] if len(inputs) == 1 else inputs)])

    def _expression(self, call: CallSpec, inputs: list[Output]) -> dict[str, Any]:
        assert isinstance(call.layer, Operation)
        self._budget -= 1
        if self._budget < 0:
            raise ValueError("a computation on shapes is too long")
        given = {k: v for k, v in call.kwargs.items() if k not in _OLD_NAMES and k != "name"}
        given |= {
            _OLD_NAMES[k]: v for k, v in call.kwargs.items() if k in _OLD_NAMES and v is not None
        }
        return {
            "call": short_name(call.layer.function),
            "args": [self._term(value, inputs) for value in call.args],
            "kwargs": {key: self._term(value, inputs) for key, value in given.items()},
        }

    def _term(self, value: Any, inputs: list[Output]) -> Any:
        if isinstance(value, Output) and value.call in self._of_shapes:
            found = self._expression(value.call, inputs)
            return found | {"part": value.index} if found["call"] in _SEVERAL else found
        if isinstance(value, Output):
            if value not in inputs:
                inputs.append(value)
            return {"input": inputs.index(value)}
        if isinstance(value, slice):
            return {"slice": self._term([value.start, value.stop, value.step], inputs)}
        if isinstance(value, list | tuple):
            return [self._term(item, inputs) for item in value]
        if value is ...:
            return {"ellipsis": True}
        return value.tolist() if hasattr(value, "tolist") else value
