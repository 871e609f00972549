"""What is timed. Each contender has a file name, and a way to save to it and to load from it."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from timing import wait_for
from workloads import state_of

import kerchive

_CHUNK_BYTES = 4 << 20
FIRST = "kerchive, first"


class Contender(NamedTuple):
    file: str
    save: Callable | None
    load: Callable | None = None
    # What is waited for after a save in the background, outside the time.
    finish: Callable | None = None
    # Untimed, for one that only loads.
    prepare: Callable | None = None


def ours(model):
    def again(path, durable=False):
        kerchive.save(model, path, durable=durable)

    def in_background(path):
        return kerchive.save_async(model, path, durable=False)

    return {
        "kerchive": Contender("a.h5", again, lambda p: wait_for(kerchive.load(p)), prepare=again),
        "kerchive, durable": Contender("a.h5", lambda p: again(p, True), prepare=again),
        "kerchive, stall": Contender(
            "a.h5",
            in_background,
            finish=lambda f: f.result(),
            prepare=lambda p: in_background(p).result(),
        ),
    }


def stock(keras, model):
    def load(path):
        return wait_for(keras.models.load_model(path))

    def load_weights(path):
        model.load_weights(path)
        return wait_for(model)

    return {
        ".keras": Contender("a.keras", model.save, load),
        ".h5": Contender("a.h5", model.save, load),
        ".weights.h5": Contender("a.weights.h5", model.save_weights, load_weights),
    }


def saved_model(keras, model):
    return {"SavedModel": Contender("saved", model.save, keras.models.load_model)}


def tensors_alone(model):
    """These hold no architecture, and their loads build no model."""
    import orbax.checkpoint
    import safetensors.numpy

    def tree():
        return {str(number): variable.value for number, variable in enumerate(state_of(model))}

    def read_ours(path):
        with kerchive.open(path) as archive:
            return dict(archive.tensors.items())

    def save_flat(path):
        safetensors.numpy.save_file({name: np.asarray(v) for name, v in tree().items()}, path)

    checkpointer = orbax.checkpoint.StandardCheckpointer()

    def save_orbax(path):
        checkpointer.save(path, tree())
        checkpointer.wait_until_finished()

    return {
        "kerchive, tensors": Contender(
            "a.h5", None, read_ours, prepare=lambda p: kerchive.save(model, p, durable=False)
        ),
        "safetensors": Contender("a.safetensors", save_flat, safetensors.numpy.load_file),
        "Orbax": Contender("orbax", save_orbax, lambda p: checkpointer.restore(p, tree())),
        "Orbax, stall": Contender(
            "orbax",
            lambda p: checkpointer.save(p, tree()),
            finish=lambda _: checkpointer.wait_until_finished(),
        ),
    }


def floors(nbytes):
    """The machine's limits. The writes go into a preallocated file, as kerchive's do."""
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)

    def write(path, durable=False):
        with open(path, "wb") as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)
            for start in range(0, nbytes, _CHUNK_BYTES):
                file.write(source[start : start + _CHUNK_BYTES])
            file.flush()
            if durable:
                os.fsync(file.fileno())

    return {
        "plain write, read": Contender("plain", write, lambda p: np.fromfile(p, np.uint8)),
        "write and fsync": Contender("plain", lambda p: write(p, True)),
        "memory copy": Contender("plain", lambda _: np.copyto(target, source)),
    }
