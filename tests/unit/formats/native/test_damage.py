"""A damaged or edited file gives an error that names the part, or else the right values."""

import shutil

import h5py
import numpy as np
import pytest

import crafting
import indirection
import kerchive
from places import GOLDEN_MODELS

ORIGINAL = GOLDEN_MODELS / "v1-jax.h5"


@pytest.fixture
def file(path):
    return shutil.copyfile(ORIGINAL, path)


@pytest.mark.parametrize(
    ("dataset", "part"),
    [
        ("kerchive/manifest", "the manifest"),
        ("kerchive/checksums", "the checksum table"),
    ],
)
@pytest.mark.parametrize("action", [kerchive.load, kerchive.verify])
def test_the_error_names_what_is_damaged(file, dataset, part, action):
    crafting.flip(file, crafting.offset_of(file, dataset) + 5)
    with pytest.raises(kerchive.CorruptError, match=part) as caught:
        action(file)
    assert caught.value.damaged == (part,)


def test_verify_names_all_the_damage_and_other_tensors_can_still_be_read(file):
    for name in ("head/kernel", "dense/bias"):
        crafting.flip(file, crafting.offset_of(file, f"kerchive/tensors/{name}"))
    with pytest.raises(kerchive.CorruptError) as caught:
        kerchive.verify(file)
    assert caught.value.damaged == ("dense/bias", "head/kernel")
    assert kerchive.open(file).tensors["head/bias"].shape == (2,)


def test_damage_in_a_later_block_of_a_large_tensor(model, path):
    large = np.arange(3_000_000, dtype="float32")
    kerchive.save(model, path, state={"large": large})
    np.testing.assert_array_equal(kerchive.open(path).state["large"], large)
    crafting.flip(
        path, crafting.offset_of(path, "kerchive/tensors/@state/large") + large.nbytes - 1
    )
    with pytest.raises(kerchive.CorruptError, match="@state/large"):
        kerchive.verify(path)


def test_every_truncation_is_named(file):
    original = file.read_bytes()
    size = len(original)
    for length in (0, 1, 8, 47, 48, 600, *range(1000, size, 997), size - 1):
        file.write_bytes(original[:length])
        with pytest.raises(kerchive.CorruptError, match=r"truncated|empty"):
            kerchive.load(file)


def test_a_newer_format_says_to_upgrade(file):
    with h5py.File(file, "r+") as opened:
        opened["kerchive"].attrs["format_version"] = 4
        del opened["kerchive/manifest"]
    for action in (kerchive.load, kerchive.open, kerchive.verify):
        with pytest.raises(kerchive.VersionError, match="Upgrade kerchive"):
            action(file)


@pytest.mark.parametrize("kind", indirection.KINDS)
def test_verify_refuses_bytes_from_anywhere_else_even_if_they_are_right(file, kind):
    indirection.redirect_kernel(file, kind)
    with pytest.raises(kerchive.FormatError, match="never writes that"):
        kerchive.verify(file)


EDITS = {
    "a shape larger than the bytes": lambda m: m["tensors"]["head/bias"].update(
        shape=[2**40], nbytes=2**42
    ),
    "a shape that disagrees": lambda m: m["tensors"]["head/bias"].update(shape=[3]),
    "an unknown dtype": lambda m: m["tensors"]["head/bias"].update(dtype="object"),
    "no such tensor": lambda m: m["state"]["variables"].update(ghost=True),
    "no such record": lambda m: m["architecture"].update(root=10**6),
    "a wrong type": lambda m: m.update(state=[]),
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_manifest_that_contradicts_itself_is_refused(file, kind):
    with crafting.editing(file) as manifest:
        EDITS[kind](manifest)
    with pytest.raises(kerchive.CorruptError):
        kerchive.load(file)
