"""The `Seeds` adapter for Keras 2."""

from typing import Any

from kerchive.frameworks.base.seeds import Seeds
from kerchive.frameworks.keras2.objects import Keras2Objects


class Keras2Seeds(Seeds):
    """A `RandomGenerator` of Keras 2 has state only if it holds one of TensorFlow's."""

    _objects: Keras2Objects

    def __init__(self, objects: Keras2Objects) -> None:
        super().__init__(objects)
        self._drawing.attach_to_method(objects.random_generator, "_create_seed")

    def is_generator(self, obj: Any) -> bool:
        return isinstance(obj, self._objects.random_generator)

    def is_unseeded(self, obj: Any) -> bool:
        return self.is_generator(obj) and obj._seed is None

    def draw_anew(self, generator: Any) -> None:
        if generator._built and generator._generator is not None:
            generator._generator.reset_from_seed(generator._create_seed(None))

    def of_initializer(self, initializer: Any) -> int | None:
        generator: Any = getattr(initializer, "_random_generator", None)
        is_stateless = self.is_generator(generator) and generator._rng_type == "stateless"
        return generator._seed if is_stateless and generator._built else None
