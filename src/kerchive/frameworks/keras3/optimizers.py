"""The `Optimizers` adapter for Keras 3."""

import re
from typing import Any

from kerchive.frameworks.base.optimizers import Optimizers


class Keras3Optimizers(Optimizers):
    """Finds the slots of Keras 3's optimizers."""

    def key(self, optimizer: Any, variable: Any) -> Any:
        try:
            return optimizer._var_key(variable)
        except AttributeError:
            return None  # A variable of another back end.

    def keys(self, optimizer: Any) -> list[Any] | None:
        if not optimizer.built:
            return None
        return [self.key(optimizer, variable) for variable in optimizer._trainable_variables]

    def _aliases(self, optimizer: Any) -> list[Any]:
        return [getattr(variable, "path", None) for variable in optimizer._trainable_variables]

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        super().build(optimizer, variables)
        optimizer.built = True

    def decay_exemptions(self, optimizer: Any) -> tuple[list[Any], list[str]]:
        pattern: re.Pattern[str] | None = vars(optimizer).get("_exclude_from_weight_decay_pattern")
        keys = vars(optimizer).get("_exclude_from_weight_decay", ())
        return list(keys), [] if pattern is None else [pattern.pattern]
