"""Damage to a file that was just saved, and damage that `load` finds once it has imported Keras."""

import random

import h5py
import numpy as np
import pytest

import crafting
import indirection
import kerchive
from zoo.base import X, Y, compiled, functional, layers

pytestmark = pytest.mark.once("jax")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = compiled(functional(layers.Dense(3, name="body"), layers.Dense(2, name="head")))
    model.train_on_batch(X, Y)
    path = tmp_path_factory.mktemp("damage") / "original.h5"
    kerchive.save(model, path, metadata={"words": np.array(["one", "two"])})
    return model, path.read_bytes()


@pytest.fixture
def file(original, path):
    path.write_bytes(original[1])
    return path


def everything_in(path):
    with kerchive.open(path) as archive:
        return {name: array.tolist() for name, array in archive.tensors.items()}, repr(
            archive.metadata
        )


def stock_view_in(path):
    with h5py.File(path) as file:
        groups = file["model_weights"].values()
        return file.attrs["model_config"], [list(group.attrs["weight_names"]) for group in groups]


def test_no_flipped_bit_gives_wrong_values(file, original):
    expected, view = everything_in(file), stock_view_in(file)
    generator = random.Random(0)
    caught = 0
    for _ in range(1000):
        place = generator.randrange(len(original[1])), generator.randrange(8)
        crafting.flip(file, *place)
        try:
            kerchive.verify(file)
        except kerchive.FormatError:
            caught += 1
        else:
            assert stock_view_in(file) == view, place
        try:
            assert everything_in(file) == expected, place
        except kerchive.FormatError:
            with pytest.raises(kerchive.FormatError):
                kerchive.verify(file)
        crafting.flip(file, *place)
    # The rest of the file is padding.
    assert caught > 500


@pytest.mark.parametrize("action", [kerchive.load, kerchive.verify])
def test_the_error_names_the_damaged_tensor(file, action):
    crafting.flip(file, crafting.offset_of(file, "kerchive/tensors/head/kernel") + 5)
    with pytest.raises(kerchive.CorruptError, match="head/kernel") as caught:
        action(file)
    assert caught.value.damaged == ("head/kernel",)


@pytest.mark.parametrize("kind", indirection.KINDS)
def test_load_refuses_bytes_from_anywhere_else_even_if_they_are_right(file, kind):
    indirection.redirect_kernel(file, kind)
    with pytest.raises(kerchive.FormatError, match="never writes that"):
        kerchive.load(file)
