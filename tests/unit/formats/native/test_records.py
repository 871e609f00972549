"""HDF5's library reads and edits the records that kerchive writes, and never sees damaged ones."""

import io
import itertools
import random

import h5py
import numpy as np
import pytest

import crafting
import kerchive
import without_keras
from kerchive.formats.native import hdf5_records

KERNEL = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def file(path, monkeypatch):
    without_keras.let_save_take_any_object(monkeypatch)
    kerchive.save(None, path, state={"kernel": KERNEL, "step": 3}, durable=False)
    return path


def assert_whole(source):
    with kerchive.open(source) as archive:
        np.testing.assert_array_equal(archive.tensors["@state/kernel"], KERNEL)


def written(path, fill):
    """A file whose root has what `fill` returns: members, attributes, and each dataset's pieces."""
    records = hdf5_records.Records(0)
    members, attributes, pieces = fill(records)
    root, content = records.group(members, attributes), b""
    for dataset, parts in pieces.items():
        starts = itertools.accumulate(map(len, parts[:-1]), initial=len(records.image + content))
        records.place(dataset, list(starts))
        content += b"".join(parts)
    records.finish(root, len(records.image + content))
    path.write_bytes(records.image + content)
    return path


BYTE = hdf5_records.datatype(h5py.h5t.STD_U8LE)


@pytest.mark.parametrize("count", [0, 1, 8, 9, 256, 257, 8193])
def test_a_group_of_any_size_is_read_and_edited(path, count):
    names = [f"{n}é" for n in range(count)]

    def fill(records):
        dataset = records.dataset(BYTE, (1,), 1)
        return dict.fromkeys(names, dataset), {}, {dataset: [b"\7"]}

    with h5py.File(written(path, fill), "r+") as file:
        assert sorted(file) == sorted(names)
        for name in names[::2]:
            del file[name]
        for name in names[::7]:
            file[f"{name} too"] = 7
    with h5py.File(path) as file:
        assert sorted(file) == sorted([*names[1::2], *(f"{name} too" for name in names[::7])])
        assert all(file[name][()] == 7 for name in names[1::20])


@pytest.mark.parametrize("shape", [(2, 3), (15, 24), (16, 25), (131, 191)])
def test_any_number_of_chunks_is_read(path, shape):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    padded = np.pad(values, [(0, -shape[0] % 2), (0, -shape[1] % 3)])
    corners = itertools.product(range(0, shape[0], 2), range(0, shape[1], 3))
    chunks = [padded[row : row + 2, column : column + 3].tobytes() for row, column in corners]

    def fill(records):
        dataset = records.chunked_dataset(BYTE, shape, (2, 3), 1, {})
        return {"values": dataset}, {}, {dataset: chunks}

    with h5py.File(written(path, fill)) as file:
        np.testing.assert_array_equal(file["values"], values)
        assert file["values"].id.get_num_chunks() == len(chunks)


def test_texts_of_any_length_are_read_and_replaced(path):
    sizes = 0, 1, 8, 4040, 4048, 4049, 4064, 300_000
    texts = {f"text {size}": "x" * size for size in sizes} | {"accents": "é"}
    names = [f"name {n}".encode() for n in range(3000)]
    written(path, lambda records: ({}, texts | {"names": names}, {}))
    with h5py.File(path, "r+") as file:
        assert {name: file.attrs[name] for name in texts} == texts
        file.attrs["text 8"] = texts["text 8"] = "another"
    with h5py.File(path) as file:
        assert {name: file.attrs[name] for name in texts} == texts
        assert [name.encode() for name in file.attrs["names"]] == names


def test_hdf5_never_sees_a_file_with_a_flipped_bit_in_its_records(file, monkeypatch):
    manifest, size = crafting.offset_of(file, "kerchive/manifest"), file.stat().st_size
    monkeypatch.setattr(h5py.File, "__init__", lambda *_: pytest.fail("HDF5 was shown the file"))
    generator = random.Random(0)
    # All of the superblock, the header and the footer, and a sample of the rest.
    places = [*range(8, 168), *generator.sample(range(168, manifest), 200), *range(size - 16, size)]
    for offset in places:
        # Bit 4 may move the end to that of the footer, which then passes for a part of an edit.
        bit = generator.choice([0, 1, 2, 3, 5, 6, 7])
        crafting.flip(file, offset, bit)
        with pytest.raises(kerchive.CorruptError):
            kerchive.verify(file)
        if 168 <= offset < manifest:
            assert_whole(file)
        crafting.flip(file, offset, bit)


def test_a_file_that_is_cut_short_within_its_footer_says_so(file):
    whole = file.read_bytes()
    for length in (100, 170, len(whole) - 17, *range(len(whole) - 15, len(whole))):
        file.write_bytes(whole[:length])
        with pytest.raises(kerchive.CorruptError, match="truncated"):
            kerchive.open(file)


EDITS = {
    "nothing": lambda file: None,
    "an attribute": lambda file: file.attrs.create("owner", "a colleague"),
    "a large dataset": lambda file: file.create_dataset("labels", data=np.ones(10_000)),
    "a dataset with no bytes yet": lambda file: file.create_dataset("later", (10_000,), "f4"),
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_file_that_h5py_has_edited_opens(file, kind):
    with h5py.File(file, "r+") as opened:
        EDITS[kind](opened)
    assert kerchive.verify(file)
    assert_whole(file)
    assert_whole(io.BytesIO(file.read_bytes()))
