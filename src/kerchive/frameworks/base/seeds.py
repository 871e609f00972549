"""The seeds that Keras draws for the layers and initialisers that were given none."""

import random
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.hooks import Hook

# The range in which Keras draws a seed.
_LOWEST, _HIGHEST = 1, 10**9


class Seeds(ABC):
    """Tells Keras's seed generators from other objects, and gives them new seeds."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        # A subclass attaches it to the function with which Keras draws a seed.
        self._drawing = Hook()

    @abstractmethod
    def is_generator(self, obj: Any) -> bool:
        """Whether `obj` is one of the generators that Keras's layers draw from."""

    @abstractmethod
    def is_unseeded(self, obj: Any) -> bool:
        """Whether `obj` is such a generator, and was given no seed."""

    @abstractmethod
    def draw_anew(self, generator: Any) -> None:
        """Give an unseeded generator the state that a new one would have."""

    def drawn_aside(self) -> AbstractContextManager[None]:
        """A context in which this thread's seeds do not advance the process's generator."""
        aside = random.Random()
        aside.setstate(random.getstate())

        def draw(original: Any, _generator: Any = None, given: int | None = None) -> int:
            return aside.randint(_LOWEST, _HIGHEST) if given is None else given

        return self._drawing.handled_by(draw)
