"""Flipped bits and truncations, anywhere in a file."""

import random

import numpy as np

import kerchive
from faults.harness import REFUSED, RIGHT, small, tally
from zoo.base import X, differ, values


def _contents(model, saver):
    found = values([*model.weights, model(X)])
    return found + values(model.optimizer.variables) if saver.is_ours else found


def _damaged(folder, saver, count, damage):
    model, path = small(), folder / saver.file
    saver.save(model, path)
    whole, expected = path.read_bytes(), _contents(model, saver)

    def trial(seed):
        path.unlink()
        path.write_bytes(damage(bytearray(whole), random.Random(seed)))
        try:
            found = _contents(saver.load(path), saver)
        except Exception as error:
            if not saver.is_clear(error):
                return f"unclear error: {error!r}"
            return "passed verify" if saver.is_ours and _verifies(path) else REFUSED
        return "wrong" if len(found) != len(expected) or differ(found, expected) else RIGHT

    with np.errstate(all="ignore"):
        return tally(trial, count, patience=10)


def _verifies(path):
    try:
        return bool(kerchive.verify(path))
    except kerchive.FormatError:
        return False


def flips(folder, saver, count):
    def flip(content, rng):
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        return content

    return _damaged(folder, saver, count, flip)


def truncations(folder, saver, count):
    return _damaged(folder, saver, count, lambda data, rng: data[: rng.randrange(len(data))])
