"""A damaged or edited file gives an error that names the part, or else the right values."""

import random

import h5py
import numpy as np
import pytest

import crafting
import kerchive
from zoo.base import X, Y, compiled, functional, layers

pytestmark = pytest.mark.once("jax")
KERNEL = "kerchive/tensors/head/kernel"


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


@pytest.mark.parametrize(
    ("dataset", "part"),
    [
        (KERNEL, "head/kernel"),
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
    for name in ("head/kernel", "body/bias"):
        crafting.flip(file, crafting.offset_of(file, f"kerchive/tensors/{name}"))
    with pytest.raises(kerchive.CorruptError) as caught:
        kerchive.verify(file)
    assert caught.value.damaged == ("body/bias", "head/kernel")
    assert kerchive.open(file).tensors["head/bias"].shape == (2,)


def test_damage_in_a_later_block_of_a_large_tensor(original, path):
    large = np.arange(3_000_000, dtype="float32")
    kerchive.save(original[0], path, state={"large": large})
    np.testing.assert_array_equal(kerchive.open(path).state["large"], large)
    crafting.flip(
        path, crafting.offset_of(path, "kerchive/tensors/@state/large") + large.nbytes - 1
    )
    with pytest.raises(kerchive.CorruptError, match="@state/large"):
        kerchive.verify(path)


def test_every_truncation_is_named(file, original):
    size = len(original[1])
    for length in (0, 1, 8, 47, 48, 600, *range(1000, size, 997), size - 1):
        file.write_bytes(original[1][:length])
        with pytest.raises(kerchive.CorruptError, match=r"truncated|empty"):
            kerchive.load(file)


def test_a_newer_format_says_to_upgrade(file):
    with h5py.File(file, "r+") as opened:
        opened["kerchive"].attrs["format_version"] = 2
        del opened["kerchive/manifest"]
    for action in (kerchive.load, kerchive.open, kerchive.verify):
        with pytest.raises(kerchive.VersionError, match="Upgrade kerchive"):
            action(file)


def _virtual(file, other, value):
    layout = h5py.VirtualLayout(value.shape, value.dtype)
    layout[:] = h5py.VirtualSource(other, KERNEL, value.shape)
    file.create_virtual_dataset(KERNEL, layout)


def _soft_group(file, other, value):
    file[KERNEL] = value
    file.move("kerchive/tensors/head", "elsewhere")
    file["kerchive/tensors/head"] = h5py.SoftLink("/elsewhere")


INDIRECT = {
    "soft link": lambda f, other, value: f.update({"x": value, KERNEL: h5py.SoftLink("/x")}),
    "soft group": _soft_group,
    "external link": lambda f, other, _: f.update({KERNEL: h5py.ExternalLink(other, KERNEL)}),
    "external storage": lambda f, other, value: f.create_dataset(
        KERNEL,
        value.shape,
        value.dtype,
        external=[(other, crafting.offset_of(other, KERNEL), value.nbytes)],
    ),
    "virtual": _virtual,
    "filter": lambda f, _, value: f.create_dataset(KERNEL, data=value, compression="lzf"),
}


@pytest.mark.parametrize("kind", INDIRECT)
def test_bytes_from_anywhere_else_are_refused_even_if_they_are_right(file, original, kind):
    (other := file.with_name("other.h5")).write_bytes(original[1])
    with h5py.File(file, "r+") as opened:
        value = opened[KERNEL][()]
        del opened[KERNEL]
        INDIRECT[kind](opened, str(other), value)
    for action in (kerchive.load, kerchive.verify):
        with pytest.raises(kerchive.FormatError, match="never writes that"):
            action(file)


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
