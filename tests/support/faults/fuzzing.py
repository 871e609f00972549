"""Edit a file's JSON at random, and put its checksums right. Any error must be one of ours."""

import collections
import copy
import json
import random
import shutil
import traceback
import zipfile
from pathlib import Path

import h5py

import crafting
import flavours
import kerchive
from faults.harness import REFUSED, RIGHT, tally
from places import OLD_FILES
from zoo.base import X, Y, compiled, functional, keras, layers

OLD = sorted(OLD_FILES.glob("*.h5"))
_ODD = (
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**64,
    0.5,
    "",
    "x",
    "a/b",
    [],
    [[]],
    [None],
    {},
    {"t": "x"},
)


def _slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def mutate(tree, rng):
    for _ in range(rng.choice([1, 1, 2])):
        slots = list(_slots(tree))
        (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        alike = [p[k] for p, k in slots if type(p[k]) is type(parent[key])]
        options = rng.choice(_ODD), other[other_key], rng.choice(alike)
        if (kind := rng.randrange(4)) == 3:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(options[kind])
    return tree


def _network():
    inner = keras.Sequential([layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.1)])
    model = functional(inner, lambda x: x[:, 1:] * 2, layers.Dense(2, name="head"))
    compiled(model, metrics=["mae"]).train_on_batch(X, Y)
    return model


def _look(path):
    with kerchive.open(path) as archive:
        return archive.layers, archive.optimizers, archive.metadata, archive.needs_trust


def _fuzzed(count, path, write, model):
    def trial(seed):
        write(random.Random(seed))
        actions = _look, kerchive.load, lambda path: kerchive.restore(model, path, state={})
        outcome = RIGHT
        for action in actions:
            try:
                action(path)
            except Exception as error:
                if isinstance(error, kerchive.KerchiveError):
                    outcome = REFUSED
                    if "unforeseen" not in str(error):
                        continue
                    error = error.__cause__
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "kerchive/" in frame.filename][-1]
                return f"{type(error).__name__} in {Path(ours.filename).name}:{ours.lineno}"
        return outcome

    return tally(trial, count)


def manifests(folder, _, count):
    model, path, whole = _network(), folder / "model.h5", folder / "whole.h5"
    kerchive.save(model, whole, state={"more": {1: (b"a", {2.5})}}, metadata={"a": [1, X]})

    def write(rng):
        shutil.copy(whole, path)
        with crafting.editing(path) as manifest:
            mutate(manifest, rng)

    return _fuzzed(count, path, write, model)


def archives(folder, _, count):
    model, path = _network(), folder / "model.keras"
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def write(rng):
        config = json.dumps(mutate(json.loads(members["config.json"]), rng))
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {"config.json": config}).items():
                archive.writestr(name, content)

    return _fuzzed(count, path, write, model)


def old_files(folder, _, count):
    path = folder / "model.h5"
    model = compiled(functional(layers.Dense(5), layers.Dense(2)))

    def write(rng):
        shutil.copyfile(rng.choice(OLD), path)
        with h5py.File(path, "r+") as file:
            names = ["model_config", "model_config", "training_config"]
            if (name := rng.choice(names)) in file.attrs:
                file.attrs[name] = json.dumps(mutate(json.loads(file.attrs[name]), rng))

    return _fuzzed(count, path, write, model)


def lambdas(folder, saver, count):
    """Bytecode and formulas, in a process of their own. It ends at its first hang or error."""
    found = json.loads(flavours.run("-m", "lambdas.fuzzing", count))
    refused = sum(number for outcome, number in found.items() if outcome.endswith("refused"))
    return collections.Counter({RIGHT: sum(found.values()) - refused, REFUSED: refused})


def artifacts(folder, _, count):
    """Changed bytes in each of the other tools' formats, in a process that is capped likewise."""
    read, refused, _ = map(int, flavours.run("-m", "legacy.mutating", folder, count).split())
    return collections.Counter({RIGHT: read, REFUSED: refused})
