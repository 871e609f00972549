"""What the faults share. Each trial runs in a fork, so that a crash or a hang is an outcome."""

import collections
import contextlib
import dataclasses
import os
import signal
import traceback

import numpy as np

import kerchive
from zoo.base import X, Y, compiled, functional, keras, layers, values

# The outcomes that are no harm.
RIGHT, REFUSED = "right", "clear error"
_PATIENCE_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Saver:
    name: str
    file: str
    is_ours: bool = False

    def save(self, model, path):
        kerchive.save(model, path) if self.is_ours else model.save(path)

    def load(self, path):
        return kerchive.load(path) if self.is_ours else keras.models.load_model(path, compile=False)

    def is_clear(self, error):
        return isinstance(error, kerchive.KerchiveError if self.is_ours else Exception)


OURS = Saver("kerchive", "model.h5", is_ours=True)
SAVERS = OURS, Saver("stock .keras", "model.keras"), Saver("stock .h5", "model.h5")


def small():
    model = compiled(functional(layers.Dense(48, "tanh"), layers.Dense(48), layers.Dense(2)))
    model.train_on_batch(X, Y)
    return model


def numbered(number, model=None):
    """A version that each of its 4 MB of weights tells from the others."""
    model = model or functional(*(layers.Dense(500) for _ in range(4)), shape=(500,))
    model.set_weights([np.full(weight.shape, number, "float32") for weight in model.weights])
    return model


def number_of(model):
    found = {float(end) for array in values(model.weights) for end in (array.min(), array.max())}
    return found.pop() if len(found) == 1 else None


def holds(saver, source, *, at_least):
    try:
        number = number_of(saver.load(source))
    except Exception:
        return "lost"
    return "wrong" if number is None else RIGHT if number >= at_least else "lost"


@contextlib.contextmanager
def forked(work):
    """Yields the child's id, and the lines that it reports. The child is killed at the end."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            work(lambda text: os.write(writing, f"{text}\n".encode()))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    try:
        with open(reading) as lines:
            yield child, lines
    finally:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def tally(trial, count, patience=_PATIENCE_SECONDS):
    """Count what `trial(0)`, `trial(1)` and so on return. One child serves until it dies."""
    outcomes = []

    def work(report):
        for number in range(len(outcomes), count):
            signal.alarm(patience)
            report(trial(number))

    while len(outcomes) < count:
        with forked(work) as (child, lines):
            outcomes += (line.rstrip("\n") for line in lines)
            status = os.waitpid(child, 0)[1]
        if len(outcomes) < count:
            is_late = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM
            outcomes.append("hang" if is_late else "crash")
    return collections.Counter(outcomes)
