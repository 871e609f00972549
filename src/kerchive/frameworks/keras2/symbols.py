"""The `Symbols` adapter for Keras 2."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.util import tf_export

from kerchive.frameworks.base.symbols import Symbols
from kerchive.frameworks.keras2.objects import Keras2Objects


class Keras2Symbols(Symbols):
    """Names Keras 2's classes and functions, and says which a file may use."""

    def __init__(self, objects: Keras2Objects) -> None:
        super().__init__(objects)
        keras = objects.keras
        features = objects.private("utils.feature_space")
        self._operations = objects.private("layers.core.tf_op_layer")
        self.kinds = (
            *(core for core in objects.cores if core not in (keras.callbacks.Callback, tf.Module)),
            *(keras.mixed_precision.Policy, features.Feature, features.Cross),
        )

    def _exported_name(self, symbol: Any) -> str | None:
        name: str | None = tf_export.get_canonical_name_for_symbol(symbol, api_name="keras")
        return name

    def risk(self, cls: type, config: Mapping[str, Any] | None) -> str | None:
        operations, config = self._operations, config or {}
        if issubclass(cls, operations.TFOpLambda):
            symbol = str(config.get("function"))
            qualified = symbol if symbol.startswith("keras.") else f"tensorflow.{symbol}"
            if self.harmless(*qualified.rsplit(".", 1)) is None:
                return f"calls {qualified}, which does more than compute on tensors"
        elif issubclass(cls, operations.InstanceProperty | operations.ClassMethod):
            member = str(config.get("attr_name", config.get("method_name", "_")))
            owner = config.get("cls_symbol", "RaggedTensor")
            on_tensors = hasattr(tf.RaggedTensor, member) or hasattr(tf.SparseTensor, member)
            if (
                member.startswith("_")
                or member == "eval"
                or not on_tensors
                or owner != "RaggedTensor"
            ):
                return f"uses the attribute {member} of its input"
        elif issubclass(cls, self._keras.layers.Lambda) and "function_type" in config:
            return "looks its function up by name, or runs it from bytecode"
        return super().risk(cls, config or None)
