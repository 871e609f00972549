"""The `Seeds` adapter for Keras 3."""

from typing import Any

import numpy as np

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.base.seeds import Seeds


class Keras3Seeds(Seeds):
    """Keras 3 keeps a seed and a count of draws in each `SeedGenerator`."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects)
        self._new_seed = objects.private("random.seed_generator").make_default_seed
        self._drawing.attach_to_function(self._new_seed)

    def is_generator(self, obj: Any) -> bool:
        return isinstance(obj, self._objects.keras.random.SeedGenerator)

    def is_unseeded(self, obj: Any) -> bool:
        return self.is_generator(obj) and obj._initial_seed is None

    def draw_anew(self, generator: Any) -> None:
        generator.state.assign(np.array([self._new_seed(), 0], generator.state.dtype))

    def of_initializer(self, initializer: Any) -> int | None:
        seed = getattr(initializer, "seed", None)
        return seed if isinstance(seed, int) else None
