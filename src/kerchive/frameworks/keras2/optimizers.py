"""The `Optimizers` adapter for Keras 2."""

from typing import Any

from kerchive.frameworks.base.optimizers import OptimizerContents, Optimizers
from kerchive.frameworks.keras2.objects import Keras2Objects


class Keras2Optimizers(Optimizers):
    """Finds the slots of Keras 2's optimizers."""

    _objects: Keras2Objects

    def is_legacy(self, optimizer: Any) -> bool:
        return isinstance(optimizer, self._objects.legacy_optimizer)

    def key(self, optimizer: Any, variable: Any) -> Any:
        return self._objects.private("optimizers.legacy.optimizer_v2")._var_key(variable)

    def keys(self, optimizer: Any) -> list[Any] | None:
        known = vars(optimizer).get("_slots" if self.is_legacy(optimizer) else "_index_dict")
        return list(known) if known else None

    def contents(self, optimizer: Any) -> OptimizerContents:
        contents = super().contents(optimizer)
        if self.is_legacy(optimizer) and contents.keys:
            # Any other list of slots is a second way to the same variables.
            contents.slots.clear()
            for name in optimizer._slot_names:
                contents.slots[name] = [optimizer._slots[key].get(name) for key in contents.keys]
            contents.tracked.extend(optimizer._weights)
        return contents

    def _build_method(self, optimizer: Any) -> str:
        return "_create_all_weights" if self.is_legacy(optimizer) else "build"

    def decay_exemptions(self, optimizer: Any) -> tuple[list[Any], list[str]]:
        fields = vars(optimizer)
        keys = fields.get("_exclude_from_weight_decay", ())
        return list(keys), list(fields.get("_exclude_from_weight_decay_names", ()))

    def unsaved_state(self, optimizer: Any) -> str | None:
        if "_u_product_counter" not in vars(optimizer):
            return None
        return "counts how often it was traced. Use keras.optimizers.legacy.Nadam"

    def constructor_state(self, optimizer: Any) -> dict[str, Any]:
        names = ("_hyper", "_hypers_created", "_learning_rate", "_current_learning_rate")
        return {name: vars(optimizer)[name] for name in names if name in vars(optimizer)}
