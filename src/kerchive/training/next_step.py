"""The digest of one step's outcome, by which a resume is compared with the run that it goes on."""

import math
from typing import Any

import numpy as np
import xxhash

from kerchive import frameworks
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role

# Few and small, so that reading them takes about a millisecond.
_MOST_VARIABLES = 6
_MOST_ELEMENTS = 1 << 16


class WeightSample:
    """A few of a model's trainable variables, spread over its depth."""

    def __init__(self, fw: Framework, model: Any) -> None:
        self._fw, self._model = fw, model
        variables = list(model.trainable_variables)
        last_first = range(len(variables))[::-1]
        stride = math.ceil(len(variables) / _MOST_VARIABLES) or 1
        self._variables: dict[int, Any] = {}
        # The first small one of each stretch, since to look at all would take milliseconds.
        for start in range(0, len(variables), stride):
            for index in last_first[start : start + stride]:
                if self._is_small(variables[index]):
                    self._variables[index] = variables[index]
                    break

    def _is_small(self, variable: Any) -> bool:
        return (
            self._fw.objects.role(variable) is Role.VARIABLE
            and None not in tuple(variable.shape)
            and math.prod(variable.shape) <= _MOST_ELEMENTS
            and not self._fw.variables.is_sharded(variable)
        )

    def digest(self, logs: Any = None) -> str:
        """A digest of these variables and of a step's logs, which depend on all the others."""
        found = xxhash.xxh3_64()
        for array in self._fw.variables.read_between_steps(self._model, self._variables):
            found.update(array.tobytes())
        if isinstance(logs, dict):
            for name in sorted(logs):
                value = np.asarray(frameworks.as_numpy(logs[name]))
                if not value.dtype.hasobject:
                    found.update(value.tobytes())
        return found.hexdigest()
