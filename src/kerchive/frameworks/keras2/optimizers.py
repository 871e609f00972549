"""The `Optimizers` adapter for Keras 2."""

from typing import Any

from kerchive.frameworks.backends.tensorflow_backend import parts_of, whole
from kerchive.frameworks.base.optimizers import OptimizerContents, Optimizers
from kerchive.frameworks.keras2.objects import Keras2Objects

# How the key ends under which an optimizer of the old kind notes a partitioned variable.
_WHOLE = "_sharded"


class Keras2Optimizers(Optimizers):
    """Finds the slots of Keras 2's optimizers."""

    _objects: Keras2Objects

    def is_legacy(self, optimizer: Any) -> bool:
        return isinstance(optimizer, self._objects.legacy_optimizer)

    def key(self, optimizer: Any, variable: Any) -> Any:
        return self._objects.private("optimizers.legacy.optimizer_v2")._var_key(
            parts_of(variable)[0]
        )

    def _keys_of_parts(self, optimizer: Any) -> list[Any] | None:
        """The keys as it has them, with one for each part of a partitioned variable."""
        known = vars(optimizer).get("_slots" if self.is_legacy(optimizer) else "_index_dict")
        return [key for key in known or () if not str(key).endswith(_WHOLE)] or None

    def _join_slots(self, optimizer: Any) -> None:
        """Make wholes of the slots' parts, as the newer optimizers do by themselves."""
        listed = (slots for key, slots in optimizer._slots.items() if str(key).endswith(_WHOLE))
        for name, variable in (pair for slots in listed for pair in slots.items()):
            parts = [optimizer.get_slot(part, name) for part in parts_of(variable)]
            if whole(parts[0]) is parts[0]:
                # A part has only a weak reference to its whole.
                vars(parts[0])["_kerchive_whole"] = type(variable)(parts)

    def keys(self, optimizer: Any) -> list[Any] | None:
        return self.contents(optimizer).keys

    def contents(self, optimizer: Any) -> OptimizerContents:
        keys = self._keys_of_parts(optimizer)
        contents = self._contents_for(optimizer, keys)
        if self.is_legacy(optimizer) and keys:
            # Any other list of slots is a second way to the same variables.
            contents.slots.clear()
            self._join_slots(optimizer)
            for name in optimizer._slot_names:
                contents.slots[name] = [optimizer._slots[key].get(name) for key in keys]
            contents.tracked.extend(optimizer._weights)
        # A partitioned variable has partitioned slots, whose first parts stand for all.
        for slots in contents.slots.values() if keys else ():
            later = [n for n, slot in enumerate(slots) if parts_of(whole(slot))[0] is not slot]
            for each in (keys or [], *contents.slots.values()):
                for number in reversed(later):
                    del each[number]
        return contents

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        parts = (part for variable in variables for part in parts_of(whole(variable)))
        super().build(optimizer, list({id(part): part for part in parts}.values()))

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
