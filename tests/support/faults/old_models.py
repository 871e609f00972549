"""Keras's own files must give the numbers of the Keras that wrote them, or be refused."""

import collections
import json
import re
import sys

import flavours
from legacy import differential
from legacy.every_layer import checking

# A process grows with each model that it builds.
_PER_PROCESS = 250
# The families that some back end or format refuses. Stock Keras refuses the last one too.
_MAY_BE_REFUSED = re.compile(
    r"(IntegerLookup|StringLookup|TextVectorization).*|BatchNormalization/axes|.*float64"
    r"|tf/(dct|einsum|eq|gather|lgamma|rgb_to_grayscale|where)|ReversibleEmbedding/lora"
)


def keras2_graphs(folder, _, count):
    found = collections.Counter()
    for start in range(0, count, _PER_PROCESS):
        seeds = range(start, min(count, start + _PER_PROCESS))
        found.update(differential.outcomes(folder, seeds, flavours.current()))
    return found


def _swept(generation, folder, written_on):
    """The sweep's outcomes on all back ends. `written_on` is None if each writes its own files."""
    found = collections.Counter()
    for backend in flavours.KERAS3:
        own = folder / (written_on or backend)
        writing = "-m", "legacy.every_layer.writing", own, generation
        flavours.run(*writing, flavour=written_on or backend)
        lines = flavours.run("-m", "legacy.every_layer.checking", own, flavour=backend).splitlines()
        outcomes = [checking.Outcome(*json.loads(line)) for line in lines]
        for outcome in outcomes:
            is_known = _MAY_BE_REFUSED.fullmatch(outcome.family)
            verdict = outcome.verdict
            if verdict == checking.REFUSED and not is_known:
                verdict = "refused, and was not before"
            if verdict not in (checking.RIGHT, checking.REFUSED):
                print(backend, *outcome, file=sys.stderr)
            found[verdict] += 1
    return found


def keras2_layers(folder, *_):
    return _swept(2, folder, "tf_keras")


def keras3_layers(folder, *_):
    return _swept(3, folder, None)
