"""Generated Keras 2 graphs must give tf_keras's numbers in Keras 3, or be refused."""

import collections

from legacy import differential

# A process grows with each model that it builds.
_PER_PROCESS = 250


def keras2_graphs(folder, _, count):
    found = collections.Counter()
    for start in range(0, count, _PER_PROCESS):
        found.update(differential.outcomes(folder, range(start, min(count, start + _PER_PROCESS))))
    return found
