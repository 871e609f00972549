"""The seeds that Keras draws for the layers and initialisers that were given none."""

import functools
import random
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.hooks import Hook

# The range in which Keras draws a seed.
_LOWEST, _HIGHEST = 1, 10**9
_MOST_DRAWS = 1 << 18


@functools.lru_cache(4)
def _seeds_after(seed: int) -> NDArray[np.uint32]:
    """The seeds that Keras may draw once Python's generator has been given `seed`."""
    words = np.frombuffer(random.Random(seed).randbytes(4 * _MOST_DRAWS), "<u4")
    # `randint` takes 30 bits from each word.
    return np.sort((words >> 2) + _LOWEST)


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

    @abstractmethod
    def of_initializer(self, initializer: Any) -> int | None:
        """The seed with which an initializer repeats its draw. None if it has no such seed."""

    def of_script(self) -> list[int]:
        """The global seeds that the script has set. Python and NumPy do not keep theirs."""
        state = sys.modules.get("keras.src.backend.common.global_state")
        eager = sys.modules.get("tensorflow.python.eager.context")
        torch = sys.modules.get("torch")
        found: list[Any] = [
            state and state.get_global_attribute("global_random_seed"),
            eager and eager.context_safe() and eager.global_seed(),
            torch and torch.initial_seed(),
        ]
        # Without a seed, PyTorch draws one of 64 bits.
        return sorted({int(seed) for seed in found if seed is not None and seed < 2**32})

    def follows_from_script(self, drawn: int) -> bool:
        """Whether a seed that Keras drew is one that it draws at each start of the script."""
        return any(
            seeds[np.searchsorted(seeds, drawn) % len(seeds)] == drawn
            for seeds in map(_seeds_after, self.of_script())
        )

    def drawn_aside(self) -> AbstractContextManager[None]:
        """A context in which this thread's seeds do not advance the process's generator."""
        aside = random.Random()
        aside.setstate(random.getstate())

        def draw(original: Any, _generator: Any = None, given: int | None = None) -> int:
            return aside.randint(_LOWEST, _HIGHEST) if given is None else given

        return self._drawing.handled_by(draw)
