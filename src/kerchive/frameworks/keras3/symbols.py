"""The `Symbols` adapter for Keras 3."""

from typing import Any

from kerchive.frameworks.base.symbols import Symbols
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.legacy import stand_ins
from kerchive.snapshot.records import STAND_INS


class Keras3Symbols(Symbols):
    """Names Keras 3's classes and functions, and says which a file may use."""

    def __init__(self, objects: Keras3Objects) -> None:
        super().__init__(objects)
        keras = objects.keras
        optional = [
            getattr(keras.quantizers, "QuantizationConfig", None),
            getattr(keras.optimizers, "OptimizerMap", None),
            getattr(getattr(keras, "distillation", None), "DistillationLoss", None),
        ]
        self.kinds = (
            *(
                core
                for core in objects.cores
                if core is not keras.callbacks.Callback and objects.is_keras(core)
            ),
            *(keras.DTypePolicy, keras.quantizers.Quantizer, keras.random.SeedGenerator),
            objects.private("layers.preprocessing.feature_space").Feature,
            objects.private("layers.preprocessing.feature_space").Cross,
            *filter(None, optional),
        )

    def operations_with_stand_ins(self) -> frozenset[str]:
        return stand_ins.expressions.NAMES

    def name_of(self, symbol: Any) -> tuple[str, str] | None:
        name = getattr(symbol, "__qualname__", "")
        return (
            (STAND_INS, name) if stand_ins.BY_NAME.get(name) is symbol else super().name_of(symbol)
        )

    def harmless(self, module: str, name: str) -> Any:
        is_ours = module == STAND_INS
        return stand_ins.BY_NAME.get(name) if is_ours else super().harmless(module, name)

    def _exported_name(self, symbol: Any) -> str | None:
        name: str | None = self._objects.private("api_export").get_name_from_symbol(symbol)
        return name
